"""Launches a GEMM with the kernel and tile that are fastest for its shape on this GPU."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from shoal_kernels.backend import Epilogue, Matrix
from shoal_kernels.cuda import linear, split_k, tma_linear
from shoal_kernels.cuda.card import Card, Chip
from shoal_kernels.cuda.packed import is_packed
from shoal_kernels.cuda.tuning import Trial, copy_for_rotation

Config = linear.Tile | tma_linear.TmaTile | split_k.ParallelTile
# A GEMM uses the configuration of the next of these. Each is a size that warm-up runs.
TUNED_ROW_COUNTS = 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048
# A tile with fewer rows than the GEMM reads the weights again. Past this many times, it is never the fastest.
MAX_ROW_TILES = 4
LARGE_TILE_ROWS = 128


class GemmProblem(NamedTuple):
    chip: Chip
    row_count: int
    outputs: int
    inputs: int
    epilogue: Epilogue
    operand_dtype: torch.dtype
    output_dtype: torch.dtype
    biased: bool
    # The encoding, the group size and whether there are zero points; None for dense weights.
    quantization: Hashable
    packed: bool
    partition_count: int
    supports_tma: bool

    def list_kernels(self) -> Sequence[Any]:
        return linear.linear, tma_linear.tma_linear

    def list_candidates(self) -> Sequence[Config]:
        shape = self.epilogue.gated, self.operand_dtype.itemsize, self.packed
        baseline = linear.choose_tile(self.chip, self.row_count, self.outputs, *shape)
        pointer_tiles = [
            tile for tile in linear.usable_tiles(self.chip, self.row_count, *shape) if self._suits_rows(tile)
        ]
        candidates: list[Config] = [baseline]
        if self.supports_tma:
            candidates += [tile for tile in tma_linear.TILES if self._suits_rows(tile)]
        if self.partition_count > 1 and self.row_count <= split_k.MAX_PARALLEL_ROWS:
            candidates += map(split_k.ParallelTile, pointer_tiles)
        elif not self.supports_tma or self.row_count <= LARGE_TILE_ROWS:
            candidates += [tile for tile in pointer_tiles if tile != baseline]
        return candidates

    def _suits_rows(self, tile: linear.Tile | tma_linear.TmaTile) -> bool:
        max_rows = max(triton.next_power_of_2(self.row_count), tma_linear.MMA_ROWS.value)
        return min(self.row_count // MAX_ROW_TILES, LARGE_TILE_ROWS) <= tile.rows <= max_rows


class GemmLauncher:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._partial_sums = torch.empty(split_k.SCRATCH_FLOATS, dtype=torch.float32, device=card.device)

    def launch(self, x: Tensor, row_scales: Tensor | None, matrix: Matrix, out: Tensor, epilogue: Epilogue) -> None:
        """`row_scales` go with an `x` in fp8."""
        chip, scheme, inputs = self._card.chip, matrix.scheme, x.shape[1]
        problem = GemmProblem(
            chip=chip,
            row_count=TUNED_ROW_COUNTS[bisect_left(TUNED_ROW_COUNTS, min(len(x), TUNED_ROW_COUNTS[-1]))],
            outputs=matrix.outputs,
            inputs=inputs,
            epilogue=epilogue,
            operand_dtype=x.dtype,
            output_dtype=out.dtype,
            biased=matrix.bias is not None,
            quantization=scheme and (scheme.encoding, scheme.group_size, scheme.zeros is not None),
            packed=is_packed(scheme),
            partition_count=len(split_k.get_partitions(matrix, inputs, epilogue)),
            supports_tma=tma_linear.is_supported(chip, x, matrix, out),
        )
        config = self._card.tuner.select_config(problem, partial(self._build_trial, problem, matrix))
        self._launch_config(config, x, row_scales, matrix, out, epilogue)

    def _launch_config(
        self, config: Config, x: Tensor, row_scales: Tensor | None, matrix: Matrix, out: Tensor, epilogue: Epilogue
    ) -> None:
        match config:
            case tma_linear.TmaTile():
                tma_linear.launch(self._card, config, x, row_scales, matrix, out, epilogue)
            case split_k.ParallelTile(tile):
                split_k.launch_in_parallel(self._card, tile, self._partial_sums, x, matrix, out, epilogue)
            case linear.Tile():
                split_k.launch_in_sequence(self._card, config, x, row_scales, matrix, out, epilogue)

    def _build_trial(self, problem: GemmProblem, matrix: Matrix) -> Trial:
        row_count, epilogue = problem.row_count, problem.epilogue
        x = torch.randn(row_count, problem.inputs, device=self._card.device).to(problem.operand_dtype)
        row_scales = x.new_ones(row_count, dtype=torch.float32) if x.itemsize == 1 else None
        out = x.new_empty((row_count, problem.outputs // (1 + epilogue.gated)), dtype=problem.output_dtype)
        matrices = [replace(matrix, data=data) for data in copy_for_rotation(matrix.data)]

        def launch(config: Config, index: int) -> None:
            self._launch_config(config, x, row_scales, matrices[index % len(matrices)], out, epilogue)

        return Trial(launch, out)
