"""Matrix products over packed weights, and the embedding lookup that reads the same layouts."""

import math
from typing import Any

from torch import Tensor

from shoal_kernels.backend import Epilogue
from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.encoder import gelu
from shoal_kernels.cpu.entry import Argument, optional
from shoal_kernels.cpu.packing import Panels
from shoal_kernels.cpu.panel import multiply_tile, step_bytes
from shoal_kernels.cpu.target import LANES, PANEL, TILE_ROWS
from shoal_kernels.cpu.tile import pairing
from shoal_kernels.cpu.vector import LOG2_E, Vector, exp2, load, load_before, minimum, store, store_before
from shoal_kernels.cpu.view import View, carve, element_bytes, get_or_one, nothing, row

# An item is one panel times up to this many rows, which stay in the second-level cache from panel to panel.
ITEM_ROWS = 32 * TILE_ROWS
# The first tile unpacks this many steps of a panel for the others, and meanwhile they all prefetch the next stretch.
STRETCH_STEPS = 64
# With more tiles than this, memory has time to spare, and stretches of twice the length save calls.
FEW_TILES = 4
# How far a lone tile, which memory cannot keep up with, prefetches ahead of itself.
STREAM_AHEAD_BYTES = 5120
ADD, SWIGLU, GEGLU, GELU = Epilogue.ADD.value, Epilogue.SWIGLU.value, Epilogue.GEGLU.value, Epilogue.GELU.value


def num_items(rows: int, panels: int, threads: int) -> int:
    return threads * -(-rows // ITEM_ROWS) * (panels // threads + 2)


def arguments_of(x: Tensor, matrix: Panels, out: Tensor, epilogue: Epilogue, threads: int) -> tuple[Argument, ...]:
    (rows, width), panels = out.shape, matrix.data.shape[0]
    return x, out, rows, panels, threads, *matrix.arguments, *optional(matrix.bias), epilogue.value, width


@compiled
def _locate(item: int, rows: int, panels: int, threads: int) -> tuple[int, int, int]:
    """An item's panel, first row and number of rows, which may be none.

    Each thread's items add up to an equal share of the tiles. Where that ends inside a panel, its rows are divided.
    """
    blocks, per_block = (rows + ITEM_ROWS - 1) // ITEM_ROWS, panels // threads + 2
    thread, block = item // (blocks * per_block), item // per_block % blocks
    all_tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    tiles_before = block * all_tiles // blocks
    tiles = (block + 1) * all_tiles // blocks - tiles_before
    start, end = thread * panels * tiles // threads, (thread + 1) * panels * tiles // threads
    panel = start // tiles + item % per_block
    first, last = max(start - panel * tiles, 0), min(end - panel * tiles, tiles)
    first_row = (tiles_before + first) * rows // all_tiles
    return panel, first_row, (tiles_before + last) * rows // all_tiles - first_row if last > first else 0


@compiled
def linear(
    item: int,
    scratch: View,
    x: View,
    out: View,
    rows: int,
    panels: int,
    threads: int,
    codes: View,
    scales: View,
    zeros: View,
    table: View,
    escapes: View,
    steps: int,
    group_steps: int,
    bias: View,
    has_bias: bool,
    epilogue: int,
    width: int,
) -> None:
    index, first, rows = _locate(item, rows, panels, threads)
    if rows <= 0:
        return
    sums = carve(scratch, scratch, PANEL)
    panel = row(codes, index), row(scales, index), row(zeros, index), table, row(escapes, index)
    _multiply_panel(sums, row(x, first), rows, panel, steps, group_steps)

    for r in range(rows):
        totals, result = row(sums, r), row(out, first + r)
        if has_bias:
            for i in range(0, PANEL, LANES):
                store(totals, i, load(totals, i) + load(row(bias, index), i))
        if epilogue in (SWIGLU, GEGLU):
            for i in range(0, PANEL // 2, LANES):
                gate = load(totals, i)
                gated = (_silu(gate) if epilogue == SWIGLU else _tanh_gelu(gate)) * load(totals, PANEL // 2 + i)
                store_before(result, index * (PANEL // 2) + i, width, gated)
        else:
            for i in range(0, PANEL, LANES):
                total = load(totals, i)
                if epilogue == ADD:
                    total = load_before(result, index * PANEL + i, width, 0.0) + total
                elif epilogue == GELU:
                    total = gelu(total)
                store_before(result, index * PANEL + i, width, total)


@compiled
def _multiply_panel(sums: View, x: View, rows: int, panel: Any, steps: int, group_steps: int) -> None:
    codes, scales, zeros, table, escapes = panel
    size, unit = step_bytes(codes), element_bytes(codes)
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    length = (
        steps
        if tiles == 1
        else max(1, (STRETCH_STEPS if tiles <= FEW_TILES else 2 * STRETCH_STEPS) // group_steps) * group_steps
    )
    copy, next_escape = carve(row(sums, rows), x, 0), 0
    copied = copy, scales, nothing(), nothing(), nothing()
    for start in range(0, steps, length):
        end = min(start + length, steps)
        # Tiles of even height: a last one of a single row would leave the arithmetic units idle.
        height, pace = rows // tiles, (size * length + (end - start) * tiles - 1) // ((end - start) * tiles)
        ahead = codes + (STREAM_AHEAD_BYTES if tiles == 1 else end * size) // unit
        packed = codes + start * size // unit, scales, zeros, table, escapes
        stretch = start, end, group_steps, next_escape
        next_escape = multiply_tile(sums, x, height, packed, stretch, copy, tiles > 1, ahead, pace)
        for tile in range(1, tiles):
            first, last = tile * rows // tiles, (tile + 1) * rows // tiles
            share = ahead + tile * pace * (end - start) // unit
            multiply_tile(row(sums, first), row(x, first), last - first, copied, stretch, nothing(), False, share, pace)


@compiled
def _silu(x: Vector) -> Vector:
    return x / (exp2(minimum(x * -LOG2_E, 127.0)) + 1.0)


@compiled
def _tanh_gelu(x: Vector) -> Vector:
    """(1 + tanh(t)) / 2 is the sigmoid of 2t."""
    twice = (x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi)
    return x / (exp2(minimum(twice * -LOG2_E, 127.0)) + 1.0)


@compiled
def embed(
    item: int,
    scratch: View,
    slots: View,
    positions: View,
    tokens: View,
    first_token: int,
    num_tokens: int,
    any_row: View,
    codes: View,
    scales: View,
    zeros: View,
    table: View,
    escapes: View,
    steps: int,
    group_steps: int,
    scale: float,
    out: View,
    width: int,
) -> None:
    """Unpacks the token's whole panel, as a side effect of a product that nobody reads."""
    token, result = row(tokens, slots[item])[positions[item]] - first_token, row(out, item)
    if not 0 <= token < num_tokens:
        for i in range(width):
            result[i] = 0.0
        return
    index, column = token // PANEL, token % PANEL
    sums, copy = carve(scratch, scratch, PANEL), carve(scratch + PANEL, any_row, 0)
    panel = row(codes, index), row(scales, index), row(zeros, index), table, row(escapes, index)
    multiply_tile(sums, any_row, 1, panel, (0, steps, group_steps, 0), copy, True, codes, 0)
    pairs = pairing(copy)
    for i in range(width):
        value = copy[(i // pairs * PANEL + column) * pairs + i % pairs]
        result[i] = value * get_or_one(row(scales, index), i // (2 * group_steps) * PANEL + column) * scale
