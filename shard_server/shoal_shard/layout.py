"""Lays a step out as columns of integers, padded to one of the few shapes that the back end has recorded."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from shoal_kernels.backend import Backend
from shoal_shard.slots import Sequence

# A step of prompts wants few rows' logits, and a step of running sequences wants them all. Each gets its own shapes.
FEW_WANTED = 16
# Only steps with drafts or scored prompts need more logits than there are slots. They get buckets up to this size.
MAX_ALL_WANTED = 1024


class Feed(Struct, frozen=True):
    """A sequence's part in a step: the positions that it feeds, and those whose next token it wants."""

    sequence: Sequence
    positions: range
    wanted: list[int]


class Shape(NamedTuple):
    rows: int
    spans: int
    wanted: int

    @property
    def column_sizes(self) -> list[int]:
        """Of the rows' slots and positions, the spans' bounds, and the wanted rows' indices, slots and positions."""
        return [self.rows, self.rows, self.spans + 1, self.wanted, self.wanted, self.wanted]


class Layout:
    """Padding rows stand for the first token of a spare slot, and are in no span."""

    def __init__(self, backend: Backend, max_rows: int, spare_slot: int) -> None:
        self._span_rows, self._spare_slot = backend.span_rows, spare_slot
        # The spare slot follows the sequences' slots, so its index is their count.
        self.buckets = sorted(
            Shape(rows, min(rows, wanted + rows // backend.span_rows), wanted)
            for rows in {min(rows, max_rows) for rows in backend.row_buckets}
            for wanted in {
                min(rows, count) for count in (FEW_WANTED, spare_slot, rows if rows <= MAX_ALL_WANTED else FEW_WANTED)
            }
        )
        self._get_bucket = lru_cache(64)(self._find_bucket)

    def arrange(self, feeds: Iterable[Feed], shape: Shape | None = None) -> tuple[Shape, list[int]]:
        """The columns end to end, in the given shape, or else in the smallest bucket that holds them, if any does."""
        slots: list[int] = []
        positions: list[int] = []
        spans: list[int] = []
        wanted_rows: list[int] = []
        wanted_slots: list[int] = []
        wanted_positions: list[int] = []
        for feed in feeds:
            spans += range(len(slots), len(slots) + len(feed.positions), self._span_rows)
            wanted_rows += [len(slots) + position - feed.positions.start for position in feed.wanted]
            wanted_slots += [feed.sequence.slot] * len(feed.wanted)
            wanted_positions += feed.wanted
            slots += [feed.sequence.slot] * len(feed.positions)
            positions += feed.positions
        shape = shape or self._get_bucket(len(slots), len(spans), len(wanted_rows))

        columns = slots, positions, spans, wanted_rows, wanted_slots, wanted_positions
        paddings = self._spare_slot, 0, len(slots), 0, self._spare_slot, 0
        values: list[int] = []
        for column, padding, size in zip(columns, paddings, shape.column_sizes, strict=True):
            values += column + [padding] * (size - len(column))
        return shape, values

    def _find_bucket(self, row_count: int, span_count: int, logits_count: int) -> Shape:
        shape = Shape(row_count, span_count, logits_count)
        for bucket in self.buckets:
            if bucket.rows >= shape.rows and bucket.spans >= shape.spans and bucket.wanted >= shape.wanted:
                return bucket
        return shape
