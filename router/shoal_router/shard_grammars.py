"""The router's record of the grammars that the shards have compiled. A sequence is admitted only once its is ready."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from shoal_proto.errors import GenerationError, InvalidRequestError, OverloadedError, ShoalError
from shoal_router.grammar_workers.protocol import FAST_LIMITS
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.scheduling.sequence import GrammarCost, Sequence
from shoal_router.shards import ShardLostError, Shards

# On each shard, for the compiled grammars and the matchers of all open requests, and of one request.
MAX_PINNED_BYTES = 1 << 30
MAX_REQUEST_BYTES = 512 << 20
# For grammars that no open request uses.
_MAX_IDLE_COUNT = 128
_MAX_IDLE_BYTES = 256 << 20
_MAX_CRASH_COUNT = 2


@dataclass
class _Entry:
    cost: GrammarCost
    ref_count: int = 0
    # Shard crashes during its Prepare calls, since the last call that succeeded.
    crash_count: int = 0
    is_in_flight: bool = False


class ShardGrammars:
    def __init__(
        self,
        shards: Shards,
        scheduler: Scheduler,
        on_prepared: Callable[[], None],
        on_failed: Callable[[str, ShoalError], None],
    ) -> None:
        self._shards, self._scheduler = shards, scheduler
        self._on_prepared, self._on_failed = on_prepared, on_failed
        # Least recently used first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._pinned_bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._slow_compilation = asyncio.Lock()

    @contextmanager
    def pin(self, sequences: list[Sequence]) -> Iterator[None]:
        """Keeps the grammars of `sequences` compiled on the shards during the block, across recoveries too."""
        costs = {sequence.grammar: sequence.grammar_cost for sequence in sequences if sequence.grammar}
        counts = Counter(sequence.grammar for sequence in sequences if sequence.grammar)
        max_running = self._scheduler.num_slots
        matcher_bytes = sum(cost.matcher_bytes * min(counts[grammar], max_running) for grammar, cost in costs.items())
        self._check_memory(costs, matcher_bytes, len(sequences))
        self._pinned_bytes += matcher_bytes
        entries = [self._acquire(grammar, cost) for grammar, cost in costs.items()]
        try:
            yield
        finally:
            self._pinned_bytes -= matcher_bytes
            for entry in entries:
                entry.ref_count -= 1
                self._pinned_bytes -= 0 if entry.ref_count else entry.cost.memory_bytes

    def start(self) -> None:
        """Call it when new shards have started."""
        for grammar in self._entries:
            self._start_preparing(grammar)

    def crash(self) -> None:
        """Call it when the shards are lost."""
        for task in self._tasks:
            task.cancel()
        self._entries = OrderedDict((grammar, entry) for grammar, entry in self._entries.items() if entry.ref_count)
        self._scheduler.pending_grammars = set(self._entries)
        for grammar, entry in self._entries.items():
            entry.crash_count += entry.is_in_flight
            entry.is_in_flight = False
            if entry.crash_count >= _MAX_CRASH_COUNT:
                self._on_failed(grammar, GenerationError("This request's grammar keeps crashing the model's shards."))

    def _check_memory(self, costs: dict[str, GrammarCost], matcher_bytes: int, sequence_count: int) -> None:
        if matcher_bytes > MAX_REQUEST_BYTES:
            raise InvalidRequestError(
                f"Following the grammar in {sequence_count} sequences takes {matcher_bytes >> 20:,} MiB of memory, "
                f"but a request may take {MAX_REQUEST_BYTES >> 20} MiB. Lower `n`, or simplify the grammar.",
                "n",
            )
        unpinned = (cost for grammar, cost in costs.items() if not self._entries.get(grammar, _Entry(cost)).ref_count)
        required_bytes = matcher_bytes + sum(cost.memory_bytes for cost in unpinned)
        if self._pinned_bytes + required_bytes > MAX_PINNED_BYTES:
            raise OverloadedError("Model is overloaded")

    def _acquire(self, grammar: str, cost: GrammarCost) -> _Entry:
        if grammar not in self._entries:
            self._entries[grammar] = _Entry(cost)
            self._scheduler.pending_grammars.add(grammar)
            if self._scheduler.has_shards:
                self._start_preparing(grammar)
        self._entries.move_to_end(grammar)
        entry = self._entries[grammar]
        self._pinned_bytes += 0 if entry.ref_count else entry.cost.memory_bytes
        entry.ref_count += 1
        return entry

    def _start_preparing(self, grammar: str) -> None:
        self._tasks.add(task := asyncio.create_task(self._prepare(grammar, self._entries[grammar])))
        task.add_done_callback(self._tasks.discard)

    async def _prepare(self, grammar: str, entry: _Entry) -> None:
        async with self._slow_compilation if entry.cost.compile_s > FAST_LIMITS.cpu_s else nullcontext():
            if not entry.ref_count:
                self._remove(grammar)
                return
            entry.is_in_flight = True
            try:
                await self._shards.prepare(grammar, self._evict_idle())
            except ShardLostError:
                return  # The engine sees the same loss, and calls `crash`.
            except GenerationError as error:
                self._remove(grammar)
                self._on_failed(grammar, error)
                return
        entry.is_in_flight, entry.crash_count = False, 0
        self._scheduler.pending_grammars.remove(grammar)
        self._on_prepared()

    def _evict_idle(self) -> list[str]:
        """Removes and returns the least recently used grammars that exceed the limits for idle ones."""
        # A step in flight can admit a sequence whose request has since been cancelled.
        in_use = {sequence.grammar for plan in self._scheduler.in_flight for sequence in plan.sequences}
        in_use |= self._scheduler.pending_grammars
        evicted, idle_count, idle_bytes = [], 0, 0
        for grammar, entry in reversed(self._entries.items()):
            if not entry.ref_count and grammar not in in_use:
                idle_count, idle_bytes = idle_count + 1, idle_bytes + entry.cost.memory_bytes
                if idle_count > _MAX_IDLE_COUNT or idle_bytes > _MAX_IDLE_BYTES:
                    evicted.append(grammar)
        for grammar in evicted:
            self._remove(grammar)
        return evicted

    def _remove(self, grammar: str) -> None:
        del self._entries[grammar]
        self._scheduler.pending_grammars.discard(grammar)
