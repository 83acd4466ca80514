"""Estimates what translating a request or a response costs, and so whether it runs on the event loop or on a thread."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from aiohttp import web

from shoal_router.request import Event
from shoal_router.thread_pools import MAX_INLINE_MS, run_by_cost

_Result = TypeVar("_Result")

_BYTES_PER_MS = 1 << 16
_TOKENS_PER_MS = 2000
_FLOATS_PER_MS = 16_384
# The most list items that one call of the encoder gets.
_SLICE_LENGTH = 256
# A response's long lists are at most this deep, as in `choices[0].logprobs.content`.
_MAX_SLICED_DEPTH = 5
_ENCODER = msgspec.json.Encoder()


async def from_bytes(num_bytes: int, translate: Callable[[], _Result]) -> _Result:
    return await run_by_cost(num_bytes / _BYTES_PER_MS, translate)


async def from_events(events: list[Event], translate: Callable[[], _Result]) -> _Result:
    return await from_tokens(count_event_tokens(events), translate)


async def from_tokens(token_count: int, translate: Callable[[], _Result]) -> _Result:
    return await run_by_cost(token_count / _TOKENS_PER_MS, translate)


async def from_floats(num_floats: int, translate: Callable[[], _Result]) -> _Result:
    return await run_by_cost(num_floats / _FLOATS_PER_MS, translate)


def count_event_tokens(events: list[Event]) -> int:
    """Including top logprobs, estimated from the last token of each list."""
    token_lists = (tokens for event in events for tokens in (event.prompt_tokens, event.tokens) if tokens)
    return sum(len(tokens) * (1 + len(tokens[-1].top)) for tokens in token_lists)


async def build_json_response(
    build_body: Callable[[], object], token_count: int = 0, float_count: int = 0
) -> web.Response:
    """For a body with about `token_count` tokens and `float_count` floats."""
    cost_ms = token_count / _TOKENS_PER_MS + float_count / _FLOATS_PER_MS
    encode = _ENCODER.encode if cost_ms <= MAX_INLINE_MS else encode_json_in_slices
    return web.Response(body=await run_by_cost(cost_ms, lambda: encode(build_body())), content_type="application/json")


def encode_json_in_slices(body: object) -> bytearray:
    """The encoder holds the GIL, so one call for a large body would stall the event loop from any thread."""
    _append_json(output := bytearray(), body, _MAX_SLICED_DEPTH)
    return output


def _append_json(output: bytearray, value: object, remaining_depth: int) -> None:
    if not (remaining_depth and isinstance(value, dict | list) and value):
        output += _ENCODER.encode(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            output += b"%b%b:" % (b"," if index else b"{", _ENCODER.encode(str(key)))
            _append_json(output, item, remaining_depth - 1)
        output += b"}"
    else:
        is_long = len(value) > _SLICE_LENGTH
        for index in range(0, len(value), _SLICE_LENGTH if is_long else 1):
            output += b"," if index else b"["
            if is_long:
                output += memoryview(_ENCODER.encode(value[index : index + _SLICE_LENGTH]))[1:-1]
            else:
                _append_json(output, value[index], remaining_depth - 1)
        output += b"]"
