"""The methods of public.proto."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from msgspec.structs import asdict

from shoal_proto import public_pb2 as pb
from shoal_proto.errors import OverloadedError, ShoalError
from shoal_proto.status import from_message, to_message
from shoal_router.api import offload
from shoal_router.api.held import Hold
from shoal_router.api.rpc_calls import RpcCall
from shoal_router.api.rpc_messages import completion_of, given, prompt_of, request_of
from shoal_router.api.rpc_wire import parse_message
from shoal_router.generation import Generation
from shoal_router.pooling import Pooling
from shoal_router.request import Request, Tokenized
from shoal_router.service import Service
from shoal_router.tasks import until_first_ends

_RETRY_AFTER_S = 0.5


class RpcApi:
    def __init__(self, service: Service, describe: Callable[[], dict[str, Any]]) -> None:
        self._engine, self._intake, self._pooling = service.engine, service.intake, Pooling(service)
        self._describe = describe
        self._payload_limit = int(service.launch.settings.payload_limit)
        # What one GenerateBatch keeps open: enough to fill a step, and no more for other clients to queue behind.
        self._batch_sequences = min(service.launch.settings.max_batch_size, service.capacity.max_sequences)

    async def Generate(self, message: pb.GenerateRequest) -> pb.GenerateReply:
        return await self._generate(await _request(message))

    async def GenerateStream(self, message: pb.GenerateRequest, call: RpcCall) -> None:
        async def write(generation: Generation) -> None:
            async for events in generation:
                for event in events:
                    translate = partial(completion_of, generation, event)
                    await call.write(
                        await offload.from_events([event], translate) if event.prompt_tokens else translate()
                    )

        async with self._engine.generate(await _request(message)) as generation:
            await until_first_ends(write(generation), call.fail_when_unread())

    async def GenerateBatch(self, call: RpcCall) -> None:
        room, writing = asyncio.Semaphore(self._batch_sequences), asyncio.Lock()

        async def answer(index: int, request: Request | pb.Error, hold: Hold, num_sequences: int) -> None:
            try:
                with closing(hold), call.watch(f"-{index}"):
                    if isinstance(request, pb.Error):
                        raise from_message(request)
                    reply = pb.BatchReply(index=index, reply=await self._generate_in_turn(request))
            except ShoalError as error:
                reply = pb.BatchReply(index=index, error=to_message(error))
            del request  # It is no longer counted as held, and the client may be slow to read.
            async with writing:
                await call.write(reply)
            for _ in range(num_sequences):
                room.release()

        async def start(index: int, data: bytes) -> None:
            request: Request | pb.Error
            try:
                request = await _request(parse_message(data, pb.GenerateRequest))
                num_sequences = min(max(1, request.n), self._batch_sequences)
            except ShoalError as error:
                request, num_sequences = to_message(error), 1
            for _ in range(num_sequences):
                await room.acquire()
            hold = call.hold()
            while not hold.fits(len(data)):
                await asyncio.sleep(_RETRY_AFTER_S)
            hold.add(len(data))
            # A task that is cancelled before it starts runs none of its code.
            tasks.create_task(answer(index, request, hold, num_sequences)).add_done_callback(lambda _: hold.close())

        async with asyncio.TaskGroup() as tasks:
            index = 0
            while (data := await call.context.read()) is not grpc.aio.EOF:
                await start(index, data)
                index += 1

    async def Tokenize(self, message: pb.TokenizeRequest) -> pb.TokenizeReply:
        tokenized = await self._intake.tokenize(
            await offload.from_bytes(message.ByteSize(), lambda: prompt_of(message))
        )
        return await offload.from_tokens(len(tokenized.ids), lambda: _build_tokenize_reply(tokenized))

    async def Embed(self, message: pb.EmbedRequest) -> pb.EmbedReply:
        options = given(message)
        result = await self._pooling.embed(options.pop("texts", []), **options)
        rows = (pb.EmbedReply.Embedding(values=vector.tolist()) for vector in result.vectors)
        build_reply = partial(pb.EmbedReply, embeddings=rows, prompt_tokens=result.num_tokens)
        return await offload.from_floats(result.vectors.size, build_reply)

    async def Rerank(self, message: pb.RerankRequest) -> pb.RerankReply:
        ranking = await self._pooling.rerank(**given(message, query=message.query, documents=message.documents))
        results = (pb.RerankReply.Ranked(**asdict(each)) for each in ranking.results)
        return pb.RerankReply(results=results, prompt_tokens=ranking.num_tokens)

    async def Classify(self, message: pb.ClassifyRequest) -> pb.ClassifyReply:
        classes = await self._pooling.classify(message.texts, truncate=message.truncate)
        results = (
            pb.ClassifyReply.Classification(label=each.label, probs=each.probs, score=each.score)
            for each in classes.results
        )
        return pb.ClassifyReply(results=results, labels=classes.labels, prompt_tokens=classes.num_tokens)

    async def Info(self, _: pb.InfoRequest) -> pb.ServerInfo:
        return ParseDict(self._describe(), pb.ServerInfo(payload_limit=self._payload_limit), ignore_unknown_fields=True)

    async def _generate(self, request: Request) -> pb.GenerateReply:
        async with self._engine.generate(request) as generation:
            results = await generation.collect()
            choices = (completion_of(generation, each) for each in results)
            return await offload.from_events(results, lambda: pb.GenerateReply(choices=choices))

    async def _generate_in_turn(self, request: Request) -> pb.GenerateReply:
        while True:
            with suppress(OverloadedError):
                return await self._generate(request)
            await asyncio.sleep(_RETRY_AFTER_S)


def _build_tokenize_reply(tokenized: Tokenized) -> pb.TokenizeReply:
    # Generators and not lists, so that protobuf's loop lets other threads take the GIL.
    starts, stops = (start for start, _ in tokenized.offsets), (stop for _, stop in tokenized.offsets)
    return pb.TokenizeReply(text=tokenized.text, ids=tokenized.ids, starts=starts, stops=stops)


async def _request(message: pb.GenerateRequest) -> Request:
    return await offload.from_bytes(message.ByteSize(), lambda: request_of(message))
