"""`x @ weight.T`, with the bias, the residual or the activation applied before the result leaves registers.

Each output is one chain of float32 sums over the inputs of a partition (see `split_k.py`), in order. A tile's size only
decides which program holds the chain, so no choice of tile changes a bit.

The weights are the left operand. That is the one which tensor cores take from registers, where quantized weights are
unpacked and rounded to the operands' type, and it leaves the rows on the side that may be narrow.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels.backend import Epilogue, Matrix
from shoal_kernels.cuda.activation import apply_activation
from shoal_kernels.cuda.card import Card, Chip
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.packed import WHOLE_ROW, arguments_of, hold_table, is_packed, load_weights
from shoal_kernels.cuda.prefetch import get_request_bytes, prefetch_weights
from shoal_kernels.quantized import FP8_GROUP_UNIT, Scheme

MIN_SIDE = 16
# Of columns that share a scale, in one block of weights. Each takes registers.
MAX_RUNS = 8
# Unless it is told that a thread may take them all, the assembler spills a few to make room for one more program.
MAX_REGISTERS = 255
# Past this many rows the tile stays the same, so that nothing more is compiled.
MAX_TUNED_ROWS = 1024
# On Hopper, a smaller fp8 tile gets another tensor core instruction, which rounds differently.
MIN_FP8_OUTPUTS = 64


class Tile(NamedTuple):
    rows: int
    # Rows of the weight. A gated matrix gives half to the gate, and half to the projection.
    outputs: int
    # For 16-bit operands; wider ones take the same bytes.
    depth: int
    warps: int
    stages: int

    def stage_bytes(self, packed: bool) -> int:
        """Packed weights take at most a byte each, and half as much again in scales and zero points."""
        return (4 * self.rows + (3 if packed else 4) * self.outputs) * self.depth // 2


# Largest first. The small ones are deep, since reading at full bandwidth takes tens of KB in flight on each processor.
TILES = [
    Tile(256, 128, 64, 8, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 64, 64, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 5),
    Tile(32, 128, 64, 4, 5),
    Tile(32, 32, 256, 4, 4),
    Tile(16, 128, 64, 4, 5),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 6),
]
# With few rows, unpacking is the work. A warp for each 16 outputs does it once, where more would each repeat it.
PACKED_TILES = [
    Tile(256, 128, 64, 8, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(64, 64, 128, 4, 4),
    Tile(32, 128, 128, 4, 4),
    Tile(32, 32, 128, 2, 6),
    Tile(16, 128, 128, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 64, 256, 4, 3),
    Tile(16, 32, 256, 2, 5),
    Tile(16, 16, 256, 1, 6),
]


def constants_of(
    tile: Tile, epilogue: Epilogue, inputs: int, operand_bytes: int, scheme: Scheme | None
) -> dict[str, Any]:
    """For a kernel that calls `multiply`."""
    depth = 2 * tile.depth // operand_bytes
    if scheme and is_packed(scheme):
        depth = min(depth, MAX_RUNS * max(scheme.group_size & -scheme.group_size, MIN_SIDE))
    elif scheme and scheme.group_size != WHOLE_ROW:
        depth = FP8_GROUP_UNIT
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs // (1 + epilogue.gated), "DEPTH": depth}
    # With unpacking or float32 in the loop, the assembler takes every register that it is offered, and then spills.
    registers = MAX_REGISTERS if scheme is None and operand_bytes == 2 else None
    schedule = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": registers}
    return {"EPILOGUE": epilogue.name, "RAGGED": inputs % depth != 0, **sizes, **schedule, **arguments_of(scheme)}


def usable_tiles(chip: Chip, rows: int, gated: bool, operand_bytes: int, packed: bool) -> list[Tile]:
    # Float32 is multiplied without tensor cores, which takes far more registers.
    max_area = {1: 128 * 128, 2: 256 * 128, 4: 64 * 32}[operand_bytes]
    min_outputs = (MIN_FP8_OUTPUTS if operand_bytes == 1 else MIN_SIDE) * (1 + gated)
    return [
        tile._replace(stages=min(tile.stages, chip.shared_bytes // tile.stage_bytes(packed)))
        for tile in (PACKED_TILES if packed else TILES)
        if tile.rows <= _rounded(rows)
        and tile.outputs >= min_outputs
        and tile.rows * tile.outputs <= max_area
        and 3 * tile.stage_bytes(packed) <= chip.shared_bytes
    ]


@cache
def choose_tile(chip: Chip, rows: int, outputs: int, gated: bool, operand_bytes: int, packed: bool) -> Tile:
    """The largest tile that leaves few processors idle."""
    usable = usable_tiles(chip, rows, gated, operand_bytes, packed)
    for tile in usable:
        if _rounded(rows) // tile.rows * triton.cdiv(outputs, tile.outputs) >= 0.7 * chip.processors:
            return tile
    return usable[-1]


def _rounded(rows: int) -> int:
    return min(max(triton.next_power_of_2(rows), MIN_SIDE), MAX_TUNED_ROWS)


def launch(
    card: Card,
    tile: Tile,
    x: Tensor,
    row_scales: Tensor | None,
    matrix: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    partitions: range,
) -> None:
    """`out` is [partitions, rows, width], and each of its matrices gets the sums over one partition of the inputs."""
    (_, row_count, width), inputs = out.shape, x.shape[1]
    constants = constants_of(tile, epilogue, inputs, x.itemsize, matrix.scheme)
    card.launch(
        linear,
        (triton.cdiv(row_count, tile.rows), triton.cdiv(width, constants["OUTPUTS"]), len(partitions)),
        *(x, x.stride(0), row_scales, row_count, matrix.data, matrix.data.stride(0), matrix.bias, inputs),
        *(partitions.start, partitions.step, out, out.stride(1), width, get_request_bytes(matrix.data, row_count)),
        **constants,
        ALIGNED=out.stride(1) % 16 == 0 and out.data_ptr() % 16 == 0,
    )


# Where a rank writes its part depends on the number of rows, so `out` must not be specialised on its address.
@triton.jit(do_not_specialize=["num_rows", "out", "prefetch_bytes", "num_groups"])
def linear(
    x,
    x_stride,
    row_scales,
    num_rows,
    weights,
    weight_stride,
    bias,
    inputs,
    first_input,
    partition_size,
    out,
    out_stride,
    width,
    prefetch_bytes,
    scales,
    zeros,
    table,
    num_groups,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    GROUP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    RAGGED: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program fills [ROWS, OUTPUTS] of `out`. Neighbours share their weights, and so find them in the L2 cache."""
    first_input += tl.program_id(2) * partition_size
    if CHAINED:
        HALVES: tl.constexpr = 2 if EPILOGUE == "SWIGLU" or EPILOGUE == "GEGLU" else 1
        first_column = first_input * BITS // 32 if BITS else first_input
        prefetch_weights(
            weights, weight_stride, tl.program_id(1) * OUTPUTS, first_column, width, prefetch_bytes, OUTPUTS, HALVES
        )
    wait_for_turn(CHAINED)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    present, x_starts = rows < num_rows, x + rows.to(tl.int64) * x_stride
    if row_scales is not None:
        row_scales += rows
    input_range = first_input, tl.minimum(first_input + partition_size, inputs)
    out += tl.program_id(2) * num_rows * out_stride
    total = multiply(
        x_starts, row_scales, present, None, input_range, inputs, weights, weight_stride, bias, outputs, width,
        scales, zeros, table, num_groups, BITS, FLOAT, GROUP, EPILOGUE, RAGGED, DEPTH,
    )  # fmt: skip
    first_row, target = tl.program_id(0) * ROWS, (out, out_stride, num_rows, outputs, width)
    if EPILOGUE == "ADD" and ROWS > 128:
        # The registers cannot hold all of such a tile twice.
        upper, lower = total.reshape(OUTPUTS, 2, ROWS // 2).permute(0, 2, 1).split()
        _put(upper, first_row, target, True, ALIGNED)
        _put(lower, first_row + ROWS // 2, target, True, ALIGNED)
    else:
        _put(total, first_row, target, EPILOGUE == "ADD", ALIGNED)


@triton.jit
def _put(total, first_row, target, ADD: tl.constexpr, ALIGNED: tl.constexpr):
    out, out_stride, num_rows, outputs, width = target
    rows = first_row + tl.arange(0, total.shape[1])
    starts = out + rows.to(tl.int64) * out_stride
    if ALIGNED:
        starts = tl.multiple_of(starts, 16)
    places, inside = starts[None, :] + outputs[:, None], (rows[None, :] < num_rows) & (outputs[:, None] < width)
    if ADD:
        total += tl.load(places, mask=inside)
    tl.store(places, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def multiply(
    x_starts,
    row_scales,
    present,
    order,
    input_range,
    inputs,
    weights,
    weight_stride,
    bias,
    outputs,
    width,
    scales,
    zeros,
    table,
    num_groups,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    GROUP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The activated [outputs, rows] for the rows that are `present`. With an `order`, their inputs are gathered.

    With `row_scales`, a pointer for each row, both operands are fp8 and their scales multiply the sums.
    """
    GATED: tl.constexpr = EPILOGUE == "SWIGLU" or EPILOGUE == "GEGLU"
    # Past the edge, weights are read twice rather than masked.
    weight_rows = tl.minimum(outputs, width - 1).to(tl.int64)
    held_table = None
    if table is not None:
        held_table = hold_table(table)

    # If the loop might not run at all, the assembler makes Hopper's tensor cores wait after every instruction.
    begin, end = input_range
    tl.assume(begin < end)
    total = tl.zeros((outputs.shape[0], present.shape[0]), tl.float32)
    projection = total
    for first in range(begin, end, DEPTH):
        columns = tl.multiple_of(first, DEPTH) + tl.arange(0, DEPTH)[:, None]
        inside = present[None, :]
        if RAGGED:
            inside = inside & (columns < inputs)
        if order is not None:
            columns = tl.load(order + columns, mask=columns < inputs, other=0)
        operand = tl.load(x_starts[None, :] + columns, mask=inside, other=0.0)
        for half in tl.static_range(1 + GATED):
            block = load_weights(
                weights, weight_stride, scales, zeros, held_table, num_groups,
                weight_rows + half * width, first, BITS, FLOAT, GROUP, DEPTH, RAGGED,
            ).to(operand.dtype)  # fmt: skip
            partial_sum = total if half == 0 else projection
            if row_scales is not None and GROUP != WHOLE_ROW:
                group_scales = tl.load(scales + (weight_rows + half * width) * num_groups + first // GROUP)
                partial_sum = tl.fma(tl.dot(block, operand), group_scales[:, None], partial_sum)
            else:
                partial_sum = tl.dot(block, operand, partial_sum, input_precision="ieee")
            if half == 0:
                total = partial_sum
            else:
                projection = partial_sum

    if row_scales is not None:
        if GROUP == WHOLE_ROW:
            total *= tl.load(scales + weight_rows)[:, None]
            if GATED:
                projection *= tl.load(scales + weight_rows + width)[:, None]
        factors = tl.load(row_scales, mask=present, other=0.0)[None, :]
        total, projection = total * factors, projection * factors
    if bias is not None:
        total += tl.where(begin == 0, tl.load(bias + weight_rows), 0.0)[:, None]
        if GATED:
            projection += tl.load(bias + weight_rows + width)[:, None]
    return apply_activation(total, projection, EPILOGUE)
