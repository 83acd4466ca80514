"""The router's connections to the shards. The launcher replaces all shards when one dies."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import grpc

from shoal_proto.errors import GenerationError
from shoal_proto.launch import TOKEN_KEY, Launch
from shoal_proto.shard_pb2 import InfoRequest, PrepareRequest, ShardInfo, Step, StepReply, Vocabulary, WarmupRequest
from shoal_proto.shard_pb2_grpc import ShardStub
from shoal_router.tasks import until_first_ends

_CHANNEL_OPTIONS = [
    # A shard's socket appears when its weights are loaded. gRPC's usual backoff would notice seconds late.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.max_receive_message_length", -1),
    # gRPC would otherwise reach other hosts through http_proxy, and reuse a connection to one that has vanished.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Neither retries nor bandwidth probes are of use this close, and both cost time in every step.
    ("grpc.enable_retries", 0),
    ("grpc.http2.bdp_probe", 0),
]
# From shards that have died, those that are stopping, and those of a meeting that the router has yet to hear of.
_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNAUTHENTICATED
_POLL_S = 0.1


class ShardLostError(Exception):
    """A shard's stream broke."""


class _MovedError(Exception):
    def __init__(self, launch: Launch) -> None:
        self.launch = launch


class Shards:
    def __init__(self, launch: Launch) -> None:
        # Replaced in place when the shards are.
        self.infos: list[ShardInfo] = []
        self.num_pages = 0
        self._epoch = _Epoch(0)
        self._connect(launch)

    @property
    def awaited_step(self) -> int | None:
        """The number of the oldest step in flight."""
        return self._epoch.num_replies if self._epoch.num_replies < self._epoch.num_steps else None

    async def describe(self) -> list[ShardInfo]:
        """Waits for as long as the shards take to load."""
        await self._keep_trying(self._describe)
        return self.infos

    async def start(self, max_pages: int, vocabulary: Vocabulary | None) -> None:
        """Begins an epoch, with the first shards that live through their warm-up."""

        async def warm_up() -> None:
            await self._describe()
            self.num_pages = min(max_pages, *(info.max_pages for info in self.infos))
            await self._call_all("Warmup", WarmupRequest(num_pages=self.num_pages, vocabulary=vocabulary))

        await self._keep_trying(warm_up)
        self._epoch = _Epoch(len(self.infos))

    async def prepare(self, grammar: str, released_grammars: list[str]) -> None:
        """Returns once every shard has compiled `grammar`."""
        try:
            await self._call_all("Prepare", PrepareRequest(grammar=grammar, released_grammars=released_grammars))
        except grpc.aio.AioRpcError as error:
            if error.code() in _LOST:
                raise ShardLostError("Lost a shard.") from error
            raise GenerationError(f"A shard failed to compile the grammar, with {error.code().name}.") from error

    def send(self, step: Step, feeds_prompt: bool) -> None:
        self._epoch.num_steps += 1
        for queue in self._epoch.prefill_queues if feeds_prompt else self._epoch.decode_queues:
            queue.put_nowait(step)

    async def run(self, on_reply: Callable[[StepReply], None]) -> None:
        """Carries steps out, and replies back in their order, until it is cancelled or a stream breaks."""
        epoch = self._epoch
        streams = [
            (rank, method(metadata=self._metadata), queues[rank])
            for rank, stub in enumerate(self._stubs)
            for method, queues in [(stub.Prefill, epoch.prefill_queues), (stub.Decode, epoch.decode_queues)]
        ]
        try:
            await until_first_ends(
                *(_write(call, queue) for _, call, queue in streams),
                *(epoch.read(rank, call, on_reply) for rank, call, _ in streams),
            )
        finally:
            for _, call, _ in streams:
                call.cancel()

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    def _connect(self, launch: Launch) -> None:
        self._launch = launch
        self._metadata = ((TOKEN_KEY, launch.meeting.token),) if launch.meeting else ()
        addresses = map(launch.shard_address, range(launch.settings.num_shards))
        self._channels = [grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) for address in addresses]
        self._stubs = [ShardStub(channel) for channel in self._channels]

    async def _call_all(self, method: str, request: object, wait_for_ready: bool = False) -> list[Any]:
        options = {"metadata": self._metadata, "wait_for_ready": wait_for_ready}
        return await asyncio.gather(*(getattr(stub, method)(request, **options) for stub in self._stubs))

    async def _describe(self) -> None:
        await self._call_all("Info", InfoRequest(), wait_for_ready=True)
        # Again, since those that answered first may have been replaced before the last had loaded.
        self.infos[:] = await self._call_all("Info", InfoRequest())

    async def _keep_trying(self, attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                return await until_first_ends(attempt(), self._watch_meeting())
            except _MovedError as moved:
                await self.close()
                self._connect(moved.launch)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _LOST:
                    raise
                await asyncio.sleep(_POLL_S)

    async def _watch_meeting(self) -> None:
        """A call to a host that has vanished would wait for ever, and its next shards may be elsewhere."""
        while self._launch.meeting:
            if (launch := Launch.load(self._launch.file)).meeting != self._launch.meeting:
                raise _MovedError(launch)
            await asyncio.sleep(_POLL_S)
        await asyncio.Future()


class _Epoch:
    """The steps of one set of shards, numbered from 0. Nothing of it reaches the next."""

    def __init__(self, num_shards: int) -> None:
        self.prefill_queues = [asyncio.Queue[Step]() for _ in range(num_shards)]
        self.decode_queues = [asyncio.Queue[Step]() for _ in range(num_shards)]
        self.num_steps = self.num_replies = 0
        # The two streams can overtake each other.
        self._early_replies: dict[int, StepReply] = {}

    async def read(self, rank: int, call: Any, on_reply: Callable[[StepReply], None]) -> None:
        with suppress(grpc.aio.AioRpcError):
            async for reply in call:
                self._early_replies[reply.number] = reply
                while self.num_replies in self._early_replies:
                    on_reply(self._early_replies.pop(self.num_replies))
                    self.num_replies += 1
        raise ShardLostError(f"Lost shard {rank}.")


async def _write(call: Any, queue: asyncio.Queue[Step]) -> None:
    while True:
        step = await queue.get()
        # The stream's reader reports its end.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(step)
