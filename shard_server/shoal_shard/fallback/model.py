"""A transformers model as the runner's `Model`. A step's rows pass through it as one sequence with no padding."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal_kernels.backend import Batch
from shoal_proto import shard_pb2 as pb
from shoal_shard import slots
from shoal_shard.fallback.attention import PagedAttention, attending
from shoal_shard.fallback.layers import layers_of, stand_in
from shoal_shard.fallback.modules import Modules
from shoal_shard.fallback.steady import Steady
from shoal_shard.fallback.vision import ImageError, Run, Vision
from shoal_shard.layout import Feed


class TransformersModel:
    def __init__(self, modules: Modules, dtype: torch.dtype, cache_dtype: torch.dtype, vision: Vision | None) -> None:
        self.backend = backend = modules.exchange.backend
        self.dtype, self.vision, self.weight_bytes = dtype, vision, modules.nbytes
        self._cache_dtype = cache_dtype
        # Python's part in a step is the same for any number of rows, so it takes more of them to pay for it.
        self.busy_rows = min(4 * backend.busy_rows, backend.step_rows)
        self._model, self._layers = modules.model, layers_of(modules.model)
        self.attention = PagedAttention(backend, modules.heads)
        self._steady_layers, self._steady_head = Steady(), Steady()
        self.runs: Sequence[Run] = ()
        self._output: Any = None

    @property
    def page_bytes(self) -> int:
        return sum(map(math.prod, self.attention.page_shapes)) * self._cache_dtype.itemsize

    def new_cache(self, num_pages: int) -> list[Tensor]:
        return [self.backend.zeros((num_pages, *shape), self._cache_dtype) for shape in self.attention.page_shapes]

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        self.run(key, operations, [])

    def run(self, key: Hashable, operations: Callable[[], None], feeds: Sequence[Feed]) -> None:
        self.runs = [Run(feed.positions, feed.sequence.images) for feed in feeds] if self.vision else ()
        # Where images lie, and so the positions of what follows them, is worked out in Python.
        if self.vision:
            operations()
        else:
            self.backend.run_mixed(key, operations)

    def encode_images(self, sequence: slots.Sequence) -> pb.Output:
        unfed = [image for image in sequence.images if image.end > sequence.num_fed]
        try:
            image = self.vision.encode_piece(unfed, self.busy_rows) if self.vision else None
        except ImageError:
            return pb.Output(slot=sequence.slot, finish=pb.FINISH_IMAGE_FAILED)
        return pb.Output(slot=sequence.slot, num_encoded=image.start if image else sequence.length)

    def forward(self, batch: Batch, cache: Sequence[Tensor] | None, cache_only: bool) -> None:
        positions = batch.rows.positions[None].long()
        tokens = batch.tokens[batch.rows.slots, batch.rows.positions][None].long()
        inputs = {"input_ids": tokens, "position_ids": positions}
        if self.vision:
            with torch.inference_mode():
                inputs = self.vision.layer_inputs(self.runs, tokens, positions)
        with self._steady_layers.applied(), self.attention.over(batch, cache):
            # Without a mask, transformers would look through the positions for where each sequence starts.
            self._output = self._layers(**inputs, attention_mask=torch.ones_like(tokens), use_cache=False)

    def logits(self, rows: Tensor) -> Tensor:
        """The model's own code makes them, since it may scale or cap them. Some of it also asks for masks."""
        with self._steady_head.applied(), attending(self.attention):
            chosen = type(self._output)(last_hidden_state=self._output.last_hidden_state[:, rows])
            with stand_in(self._layers, lambda *args, **kwargs: chosen):
                logits = self._model(input_ids=torch.zeros_like(rows[None], dtype=torch.long), use_cache=False).logits
            return logits[0].float().contiguous()
