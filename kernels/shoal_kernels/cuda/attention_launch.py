"""Chooses paged attention's grid and tile, and launches it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal_kernels.backend import PAGE_TOKENS, Batch, Heads, Rows
from shoal_kernels.cuda import attention
from shoal_kernels.cuda.card import Card, Chip
from shoal_kernels.cuda.linear import MAX_REGISTERS, MIN_SIDE
from shoal_kernels.cuda.tuning import Trial

# With more rows than this, the rows alone give enough programs.
MAX_SPLIT_KV_ROWS = 64
# So that one long context among short ones is still spread over the GPU.
MIN_LANES = 8
MERGED_HEADS = 4


class AttentionTile(NamedTuple):
    # Of a row and a query head.
    pairs: int
    # This decides the order of summation, so all candidates of a model have the same.
    tokens: int
    warps: int
    stages: int


class Workload(NamedTuple):
    sequence_count: int
    query_length: int
    context_length: int


# The steps that tiles are timed on.
SPLIT_KV_DECODE, BATCHED_DECODE, PREFILL = Workload(4, 1, 1024), Workload(128, 1, 320), Workload(1, 1024, 2048)


class AttentionProblem(NamedTuple):
    chip: Chip
    heads: Heads
    dtype: torch.dtype
    cache_dtype: torch.dtype
    window: int
    workload: Workload

    def list_kernels(self) -> Sequence[Any]:
        return [attention.attend]

    def list_candidates(self) -> Sequence[AttentionTile]:
        width = _get_padded_size(self.heads)
        if self.dtype.itemsize == 4 or width > 256:
            return [AttentionTile(16, 32 if width <= 128 else 16, 8, 2)]
        if width == 256:
            return [AttentionTile(32, 64, 8, 2)]
        # Hopper's tensor cores read the queries from shared memory. Other GPUs hold them in registers.
        if width == 128 and self.chip.capability != 90:
            return [AttentionTile(32, 64, 4, 3), AttentionTile(16, 64, 4, 3)]
        shapes = [(64, 4)]
        if self.workload == PREFILL:
            shapes.append((128, 8))
        elif self.cache_dtype == self.dtype:
            shapes.append((32, 2))
        return [AttentionTile(pairs, 64, warps, stages) for pairs, warps in shapes for stages in (3, 5)]


class AttentionLauncher:
    def __init__(self, card: Card, scratch: Tensor, span_rows: int) -> None:
        self._card, self._scratch, self._span_rows = card, scratch, span_rows

    def launch(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int
    ) -> None:
        row_count, state_size = len(qkv), _get_padded_size(heads) + attention.STATE_EXTRA.value
        states_fit = row_count * heads.queries * _count_splits(batch) * state_size <= len(self._scratch)
        if row_count <= MAX_SPLIT_KV_ROWS and states_fit:
            workload = SPLIT_KV_DECODE
        else:
            workload = BATCHED_DECODE if 2 * (len(batch.spans) - 1) > row_count else PREFILL
        problem = AttentionProblem(self._card.chip, heads, out.dtype, cache.dtype, window, workload)
        tile = self._card.tuner.select_config(problem, partial(self._build_trial, problem))
        self._launch_tile(problem, tile, qkv, scale, batch, cache, out)

    def _launch_tile(
        self,
        problem: AttentionProblem,
        tile: AttentionTile,
        qkv: Tensor,
        scale: float,
        batch: Batch,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        heads, window, split_kv = problem.heads, problem.window or None, problem.workload == SPLIT_KV_DECODE
        row_count, span_count, max_splits, lane_count = len(qkv), len(batch.spans) - 1, _count_splits(batch), 1
        tile_count = heads.kv * cdiv(min(row_count, self._span_rows) * heads.group, tile.pairs)
        if split_kv:
            # The grid is fixed when a graph is captured, long before the context lengths are known.
            visible_splits = min(max_splits, cdiv(window, attention.SPLIT.value) + 1) if window else max_splits
            lane_count = min(visible_splits, max(MIN_LANES, cdiv(2 * problem.chip.processors, span_count * heads.kv)))
        sizes = {"QUERIES": heads.queries, "SIZE": heads.size, "WIDTH": _get_padded_size(heads)}
        self._card.launch(
            attention.attend,
            (span_count, tile_count, lane_count),
            *(qkv, qkv.stride(0), scale * math.log2(math.e), window, batch.spans, batch.rows.slots),
            *(batch.rows.positions, batch.pages, batch.pages.stride(0), cache, out, out.stride(0)),
            *(self._scratch, max_splits),
            **sizes,
            KV=heads.kv,
            GROUP=heads.group,
            OFFSET=heads.offset,
            APART=split_kv,
            TILE=tile.pairs,
            BLOCK=tile.tokens,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=MAX_REGISTERS,
        )
        if split_kv:
            arguments = self._scratch, max_splits, batch.spans[-1:], batch.rows.positions, window, out, out.stride(0)
            grid = row_count, cdiv(heads.queries, MERGED_HEADS)
            self._card.launch(attention.fold_splits, grid, *arguments, **sizes, HEADS=MERGED_HEADS)

    def _build_trial(self, problem: AttentionProblem) -> Trial:
        (sequence_count, query_length, context_length), heads, device = (
            problem.workload,
            problem.heads,
            self._card.device,
        )
        create_random = partial(torch.randn, device=device)
        create_range = partial(torch.arange, dtype=torch.int32, device=device)
        row_count, page_count = sequence_count * query_length, sequence_count * context_length // PAGE_TOKENS
        rows, span_rows = create_range(row_count), min(query_length, self._span_rows)
        batch = Batch(
            Rows(rows // query_length, rows % query_length + context_length - query_length),
            spans=create_range(0, row_count + span_rows, span_rows).clamp_(max=row_count),
            tokens=rows,
            pages=create_range(page_count).view(sequence_count, -1),
        )
        cache = create_random(page_count, heads.kv, 2, PAGE_TOKENS, heads.size, dtype=problem.dtype)
        cache = cache.to(problem.cache_dtype)
        qkv = create_random(row_count, (heads.queries + 2 * heads.kv) * heads.size)
        out = qkv.new_empty(row_count, heads.queries * heads.size, dtype=problem.dtype)

        def launch(tile: AttentionTile, _index: int) -> None:
            self._launch_tile(problem, tile, qkv, heads.size**-0.5, batch, cache, out)

        return Trial(launch, out)


def _get_padded_size(heads: Heads) -> int:
    return max(next_power_of_2(heads.size), MIN_SIDE)


def _count_splits(batch: Batch) -> int:
    return cdiv(batch.pages.shape[1] * PAGE_TOKENS, attention.SPLIT.value)
