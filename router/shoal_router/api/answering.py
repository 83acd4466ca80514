"""The one handler behind all the HTTP routes that generate."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from aiohttp import web

from shoal_proto.errors import ShoalError
from shoal_router.api import offload
from shoal_router.api.errors import for_client
from shoal_router.api.reply import GeneratingBody, Reply, server_event
from shoal_router.api.route import REQUEST_ID, STREAM, Route
from shoal_router.request import Chat, Event, Request, Tokenized
from shoal_router.service import Service

# A stream that sent nothing in one such period gets a keep-alive.
KEEP_ALIVE_S = 2.5

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_TIME_HEADERS = {
    "total": "x-total-time",
    "validation": "x-validation-time",
    "queue": "x-queue-time",
    "inference": "x-inference-time",
    "per_token": "x-time-per-token",
}


def generating_route(service: Service, kind: type[Reply[Any]], path: str, summary: str) -> Route:
    return Route("POST", path, summary, partial(answer, service, kind), kind.body_type, kind.error, is_watched=True)


async def answer(
    service: Service, kind: type[Reply[Any]], http: web.Request, body: GeneratingBody
) -> web.StreamResponse:
    """A client that has gone cancels this, and leaving the engine's block then cancels its request."""
    try:
        request = await offload.from_bytes(http.content.total_bytes, lambda: kind.request(body, service))
        async with service.engine.generate(request) as generation:
            reply = kind(body, _reply_id(http), generation, service)
            headers = {"x-compute-type": _compute_type(service), "x-compute-characters": str(reply.count_chars())}
            return await (_stream(reply, http, headers) if body.streams else _whole(reply, headers))
    except ShoalError as error:
        if body.streams and kind.streams_refusals and STREAM not in http:
            stream = await _open_stream(http, {})
            await stream.write_eof(server_event(kind.error(error)[1]))
        raise


async def chat_tokens(service: Service, http: web.Request, translate: Callable[[], Request]) -> Tokenized:
    request = await offload.from_bytes(http.content.total_bytes, translate)
    return await service.intake.tokenize(cast(Chat, request.prompts[0]), request)


async def _whole(reply: Reply[Any], headers: dict[str, str]) -> web.Response:
    results = await reply.generation.collect()
    response = await offload.build_json_response(lambda: reply.whole(results), offload.count_event_tokens(results))
    durations_s = reply.generation.durations_s()
    num_prompt, num_generated = reply.count_tokens(results)
    totals = {
        "x-compute-time": f"{durations_s['total']:.6f}",
        "x-prompt-tokens": str(num_prompt),
        "x-generated-tokens": str(num_generated),
        **{header: str(int(1000 * durations_s[part])) for part, header in _TIME_HEADERS.items()},
    }
    response.headers.update(headers | totals)
    return response


async def _stream(reply: Reply[Any], http: web.Request, headers: dict[str, str]) -> web.StreamResponse:
    stream = await _open_stream(http, headers)
    keeping_alive = asyncio.create_task(_keep_alive(http, stream, reply.keep_alive))
    echoes_prompt = reply.generation.request.echo
    try:
        if opening := reply.opening():
            await stream.write(opening)
        async for events in reply.generation:
            # Read before any await, during which more events can come.
            is_finished = reply.generation.is_finished
            if echoes_prompt:
                data = await offload.from_events(events, partial(_encode_events, reply, events))
            else:
                data = _encode_events(reply, events)
            if is_finished:
                keeping_alive.cancel()  # Nothing may follow the end, which can take a while to send.
                await stream.write_eof(data + reply.closing())
            elif data:
                await stream.write(data)
    except ConnectionError:
        raise
    except Exception as error:
        keeping_alive.cancel()
        await stream.write_eof(reply.failure(for_client(error)))
        raise
    finally:
        keeping_alive.cancel()
    return stream


def _encode_events(reply: Reply[Any], events: list[Event]) -> bytes:
    return b"".join([reply.chunks(event) for event in events])


async def _open_stream(http: web.Request, headers: dict[str, str]) -> web.StreamResponse:
    http[STREAM] = stream = web.StreamResponse(headers=_STREAM_HEADERS | headers)
    await stream.prepare(http)
    return stream


async def _keep_alive(http: web.Request, stream: web.StreamResponse, data: bytes) -> None:
    """Watches the count of bytes sent, so that a token costs no timer."""
    with suppress(ConnectionError):
        while transport := http.transport:
            num_sent = http.writer.output_size
            await asyncio.sleep(KEEP_ALIVE_S)
            if http.writer.output_size == num_sent and not transport.get_write_buffer_size():
                await stream.write(data)


def _reply_id(http: web.Request) -> str:
    """A caller may give several requests one id, but agents take replies with one id for the same reply."""
    return f"{secrets.token_hex(8)}-{http[REQUEST_ID]}" if "x-request-id" in http.headers else http[REQUEST_ID]


def _compute_type(service: Service) -> str:
    device = service.shards[0].device.partition(":")[0]
    return service.launch.settings.compute_type or f"{len(service.shards)}-{device}"
