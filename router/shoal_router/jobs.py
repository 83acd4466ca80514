"""A job is a request's sequences, and what becomes of their outputs."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from shoal_proto.errors import GenerationError, InvalidRequestError, ShoalError
from shoal_proto.shard_pb2 import (
    FINISH_GRAMMAR_FAILED,
    FINISH_IMAGE_FAILED,
    FINISH_NOT_FINITE,
    FINISH_REJECTED,
    Finish,
    Sampling,
)
from shoal_router.metrics import Metrics
from shoal_router.response_memory import (
    MAX_REQUEST_BYTES,
    POOLED_TOKEN_BYTES,
    POOLED_VALUE_BYTES,
    Reservation,
    build_size_error,
)
from shoal_router.scheduling.progress import Progress
from shoal_router.scheduling.sequence import Sequence

_FAILURES = {
    FINISH_NOT_FINITE: "The model's output is not finite. A wider --dtype may help.",
    FINISH_IMAGE_FAILED: "The model failed on one of the request's images. The server's log has the cause.",
}
# The CPU time that a shard may spend on following one request's grammar, while every other sequence waits.
GRAMMAR_BUDGET_S = 10
GRAMMAR_BUDGET_PER_TOKEN_S = 0.05


def check_finish(finish: Finish) -> None:
    """Raises the error of a sequence that failed."""
    if finish == FINISH_GRAMMAR_FAILED:
        raise InvalidRequestError(
            "The output format cannot be followed further: it is too complex, or allows no next token."
        )
    if finish in _FAILURES:
        raise GenerationError(_FAILURES[finish])


@dataclass(eq=False)
class Record:
    """A request that an API is answering."""

    id: str
    route: str
    arrived_s: float = field(default_factory=time.perf_counter)
    # None until it is queued.
    job: "Job | None" = None


# That of the request which the running task answers.
current_record = ContextVar[Record | None]("current_record", default=None)


class Job(ABC):
    def __init__(self, sequences: list[Sequence], arrived_s: float, metrics: Metrics) -> None:
        self.sequences = sequences
        self.request_id: str | None = None
        self.num_generated_tokens = 0
        # Whether `advance` can end or queue sequences by itself, and so must run before the next step is planned.
        self.affects_next_step = True
        # Whether it is to leave the batch and wait for its reader, or for response memory.
        self.is_backed_up = False
        # Set when it is queued.
        self.reservation: Reservation | None = None
        # What has yet to be passed to `advance`. None unless the job is in the output queue.
        self.queued_progresses: dict[Sequence, Progress] | None = None
        # By `time.perf_counter`, and 0 until they come.
        self.arrived_s, self.queued_s = arrived_s, time.perf_counter()
        self.started_s = self.first_token_s = self.finished_s = 0.0
        self._metrics = metrics
        self._num_unfinished = len(sequences)
        self._grammar_s = 0.0
        self._error: ShoalError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    @property
    def prompts(self) -> list[Sequence]:
        """One sequence for each prompt."""
        return self.sequences

    @property
    def num_prompt_tokens(self) -> int:
        return sum(sequence.prompt_length for sequence in self.prompts)

    @property
    def num_cached_tokens(self) -> int:
        return sum(sequence.num_cached or 0 for sequence in self.prompts)

    def durations_s(self) -> dict[str, float]:
        """Where a finished job's time went."""
        return {
            "total": self.finished_s - self.arrived_s,
            "validation": self.queued_s - self.arrived_s,
            "queue": self.started_s - self.queued_s,
            "inference": self.finished_s - self.started_s,
        }

    def start(self, sequence: Sequence, now_s: float) -> None:
        """For a sequence's first admission."""
        self.started_s = self.started_s or now_s
        self._metrics.num_prompt_tokens += sequence.prompt_length
        self._metrics.num_cached_tokens += sequence.num_cached or 0

    @abstractmethod
    def estimate_response_bytes(self) -> int:
        """What to reserve before it is queued."""

    @abstractmethod
    def take_due(self) -> list[Sequence]:
        """The sequences that are to join the queue now."""

    @abstractmethod
    def advance(self, progress: Progress, now_s: float) -> bool:
        """Whether the sequence is done. A ShoalError fails the whole job."""

    def notify_reader(self, on_write_done: "Callable[[Job], None]") -> bool:
        """Returns whether it woke a stream's reader, which calls `on_write_done` when it asks for more events."""
        return False

    def add_grammar_time(self, cpu_s: float) -> None:
        """Raises InvalidRequestError once the total exceeds the job's budget."""
        self._grammar_s += cpu_s
        if self._grammar_s > GRAMMAR_BUDGET_S + GRAMMAR_BUDGET_PER_TOKEN_S * self.num_generated_tokens:
            raise InvalidRequestError(
                f"The output format is too complex: following it took more than {GRAMMAR_BUDGET_S} s of CPU time, "
                f"plus {1000 * GRAMMAR_BUDGET_PER_TOKEN_S:.0f} ms for each token."
            )

    def fail(self, error: ShoalError) -> None:
        self._error = error
        self._wake_reader()

    def _finish(self, sequence: Sequence, now_s: float) -> None:
        self._metrics.input_length.observe(sequence.prompt_length)
        self._num_unfinished -= 1
        if self.is_finished:
            self.finished_s = now_s
            for part, seconds in self.durations_s().items():
                self._metrics.durations[part].observe(seconds)
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        """A bare future, since an `asyncio.Event` would add two coroutines to each token's cost."""
        if self._error:
            raise self._error
        self._waiter = asyncio.Future()
        return self._waiter


class PoolingJob(Job):
    """Queues only about `window_tokens` of its texts at a time, so that a large request takes turns with others."""

    def __init__(
        self, inputs: list[tuple[list[int], list[int]]], window_tokens: int, output_width: int, metrics: Metrics
    ) -> None:
        sequences = [Sequence(tokens, len(tokens) + 1, [], Sampling(), token_types=types) for tokens, types in inputs]
        super().__init__(sequences, time.perf_counter(), metrics)
        self._held_back = deque(sequences)
        self._room = window_tokens
        self._output_width = output_width
        self._outputs: dict[Sequence, bytes] = {}

    def estimate_response_bytes(self) -> int:
        byte_count = POOLED_VALUE_BYTES * self._output_width * len(self.sequences)
        if byte_count > MAX_REQUEST_BYTES:
            max_count = MAX_REQUEST_BYTES // (POOLED_VALUE_BYTES * self._output_width)
            raise build_size_error(byte_count, f"Send at most {max_count:,} texts in `input`.", "input")
        # The tokens are freed before the response is encoded.
        return max(byte_count, POOLED_TOKEN_BYTES * self.num_prompt_tokens)

    def take_due(self) -> list[Sequence]:
        due = []
        while self._held_back and self._room > 0:
            due.append(self._held_back.popleft())
            self._room -= due[-1].prompt_length
        return due

    def advance(self, progress: Progress, now_s: float) -> bool:
        sequence = progress.sequence
        if progress.finish == FINISH_REJECTED:
            raise InvalidRequestError(
                f"The model's own code rejects the text at index {self.sequences.index(sequence)}. "
                "If it is token ids, they may lack a special token that the model needs."
            )
        check_finish(progress.finish)
        self._outputs[sequence] = progress.pooled
        self._room += sequence.prompt_length
        self._finish(sequence, now_s)
        return True

    async def collect(self) -> list[bytes]:
        while not self.is_finished:
            await self._wait()
        return [self._outputs[sequence] for sequence in self.sequences]
