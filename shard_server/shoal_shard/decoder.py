"""The one decoder: pre-norm layers of attention and a gated MLP or experts, written for sharding only."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from shoal_kernels.backend import PAGE_TOKENS, Batch, Epilogue
from shoal_proto import shard_pb2 as pb
from shoal_shard import slots
from shoal_shard.architecture import Architecture
from shoal_shard.blocks import Attention, Buffers, InputNorm, MixtureOfExperts, Mlp, Site
from shoal_shard.group import Group
from shoal_shard.layout import Feed
from shoal_shard.parallel import Exchange, Vocabulary
from shoal_shard.rope import rope_angles
from shoal_shard.split import share_heads
from shoal_shard.weights import Weights

# Logits are as wide as the vocabulary, so they are computed in slices of this many rows.
LOGIT_ROWS = 256


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_output_norm: Tensor | None
    mlp: Mlp | MixtureOfExperts
    mlp_output_norm: Tensor | None


class Decoder:
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        group: Group,
        capacity: slots.Capacity,
        expert_parallel: bool,
        cache_dtype: torch.dtype,
    ) -> None:
        self._cache_dtype = cache_dtype
        self.architecture, self.backend, self.dtype = model, weights.backend, weights.dtype
        self.busy_rows, max_rows, max_length = self.backend.busy_rows, capacity.step_tokens, capacity.length
        vocab_share = math.ceil(model.vocab_size / group.size)
        exchange = Exchange(self.backend, group, max(max_rows * model.hidden_size, LOGIT_ROWS * vocab_share))
        head_share = share_heads(model.num_heads, model.num_kv_heads, model.head_size, group)
        ropes = {model.rope, (model.window and model.window.rope) or model.rope}
        angles = {rope: rope_angles(rope, model.head_size, max_length).to(self.backend.device) for rope in ropes}
        self._site = site = Site(model, weights, exchange, head_share, angles, expert_parallel)
        self._buffers = Buffers.new(self.backend, model, head_share, max_rows)
        self._logits = self.backend.zeros((LOGIT_ROWS, vocab_share * group.size), torch.float32)

        self._embedding = _load_vocabulary(site, model.names.embedding)
        self._head = self._embedding if model.tied_head else _load_vocabulary(site, model.names.head)
        self._layers = _load_layers(site)
        self._final_norm = InputNorm(site, model.names.final_norm, gain=model.logit_scale)

    def with_weights(self, weights: Weights) -> Self:
        """The same model with its layers and head in another form. The two share their buffers, and so take turns."""
        other, names = copy.copy(self), self.architecture.names
        other._site = site = replace(self._site, weights=weights)
        other._head = _load_vocabulary(site, names.embedding if self.architecture.tied_head else names.head)
        other._layers = _load_layers(site)
        return other

    @property
    def weight_bytes(self) -> int:
        return self._site.weights.nbytes

    @property
    def page_bytes(self) -> int:
        return len(self._layers) * math.prod(self._page_shape) * self._cache_dtype.itemsize

    def new_cache(self, num_pages: int) -> list[Tensor]:
        return [self.backend.zeros((num_pages, *self._page_shape), self._cache_dtype) for _ in self._layers]

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        self.backend.record(key, operations)

    def run(self, key: Hashable, operations: Callable[[], None], feeds: Sequence[Feed]) -> None:
        self.backend.run(key, operations)

    def encode_images(self, sequence: slots.Sequence) -> pb.Output:
        return pb.Output(slot=sequence.slot, num_encoded=sequence.length)

    def forward(self, batch: Batch, cache: Sequence[Tensor], cache_only: bool) -> None:
        model, rows = self.architecture, self._buffers.first(len(batch.rows.slots))
        self._embedding.embed(batch, rows.residual, model.embedding_scale / model.residual_scale)
        for layer, pages in zip(self._layers, cache, strict=True):
            layer.attention.fill_cache(rows, batch, pages)
            if cache_only and layer is self._layers[-1]:
                return
            self._add(partial(layer.attention, rows, batch, pages), layer.attention_output_norm, rows)
            self._add(partial(layer.mlp, rows), layer.mlp_output_norm, rows)

    def logits(self, rows: Tensor) -> Tensor:
        normed, logits = self._buffers.normed[: len(rows)], self._logits[: len(rows)]
        self._final_norm(self._buffers.residual, normed, select=rows)
        self._head.score(normed, logits)
        return logits[:, : self.architecture.vocab_size]

    @property
    def _page_shape(self) -> tuple[int, ...]:
        heads = self._site.head_share.heads
        return heads.kv, 2, PAGE_TOKENS, heads.size

    def _add(self, block: Callable[[Tensor, Epilogue], None], output_norm: Tensor | None, rows: Buffers) -> None:
        """Adds a block's result to the residual stream."""
        if output_norm is None:
            block(rows.residual, Epilogue.ADD)
            return
        block(rows.precise, Epilogue.STORE)
        self.backend.norm(rows.precise, output_norm, self.architecture.norm_epsilon, rows.precise)
        self.backend.add_parts(rows.precise[None], rows.residual)


def _load_vocabulary(site: Site, module: str) -> Vocabulary:
    return Vocabulary(site.weights, site.exchange, module, site.model.vocab_size, site.model.hidden_size)


def _load_layers(site: Site) -> list[Layer]:
    return site.weights.in_parallel(partial(_load_layer, site), range(site.model.num_layers))


def _load_layer(site: Site, index: int) -> Layer:
    model, names = site.model, site.model.names
    at, mixture = names.layer.format(index), model.mixture_in(index)

    def output_norm(name: str | None) -> Tensor | None:
        return site.norm_weight(at + name, model.hidden_size) if name else None

    norm = InputNorm(site, at + names.mlp_norm)
    return Layer(
        Attention(site, index),
        output_norm(names.attention_output_norm),
        MixtureOfExperts(site, norm, mixture, at) if mixture else Mlp(site, norm, names.mlp.at(at), model.mlp_size),
        output_norm(names.mlp_output_norm),
    )
