"""The GEMM of `linear.py` for Hopper and later: TMA moves every tile, and a program may loop over several tiles.

Each output is the same chain of float32 sums over the inputs, so the two kernels give the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shoal_kernels.backend import Epilogue, Matrix
from shoal_kernels.cuda.activation import apply_activation
from shoal_kernels.cuda.card import Card, Chip
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.packed import is_packed
from shoal_kernels.cuda.prefetch import get_request_bytes, has_aligned_rows, prefetch_weights

MIN_CAPABILITY = 90
# The left operand of a warp group's MMA has this many rows. A tile with fewer puts the weights on the left.
MMA_ROWS = tl.constexpr(64)
# Consecutive programs take this many row tiles of one weight tile, so that both operands stay in the L2 cache.
GROUPED_ROW_TILES = tl.constexpr(16)
# The accumulator is stored in this many column slices, which share one staging buffer.
STORE_SLICES = 4


class TmaTile(NamedTuple):
    rows: int
    # Rows of the weight. A gated matrix gives half to the gate, and half to the projection.
    outputs: int
    # For 16-bit operands; fp8 takes the same bytes.
    depth: int
    warps: int
    stages: int
    # One program for each SM, which loads its next tile while it stores the last.
    persistent: bool = False


TILES = [
    TmaTile(128, 256, 64, 8, 4, persistent=True),
    TmaTile(128, 256, 64, 8, 3, persistent=True),
    TmaTile(128, 256, 64, 8, 4),
    TmaTile(256, 128, 64, 8, 4),
    TmaTile(128, 128, 64, 4, 3),
    TmaTile(128, 128, 64, 8, 6),
    TmaTile(128, 64, 128, 4, 4),
    TmaTile(128, 32, 128, 4, 5),
    TmaTile(64, 256, 64, 4, 5),
    TmaTile(64, 128, 64, 4, 4),
    TmaTile(64, 64, 128, 4, 6),
    TmaTile(64, 32, 128, 4, 8),
    TmaTile(32, 128, 128, 4, 3),
    TmaTile(32, 64, 256, 4, 4),
    TmaTile(32, 32, 256, 4, 5),
    TmaTile(16, 128, 128, 4, 3),
    TmaTile(16, 64, 256, 4, 4),
    TmaTile(16, 32, 256, 4, 4),
]


def is_supported(chip: Chip, x: Tensor, matrix: Matrix, out: Tensor) -> bool:
    scheme = matrix.scheme
    if (
        chip.capability < MIN_CAPABILITY
        or x.itemsize > 2
        or is_packed(scheme)
        or (scheme and scheme.scales.shape[1] > 1)
    ):
        return False
    return all(map(has_aligned_rows, (x, matrix.data, out)))


def launch(
    card: Card, tile: TmaTile, x: Tensor, row_scales: Tensor | None, matrix: Matrix, out: Tensor, epilogue: Epilogue
) -> None:
    (row_count, width), inputs, halves = out.shape, x.shape[1], 1 + epilogue.gated
    depth, tile_width, stride = 2 * tile.depth // x.itemsize, tile.outputs // halves, matrix.data.stride(0)
    tile_count = triton.cdiv(row_count, tile.rows) * triton.cdiv(width, tile_width)
    card.launch(
        tma_linear,
        (min(tile_count, card.chip.processors) if tile.persistent else tile_count,),
        TensorDescriptor.from_tensor(x, [tile.rows, depth]),
        TensorDescriptor(
            matrix.data, [halves, width, inputs], [width * stride, stride, 1], [halves, tile_width, depth]
        ),
        TensorDescriptor.from_tensor(out, [tile.rows, tile_width if epilogue.gated else tile_width // STORE_SLICES]),
        *(row_scales, matrix.scheme and matrix.scheme.scales, matrix.bias, row_count, width, inputs),
        *(matrix.data, stride, get_request_bytes(matrix.data, row_count)),
        EPILOGUE=epilogue.name,
        PERSISTENT=tile.persistent,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["row_count", "width", "inputs", "weight_stride", "prefetch_bytes"])
def tma_linear(
    x,
    weights,
    out,
    row_scales,
    weight_scales,
    bias,
    row_count,
    width,
    inputs,
    weight_pointer,
    weight_stride,
    prefetch_bytes,
    EPILOGUE: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """`x`, `weights` and `out` are descriptors. `weights` is [2 if gated else 1, width, inputs]."""
    ROWS: tl.constexpr = x.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    WIDTH: tl.constexpr = weights.block_shape[1]
    OUTPUTS: tl.constexpr = weights.block_shape[0] * WIDTH
    row_tiles, column_tiles = tl.cdiv(row_count, ROWS), tl.cdiv(width, WIDTH)
    if CHAINED:
        own_rows = tl.program_id(0) // row_tiles * WIDTH
        prefetch_weights(weight_pointer, weight_stride, own_rows, 0, width, prefetch_bytes, WIDTH, OUTPUTS // WIDTH)
    wait_for_turn(CHAINED)
    tl.assume(inputs > 0)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=PERSISTENT):
        row_tile, column_tile = tl.swizzle2d(0, tile, row_tiles, column_tiles, GROUPED_ROW_TILES)
        first_row, first_column = row_tile * ROWS, column_tile * WIDTH
        total = tl.zeros((ROWS, OUTPUTS) if ROWS >= MMA_ROWS else (OUTPUTS, ROWS), tl.float32)
        for step in range(tl.cdiv(inputs, DEPTH)):
            operand = x.load([first_row, step * DEPTH])
            block = weights.load([0, first_column, step * DEPTH]).reshape(OUTPUTS, DEPTH)
            total = tl.dot(operand, block.T, total) if ROWS >= MMA_ROWS else tl.dot(block, operand.T, total)
        if ROWS < MMA_ROWS:
            total = total.T

        rows = tl.minimum(first_row + tl.arange(0, ROWS), row_count - 1)
        affine = rows, row_scales, weight_scales, bias
        left, right = _split_columns(total)
        if OUTPUTS > WIDTH:
            gate = _apply_affine(left, affine, 0, first_column, width)
            projection = _apply_affine(right, affine, width, first_column, width)
            out.store([first_row, first_column], apply_activation(gate, projection, EPILOGUE).to(out.dtype))
        else:
            slices = _split_columns(left) + _split_columns(right)
            for index in tl.static_range(len(slices)):
                column = first_column + index * (WIDTH // len(slices))
                result = apply_activation(_apply_affine(slices[index], affine, 0, column, width), None, EPILOGUE)
                if EPILOGUE == "ADD":
                    out.atomic_add([first_row, column], result)
                else:
                    out.store([first_row, column], result.to(out.dtype))


@triton.jit
def _split_columns(block):
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _apply_affine(total, affine, first_weight_row, first_column, width):
    rows, row_scales, weight_scales, bias = affine
    weight_rows = first_weight_row + tl.minimum(first_column + tl.arange(0, total.shape[1]), width - 1)
    if row_scales is not None:
        total = total * tl.load(weight_scales + weight_rows)[None, :] * tl.load(row_scales + rows)[:, None]
    if bias is not None:
        total += tl.load(bias + weight_rows)[None, :]
    return total
