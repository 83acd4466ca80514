"""Runs feeds through one model and its KV cache, and samples after the positions that they want."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shoal_kernels.backend import PAGE_TOKENS, Backend, Batch, GraphCaptureError, Reading, Rows
from shoal_kernels.sampling import Choices
from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_proto.limits import MAX_TOP_LOGPROBS
from shoal_shard.decoder import LOGIT_ROWS
from shoal_shard.layout import Feed, Layout, Shape
from shoal_shard.slots import Capacity, Slots, fill
from shoal_shard.slots import Sequence as SlotSequence

_CACHED_VIEW_COUNT = 64


class Model(Protocol):
    backend: Backend
    # The prompt tokens that make a step efficient.
    busy_rows: int

    @property
    def weight_bytes(self) -> int: ...

    @property
    def page_bytes(self) -> int: ...

    def new_cache(self, num_pages: int) -> list[Tensor]: ...

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        """As the back end's, unless the model works outside the back end too, and so cannot be recorded."""

    def run(self, key: Hashable, operations: Callable[[], None], feeds: Sequence[Feed]) -> None:
        """Likewise. The operations call `forward` with the feeds' rows."""

    def encode_images(self, sequence: SlotSequence) -> pb.Output:
        """Goes on for about as long as `busy_rows` take, and tells how far it has got. Every rank must call this."""

    def forward(self, batch: Batch, cache: Sequence[Tensor], cache_only: bool) -> None:
        """Feeds the batch's tokens. `logits` then reads the result, unless the pass was only to fill the cache."""

    def logits(self, rows: Tensor) -> Tensor:
        """For up to LOGIT_ROWS rows of the last batch, by index. Valid until the next call."""


class Forward:
    def __init__(self, model: Model, cache: list[Tensor], slots: Slots, max_rows: int) -> None:
        self.backend, self.max_rows = model.backend, max_rows
        self.model, self.cache, self.slots = model, cache, slots
        self._layout = Layout(self.backend, max_rows, slots.spare)
        self._inputs = self.backend.zeros((6 * max_rows + 1,), torch.int32)
        self._host_inputs = np.zeros(len(self._inputs), np.int32)
        shape = max_rows, 1 + MAX_TOP_LOGPROBS
        self._choices = Choices(self.backend.zeros(shape, torch.int32), self.backend.zeros(shape, torch.float32))
        # Slicing a tensor takes microseconds, and consecutive decode steps need the same slices.
        self._get_input_views = lru_cache(_CACHED_VIEW_COUNT)(self._slice_inputs)
        self._get_choice_views = lru_cache(_CACHED_VIEW_COUNT)(self._slice_choices)

    def beside(self, model: Model, cache: list[Tensor]) -> "Forward":
        """Another model, over the same sequences and page numbers."""
        return Forward(model, cache, self.slots, self.max_rows)

    def warm_up(self) -> None:
        """Runs every kernel once, so that no request waits for a compiler."""
        # Largest first, so that the smaller recordings fit in the memory that it took.
        for shape in reversed(self._layout.buckets):
            self._write_inputs([], shape)
            try:
                self.model.record((self, shape), partial(self._operations, shape))
            except GraphCaptureError as error:
                raise StartupError(
                    f"The CUDA graph of a step of {shape.rows} tokens cannot be captured: {error}\n"
                    "--cuda-graphs 0 serves without graphs, more slowly."
                ) from error
        self.run_padding(1)

    def run_padding(self, rows: int) -> None:
        """A step that changes nothing, to show how much time or memory such a step takes."""
        shape = self._write_inputs([], Shape(rows, rows, rows))
        spare = self.slots.tokens[self.slots.spare, :PAGE_TOKENS]
        # Unlike tokens, so that the rows go to different experts, as those of a text do.
        fill(self.backend, spare, range(0, 257 * len(spare), 257))
        fill(self.backend, self._inputs[rows:], [row % len(spare) for row in range(rows)])
        self._run(shape, [])
        self.backend.read(self._choices.ids[:1, :1]).wait()

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        source, target = torch.tensor([sources, targets]).to(self.backend.device, non_blocking=True)
        # As bytes, since torch does not index fp8 on every device.
        for pages in (layer_cache.view(torch.uint8) for layer_cache in self.cache):
            pages.index_copy_(0, target, pages.index_select(0, source))

    def start(self, feeds: list[Feed]) -> Reading:
        """Gives the ids and the logprobs chosen after each wanted position, in order."""
        if feeds:
            self._run(self._write_inputs(feeds), feeds)
        row_count = top_logprobs = 0
        for feed in feeds:
            row_count += len(feed.wanted)
            top_logprobs = max(top_logprobs, feed.sequence.top_logprobs)
        return self.backend.read(*self._get_choice_views(row_count, 1 + top_logprobs))

    def _slice_choices(self, row_count: int, column_count: int) -> tuple[Tensor, Tensor]:
        return self._choices.ids[:row_count, :column_count], self._choices.logprobs[:row_count, :column_count]

    def _slice_inputs(self, length: int) -> tuple[Tensor, Tensor]:
        """Returns the start of the device's buffer, and of the host's."""
        return self._inputs[:length], torch.from_numpy(self._host_inputs[:length])

    def _write_inputs(self, feeds: list[Feed], shape: Shape | None = None) -> Shape:
        shape, values = self._layout.arrange(feeds, shape)
        self._host_inputs[: len(values)] = values
        self.backend.write(*self._get_input_views(len(values)))
        return shape

    def _run(self, shape: Shape, feeds: list[Feed]) -> None:
        self.model.run((self, shape), partial(self._operations, shape), feeds)

    def _operations(self, shape: Shape) -> None:
        sizes = shape.column_sizes
        slots, positions, spans, wanted_rows, wanted_slots, wanted_positions = self._inputs[: sum(sizes)].split(sizes)
        tokens, sampling = self.slots.tokens, self.slots.sampling
        batch = Batch(Rows(slots, positions), spans, tokens, self.slots.pages)
        self.model.forward(batch, self.cache, not shape.wanted)
        for first in range(0, len(wanted_rows), LOGIT_ROWS):
            part = slice(first, min(first + LOGIT_ROWS, len(wanted_rows)))
            logits = self.model.logits(wanted_rows[part])
            out = Choices(self._choices.ids[part], self._choices.logprobs[part])
            self.backend.sample(logits, Rows(wanted_slots[part], wanted_positions[part]), sampling, tokens, out)


def run_empty_step(model: Model, capacity: Capacity, rows: int) -> None:
    """Before there is a cache, to see which kernels and how much memory a step takes. Every rank must call this."""
    slots = Slots(model.backend, capacity, num_pages=0)
    Forward(model, model.new_cache(slots.num_pages), slots, capacity.step_tokens).run_padding(rows)
