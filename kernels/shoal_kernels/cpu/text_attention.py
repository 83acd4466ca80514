"""Attention inside whole texts, with no cache.

Everything is transposed, so that each lane is a query. Keys and values are then read where they lie, a head of any size
fills the tile, and the softmax needs no sum across lanes. Its blocks start where a span's sight does.
"""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import I64, Builder, Lowering, Value, compiled
from shoal_kernels.cpu.target import LANES, PANEL, TILE_ROWS
from shoal_kernels.cpu.tile import read_weights, tiles
from shoal_kernels.cpu.vector import LOG2_E, exp2, load, load_before, maximum, multiply_add, splat, store, where_at_most
from shoal_kernels.cpu.view import View, carve, operands, row
from shoal_kernels.texts import SPAN_QUERIES, Sight, Texts

# A block's scores stay in the first-level cache, beside the queries and their sums.
BLOCK = 12 * TILE_ROWS
# The peak before any score. It is finite, so that the difference of two such peaks is a number.
NO_PEAK = -1e30


def arguments(
    q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
) -> tuple[Any, ...]:
    """The number of items, then what `attend_within` takes."""
    _, heads, size = q.shape
    bias = (q, -1) if sight.bias is None else (sight.bias, sight.bias.shape[1] // 2)
    sizes = heads, heads // k.shape[1], size
    return len(texts.spans) * heads, q, k, v, float(scale), texts.spans, *sizes, sight.before, sight.after, *bias, out


@compiled
def attend_within(
    item: int,
    scratch: View,
    q: View,
    k: View,
    v: View,
    scale: float,
    spans: View,
    heads: int,
    group: int,
    size: int,
    before: int,
    after: int,
    bias: View,
    bias_middle: int,
    out: View,
) -> None:
    """An item is one head of one span. With no bias, `bias_middle` is negative."""
    span, head = row(spans, item // heads), item % heads
    first_row, length = span[0], span[1]
    keys, values = row(k, first_row) + head // group * size, row(v, first_row) + head // group * size
    queries = carve(scratch, scratch, PANEL)
    mix, scores = row(queries, size), row(queries, 2 * size)
    peaks, totals, positions = row(scores, BLOCK), row(scores, BLOCK + 1), row(scores, BLOCK + 2)

    for first in range(span[2], min(span[2] + SPAN_QUERIES, length), PANEL):
        count = min(PANEL, length - first)
        for i in range(0, 2 * size * PANEL, LANES):
            store(queries, i, splat(0.0))
        for i in range(count):
            source = row(q, first_row + first + i) + head * size
            for d in range(size):
                row(queries, d)[i] = source[d]
        for i in range(0, size * PANEL, LANES):
            store(queries, i, load(queries, i) * (scale * LOG2_E))
        for i in range(PANEL):
            peaks[i], totals[i], positions[i] = NO_PEAK, 0.0, first + i

        end = min(length, first + count + after)
        for start in range(max(0, first - before), end, BLOCK):
            tokens = min(BLOCK, end - start)
            _multiply(scores, row(keys, start), 1, queries, tokens, size, False)
            if bias_middle >= 0:
                _add_bias(scores, tokens, count, row(bias, head) + (bias_middle + first - start))
            if start < first + count - 1 - before or start + tokens - 1 > first + after:
                _hide(scores, tokens, count, positions, start - after - 1, start + before + 1)
            _weigh(scores, tokens, count, peaks, totals, mix, size)
            _multiply(mix, carve(row(values, start), values, 1), values.stride, scores, size, tokens, True)

        for d in range(size):
            for i in range(0, count, LANES):
                store(row(mix, d), i, load(row(mix, d), i) / load(totals, i))
        for i in range(count):
            result = row(out, first_row + first + i) + head * size
            for d in range(size):
                result[d] = row(mix, d)[i]


@compiled
def _add_bias(scores: View, tokens: int, count: int, bias: View) -> None:
    for token in range(tokens):
        for i in range(0, count, LANES):
            biases = load_before(bias + -token, i, count, 0.0)
            store(row(scores, token), i, multiply_add(biases, LOG2_E, load(row(scores, token), i)))


@compiled
def _hide(scores: View, tokens: int, count: int, positions: View, too_early: int, too_late: int) -> None:
    """The block's first key is hidden from the queries up to `too_early`, and from those from `too_late` on."""
    for token in range(tokens):
        for i in range(0, count, LANES):
            own = load(positions, i)
            hidden = where_at_most(own, too_early + token, -math.inf) + where_at_most(too_late + token, own, -math.inf)
            store(row(scores, token), i, load(row(scores, token), i) + hidden)


@compiled
def _weigh(scores: View, tokens: int, count: int, peaks: View, totals: View, mix: View, size: int) -> None:
    """A step of the online softmax, in base 2. The scores become weights."""
    for i in range(0, count, LANES):
        peak = load(peaks, i)
        for token in range(tokens):
            peak = maximum(peak, load(row(scores, token), i))
        fade = exp2(load(peaks, i) - peak)
        total = load(totals, i) * fade
        for token in range(tokens):
            weight = exp2(load(row(scores, token), i) - peak)
            total = total + weight
            store(row(scores, token), i, weight)
        for d in range(size):
            store(row(mix, d), i, load(row(mix, d), i) * fade)
        store(peaks, i, peak)
        store(totals, i, total)


@compiled
def _multiply(sums: View, x: View, pace: int, weights: View, rows: int, steps: int, adding: bool) -> None:
    """`sums[r]` gets `row(x, r)[step * pace] * weights[step]` over all steps, in tiles of even height."""
    count = (rows + TILE_ROWS - 1) // TILE_ROWS
    first = 0
    for tile in range(count):
        height = rows // count + (tile < rows % count)
        _multiply_tile(row(sums, first), row(x, first), pace, weights, height, steps, adding)
        first += height


@compiled
def _multiply_tile(sums: View, x: View, pace: int, weights: View, rows: int, steps: int, adding: bool) -> None:
    _tile(sums, x, pace, weights, rows, steps, adding)


@intrinsic
def _tile(typer: Any, a: Any, b: Any, pace: Any, d: Any, rows: Any, steps: Any, adding: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        sums, x, pace, weights, rows, steps, adding = operands(builder, signature, values)
        for tile in tiles(builder, rows):
            tile.clear()
            with builder.if_then(adding):
                tile.load(sums)
            with emit.rolled_loop(builder, I64(0), steps) as step:
                start = weights.at(builder.mul(step, I64(PANEL)))
                places = (emit.advance(builder, start, column, 4) for column in range(0, PANEL, LANES))
                tile.multiply(x, builder.mul(step, pace), [[read_weights(builder, at, "float32") for at in places]])
            tile.store(sums)

    return types.void(a, b, types.int64, d, types.int64, types.int64, types.boolean), code
