"""The shard's gRPC service. An event loop on a side thread moves messages, so the model's thread never waits on one."""

import asyncio
import hmac
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2_grpc

from shoal_proto import host, shard_pb2_grpc
from shoal_proto import shard_pb2 as pb
from shoal_proto.launch import TOKEN_KEY, Launch
from shoal_proto.process import crash
from shoal_shard.memory import explained_lack_of_memory

Respond = Callable[[pb.StepReply], object]
# How often to look for the device's result, while waiting for the next step too.
POLL_S = 1e-4


class Shard(Protocol):
    @property
    def info(self) -> pb.ShardInfo: ...

    def new_runner(self, warmup: pb.WarmupRequest) -> Any:
        """A `Runner`, or a `PoolingRunner`, which is sent no vocabulary and no grammar."""


class StartedStep(Protocol):
    def has_ended(self) -> bool: ...


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._warmup: Future[pb.WarmupRequest] = Future()
        self._warm: Future[None] = Future()
        self._steps: SimpleQueue[tuple[pb.Step, Respond]] = SimpleQueue()

    def work(self) -> None:
        """Runs the steps in order of number. A failure ends the process, which is how the others learn of it."""
        warmup = self._warmup.result()
        with explained_lack_of_memory():
            self._runner = runner = self._shard.new_runner(warmup)
            runner.warm_up()
        self._warm.set_result(None)
        number = 0
        early: dict[int, tuple[pb.Step, Respond]] = {}
        running: deque[tuple[StartedStep, Respond]] = deque()
        while True:
            if running and (len(running) > runner.steps_ahead or running[0][0].has_ended()):
                started, respond = running.popleft()
                reply = runner.finish(started)
                if self._shard.info.rank == 0:
                    respond(reply)
            elif number in early:
                step, respond = early.pop(number)
                running.append((runner.start(step), respond))
                number += 1
            else:
                with suppress(Empty):
                    step, respond = self._steps.get(timeout=POLL_S if running else None)
                    early[step.number] = step, respond

    async def Info(self, request: pb.InfoRequest, context: Any) -> pb.ShardInfo:
        return self._shard.info

    async def Warmup(self, request: pb.WarmupRequest, context: Any) -> pb.WarmupReply:
        if self._warmup.done():
            # Only a network can part the two while both live. New shards are the one way to go on.
            crash("The router lost its connection to the shards.")
        self._warmup.set_result(request)
        await asyncio.shield(asyncio.wrap_future(self._warm))
        return pb.WarmupReply()

    async def Prepare(self, request: pb.PrepareRequest, context: Any) -> pb.PrepareReply:
        await asyncio.to_thread(self._runner.prepare, request)
        return pb.PrepareReply()

    async def Prefill(self, request_iterator: AsyncIterator[pb.Step], context: Any) -> None:
        loop, replies = asyncio.get_running_loop(), asyncio.Queue[pb.StepReply]()

        async def write() -> None:
            while True:
                await context.write(await replies.get())

        writer = asyncio.create_task(write())
        try:
            async for step in request_iterator:
                self._steps.put((step, lambda reply: loop.call_soon_threadsafe(replies.put_nowait, reply)))
        finally:
            writer.cancel()

    Decode = Prefill


class _TokenGuard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(TOKEN_KEY, "")
        if hmac.compare_digest(given.encode(), self._token):
            return await continuation(handler_call_details)
        # As a stream, since gRPC would read a unary call's message first, however large.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "This shard takes calls only from its own router.")


async def listen(service: ShardService, launch: Launch, rank: int) -> grpc.aio.Server:
    if launch.meeting and launch.settings.node_rank:
        # gRPC leaves the cause of a failure out of its exception.
        host.listen(launch.meeting.addresses[rank], launch.shard_port(rank), "--master-port").close()
    server = grpc.aio.server(
        interceptors=[_TokenGuard(launch.meeting.token)] if launch.meeting else [],
        options=[("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)],
    )
    shard_pb2_grpc.add_ShardServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    server.add_insecure_port(launch.shard_address(rank))
    await server.start()
    return server


def serve(shard: Shard, launch: Launch) -> None:
    service, loop = ShardService(shard), uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpc", daemon=True).start()
    # A server that nothing refers to stops.
    _server = asyncio.run_coroutine_threadsafe(listen(service, launch, shard.info.rank), loop).result()
    service.work()
