"""The budget for the memory that the router takes to collect and encode responses.

Each size per item is that of the API which takes the most, including the encoded response.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shoal_proto.errors import InvalidRequestError, OverloadedError
from shoal_router.request import Request

MAX_REQUEST_BYTES = 512 << 20
MAX_TOTAL_BYTES = 2 << 30
# The first bytes of each reservation are outside that total, so that large requests cannot exclude ordinary ones.
EXEMPT_BYTES = 2 << 20
# Output is reserved this many tokens ahead for each choice, since most outputs end long before `max_tokens`.
RESERVED_OUTPUT_TOKENS = 512

# A sequence's copy of its prompt, and the hashes of its pages.
PROMPT_TOKEN_BYTES = 12
# A prompt token's id in a list, and in JSON.
_TOKEN_ID_BYTES = 24
_OUTPUT_TOKEN_BYTES = 240
# For the logprob of a token, and for each of its top logprobs.
_LOGPROB_BYTES = 496
# The id and the type of each token of a text to embed or classify.
POOLED_TOKEN_BYTES = 16
# For each float of an embedding, or each label's probability.
POOLED_VALUE_BYTES = 60
# Of a text that is tokenized with offsets: for each token, and for each byte of its UTF-8.
_TOKENIZED_TOKEN_BYTES = 480
_TOKENIZED_BYTE_BYTES = 48


class ResponseMemoryBudget:
    def __init__(self) -> None:
        self.free_bytes = MAX_TOTAL_BYTES
        # For each reservation that waits to grow, its next size and its callback.
        self._waiters: dict[Reservation, tuple[int, Callable[[], None]]] = {}
        # One reservation at a time may grow past the total. Otherwise all could wait for each other.
        self._overcommitted: Reservation | None = None

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator["Reservation"]:
        """Raises OverloadedError if `byte_count` does not fit.

        If the block succeeds, the reservation lasts until the current task ends. aiohttp and gRPC run each request in
        its own task, which encodes and sends the response after the handler has returned.
        """
        reservation, task = Reservation(self), asyncio.current_task()
        assert task
        if not self._try_resize(reservation, byte_count):
            raise OverloadedError("Model is overloaded")
        try:
            yield reservation
        except BaseException:
            self._release(reservation)
            raise
        task.add_done_callback(lambda _: self._release(reservation))

    def grow(self, reservation: "Reservation", byte_count: int, on_grown: Callable[[], None]) -> bool:
        """Returns whether `reservation` has grown to `byte_count`. If not, calls `on_grown` once it has."""
        if not self._try_resize(reservation, byte_count):
            self._overcommitted = self._overcommitted or reservation
            if not self._try_resize(reservation, byte_count):
                self._waiters[reservation] = byte_count, on_grown
                return False
        return True

    def _try_resize(self, reservation: "Reservation", byte_count: int) -> bool:
        added_bytes = max(byte_count, EXEMPT_BYTES) - max(reservation.byte_count, EXEMPT_BYTES)
        if added_bytes > max(0, self.free_bytes) and reservation is not self._overcommitted:
            return False
        self.free_bytes -= added_bytes
        reservation.byte_count = byte_count
        return True

    def _release(self, reservation: "Reservation") -> None:
        self._waiters.pop(reservation, None)
        if reservation.byte_count <= EXEMPT_BYTES:
            return
        self._try_resize(reservation, 0)
        if reservation is self._overcommitted:
            self._overcommitted = None
        # The largest first: it is likely to finish first, and then frees the most.
        for waiter in sorted(self._waiters, key=lambda waiter: -waiter.byte_count):
            byte_count, on_grown = self._waiters.pop(waiter)
            if self.grow(waiter, byte_count, on_grown):
                on_grown()


@dataclass(eq=False)
class Reservation:
    budget: ResponseMemoryBudget
    byte_count: int = 0


@dataclass(frozen=True)
class GenerationSize:
    prompt_bytes: int
    # For each generated token.
    token_bytes: int


def estimate_generation_size(request: Request, prompt_token_count: int) -> GenerationSize:
    """`prompt_token_count` is the sum over all choices."""
    token_bytes = _OUTPUT_TOKEN_BYTES + (_LOGPROB_BYTES * (1 + request.top_logprobs) if request.logprobs else 0)
    returned_bytes = request.echo * token_bytes + request.returns_prompt_token_ids * _TOKEN_ID_BYTES
    return GenerationSize(prompt_token_count * (PROMPT_TOKEN_BYTES + returned_bytes), token_bytes)


def limit_output_lengths(request: Request, prompt_lengths: list[int], max_total_tokens: int) -> list[int]:
    """Returns the most output tokens for each prompt's choices, such that the response fits MAX_REQUEST_BYTES.

    A request that leaves its length to the context gets what fits. Any other is refused if its `max_tokens` does not.
    """
    max_tokens = max_total_tokens if request.max_tokens is None else max(1, request.max_tokens)
    lengths = [min(max_tokens, max_total_tokens - length) for length in prompt_lengths]
    size, choice_count = estimate_generation_size(request, request.n * sum(prompt_lengths)), request.n * len(lengths)
    required_bytes = size.prompt_bytes + size.token_bytes * request.n * sum(lengths)
    if required_bytes <= MAX_REQUEST_BYTES:
        return lengths
    fitting_tokens = (MAX_REQUEST_BYTES - size.prompt_bytes) // (size.token_bytes * choice_count)
    if max_tokens >= max_total_tokens and fitting_tokens >= RESERVED_OUTPUT_TOKENS:
        return [min(length, fitting_tokens) for length in lengths]

    is_cause = {"max_tokens": fitting_tokens > 0, "n": request.n > 1, "top_logprobs": request.top_logprobs > 0}
    is_cause |= {"echo": request.echo, "prompts": len(lengths) > 1}
    is_cause["return_token_ids"] = request.returns_prompt_token_ids
    fields = [request.dialect.name_of(field) for field, applies in is_cause.items() if applies] or ["prompt"]
    hint = f"Reduce {' or '.join(f'`{field}`' for field in fields)}."
    if fitting_tokens > 0:
        hint += f" With the other fields unchanged, {fitting_tokens:,} output tokens fit for each choice."
    raise build_size_error(required_bytes, hint, fields[0])


def estimate_tokenized_bytes(utf8_length: float, token_count: float) -> float:
    return _TOKENIZED_BYTE_BYTES * utf8_length + _TOKENIZED_TOKEN_BYTES * token_count


def build_size_error(required_bytes: float, hint: str, field: str | None = None) -> InvalidRequestError:
    return InvalidRequestError(
        f"The response would take up to {required_bytes / 2**20:,.0f} MiB of the server's memory, "
        f"but the limit for one request is {MAX_REQUEST_BYTES >> 20} MiB. {hint}",
        field,
    )
