"""A request that generates, which an API sees as a stream of events."""

import time
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Self

from shoal_router.choice import Choice
from shoal_router.jobs import Job, check_finish
from shoal_router.metrics import Metrics
from shoal_router.request import Event, Request
from shoal_router.response_memory import RESERVED_OUTPUT_TOKENS, estimate_generation_size
from shoal_router.scheduling.progress import Progress
from shoal_router.scheduling.sequence import Sequence
from shoal_router.tools.parser import merge_tool_deltas

# For each choice. A request whose client is this far behind leaves the batch until the client reads again.
MAX_UNREAD_TOKENS = 256
# An event takes more memory than its token, so a choice's collected events are summed once there are this many.
_MAX_COLLECTED_EVENTS = 256


class Generation(Job):
    """Iterating gives what has come since the last turn, as one event for each choice, so a late reader catches up."""

    def __init__(
        self, request: Request, choices: list[Choice], arrived_s: float, metrics: Metrics, resume: Callable[[Job], None]
    ) -> None:
        super().__init__([choice.sequence for choice in choices], arrived_s, metrics)
        self.request = request
        self.choices = choices
        self.affects_next_step = any(choice.has_stop_strings for choice in choices)
        self._choice_of = dict(zip(self.sequences, choices, strict=True))
        self._due = self.sequences
        self._resume = resume
        self._unread: defaultdict[int, list[Event]] = defaultdict(list)
        self._num_unread_tokens = self._num_accepted_drafts = 0
        self._is_streamed = True
        self._is_reader_notified = False
        self._on_write_done: Callable[[Job], None] | None = None
        prompt_token_count = sum(sequence.prompt_length for sequence in self.sequences)
        self._size = estimate_generation_size(request, prompt_token_count)
        self._max_output_tokens = sum(sequence.max_length for sequence in self.sequences) - prompt_token_count
        self._reserved_tokens = RESERVED_OUTPUT_TOKENS * len(choices)

    @property
    def prompts(self) -> list[Sequence]:
        return self.sequences[:: self.request.n]

    @property
    def num_reasoning_tokens(self) -> int:
        """Those of the generated tokens that were thinking."""
        return sum(choice.num_reasoning for choice in self.choices)

    def durations_s(self) -> dict[str, float]:
        durations_s = super().durations_s()
        longest = max(1, *(choice.num_generated for choice in self.choices))
        return durations_s | {"per_token": durations_s["inference"] / longest}

    def estimate_response_bytes(self) -> int:
        return self._size.prompt_bytes + self._size.token_bytes * min(self._reserved_tokens, self._max_output_tokens)

    def take_due(self) -> list[Sequence]:
        due, self._due = self._due, []
        return due

    def advance(self, progress: Progress, now_s: float) -> bool:
        choice = self._choice_of[progress.sequence]
        if event := choice.advance(progress):
            self._put(event)
            self._observe_tokens(choice, len(event.tokens), progress.step_count, now_s)
            if event.finish:
                choice.finish = event.finish
                self._finish(choice.sequence, now_s)
                return True
        if progress.finish:
            check_finish(progress.finish)
        return False

    def notify_reader(self, on_write_done: Callable[[Job], None]) -> bool:
        if not (self._is_streamed and self._unread) or self.is_finished:
            return False
        # A backlog is due to the reader only if it has yet to respond to an earlier notification.
        if self._is_reader_notified:
            self.is_backed_up = self._num_unread_tokens >= MAX_UNREAD_TOKENS * len(self.sequences)
            return False
        self._is_reader_notified, self._on_write_done = True, on_write_done
        self._wake_reader()
        return True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        if self._on_write_done:
            self._on_write_done(self)
        while not self._unread:
            if self.is_finished:
                raise StopAsyncIteration
            await self._wait()
        return self._take_events()

    async def collect(self) -> list[Event]:
        """In place of the stream: one event for each choice, in order, with all of its output."""
        self._is_streamed = False
        for sequence in self.sequences:
            sequence.is_streamed = False
        self._catch_up()
        while not self.is_finished:
            await self._wait()
        return sorted(self._take_events(), key=attrgetter("index"))

    def _take_events(self) -> list[Event]:
        events = [each[0] if len(each) == 1 else _sum(each) for each in self._unread.values()]
        self._unread.clear()
        self._catch_up()
        return events

    def _catch_up(self) -> None:
        self._num_unread_tokens, self._is_reader_notified = 0, False
        if self.is_backed_up:
            self.is_backed_up, self._due = False, self.sequences
            for choice in self.choices:
                choice.last_token_s = time.perf_counter()  # The pause was the client's.
            self._resume(self)

    def _observe_tokens(self, choice: Choice, token_count: int, step_count: int, now_s: float) -> None:
        self._metrics.num_generated_tokens += token_count
        self._num_accepted_drafts += max(0, token_count - step_count)
        if choice.last_token_s:
            self._metrics.token_gap.observe((now_s - choice.last_token_s) / step_count, step_count)
        else:
            self._metrics.token_gap.observe(0, step_count - 1)
            if not self.first_token_s:
                self.first_token_s = now_s
                self._metrics.first_token.observe(now_s - self.arrived_s)
        choice.last_token_s = now_s

    def _put(self, event: Event) -> None:
        (events := self._unread[event.index]).append(event)
        self.num_generated_tokens += len(event.tokens)
        if self._is_streamed:
            self._num_unread_tokens += len(event.tokens)
            return
        if len(events) >= _MAX_COLLECTED_EVENTS:
            events[:] = [_sum(events)]
        if self.num_generated_tokens > self._reserved_tokens and self.reservation and not self.is_backed_up:
            self._reserved_tokens = self.num_generated_tokens + RESERVED_OUTPUT_TOKENS
            budget, byte_count = self.reservation.budget, self.estimate_response_bytes()
            self.is_backed_up = not budget.grow(self.reservation, byte_count, on_grown=self._catch_up)

    def _finish(self, sequence: Sequence, now_s: float) -> None:
        super()._finish(sequence, now_s)
        self._metrics.generated_tokens.observe(self._choice_of[sequence].num_generated)
        self._metrics.max_new_tokens.observe(sequence.max_length - sequence.prompt_length)
        if self.is_finished:
            self._metrics.drafted_tokens.observe(self._num_accepted_drafts)


def _sum(events: list[Event]) -> Event:
    first, last = events[0], events[-1]
    return Event(
        first.index,
        "".join(event.text for event in events),
        [token for event in events for token in event.tokens],
        last.finish,
        first.prompt_tokens,
        "".join(event.reasoning for event in events),
        tuple(merge_tool_deltas(delta for event in events for delta in event.tool_calls)),
        last.stop_string,
    )
