"""The layout of a KV page, the kernel that fills it, and the two tiles that read it in place.

For each head, a page holds values as [PAGE_TOKENS / pairing][size][pairing], then keys as
[size / pairing][PAGE_TOKENS][pairing]. Values come first so that a tile wider than the head reads on into the keys,
and not past the end of the cache.
"""

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.extending import intrinsic

from shoal_kernels.backend import PAGE_TOKENS
from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import (
    BYTES,
    F32,
    FP8,
    I16,
    I64,
    Builder,
    Lowering,
    Value,
    compiled,
    constant_like,
    vector_of,
)
from shoal_kernels.cpu.rowwise import normalize
from shoal_kernels.cpu.target import LANES, PANEL
from shoal_kernels.cpu.tile import Plane, pairing, pairing_of, read_weights, tiles
from shoal_kernels.cpu.vector import load_before, store_before
from shoal_kernels.cpu.view import Operand, View, ViewType, operands, row, stride_of


@compiled
def rotate_and_store(
    item: int,
    scratch: View,
    qkv: View,
    rows: int,
    angles: View,
    slots: View,
    positions: View,
    pages: View,
    cache: View,
    query_heads: int,
    kv_heads: int,
    size: int,
    query_norm: View,
    key_norm: View,
    epsilon: float,
    has_norms: bool,
) -> None:
    """An item is a row."""
    heads, position = row(qkv, item), positions[item]
    for head in range(query_heads + kv_heads if has_norms else 0):
        normalize(
            heads + head * size, query_norm if head < query_heads else key_norm, epsilon, heads + head * size, size
        )
    half, cosines = size // 2, row(angles, position)
    for i in range(0, half, LANES):
        cos, sin = load_before(cosines, i, half, 0.0), load_before(cosines + half, i, half, 0.0)
        for head in range(query_heads + kv_heads):
            low, high = heads + head * size, heads + (head * size + half)
            first, second = load_before(low, i, half, 0.0), load_before(high, i, half, 0.0)
            store_before(low, i, half, first * cos - second * sin)
            store_before(high, i, half, second * cos + first * sin)

    page = row(cache, row(pages, slots[item])[position // PAGE_TOKENS])
    pairs, place = pairing(cache), position % PAGE_TOKENS
    # A value's partner in its pair is always multiplied too, and a weight of zero would not cancel a stale NaN.
    partner_is_stale = place % pairs + 1 < pairs and (item + 1 == rows or slots[item + 1] != slots[item])
    for head in range(kv_heads):
        key, value = heads + (query_heads + head) * size, heads + (query_heads + kv_heads + head) * size
        values = page + (2 * head * PAGE_TOKENS * size + place // pairs * pairs * size + place % pairs)
        keys = page + ((2 * head + 1) * PAGE_TOKENS * size + place * pairs)
        for i in range(0, size, pairs):
            for j in range(pairs):
                keys[i * PAGE_TOKENS + j] = key[i + j]
        for i in range(size):
            values[i * pairs] = value[i]
        for i in range(size if partner_is_stale else 0):
            values[i * pairs + 1] = 0.0


@compiled
def multiply_keys(scores: View, queries: View, rows: int, size: int, cache: View, pages: View, ahead: View) -> None:
    """Scores the PANEL tokens of `pages`, and prefetches the keys of as many pages from `ahead`, if it is something."""
    _multiply_keys(scores, queries, cache + PAGE_TOKENS * size, pages, ahead, rows, size // pairing(cache))


@compiled
def multiply_values(
    sums: View, weights: View, rows: int, tokens: int, column: int, size: int, cache: View, pages: View, ahead: View
) -> None:
    """Adds up PANEL columns of the values of the first `tokens` in `pages`, and prefetches the same from `ahead`."""
    pairs = pairing(cache)
    _multiply_values(sums, weights, cache + column * pairs, pages, ahead, rows, (tokens + pairs - 1) // pairs, size)


@intrinsic
def get_decode_divisor(typer: Any, cache: ViewType) -> Lowering:
    """The power of two that the results of `multiply_keys` and `multiply_values` are divided by."""
    return types.float32(cache), lambda *_: F32(emit.FP8_DECODE_DIVISOR if cache.dtype == FP8 else 1)


class _Page:
    """Emits the reads of one listed page, each with a prefetch of the same place in the page ahead."""

    def __init__(self, builder: Builder, cache: Operand, pages: Operand, ahead: Operand, number: Value | int) -> None:
        self._builder, self._dtype = builder, cache.dtype
        stride = stride_of(builder, cache.view)
        self._start, *self._ahead = (
            cache.at(builder.mul(each.integer(number), stride)) for each in (pages, ahead) if each
        )

    def read(self, first: Value, offset: int) -> Value:
        def place(start: Value) -> Value:
            size = BYTES[self._dtype]
            return emit.advance(self._builder, emit.advance(self._builder, start, first, size), offset, size)

        for start in self._ahead:
            emit.prefetch(self._builder, place(start))
        if self._dtype == FP8:
            return emit.read(self._builder, place(self._start), vector_of(I16))
        return read_weights(self._builder, place(self._start), self._dtype)


def _decode_planes(builder: Builder, vectors: list[Value], dtype: str) -> Iterator[Plane]:
    """Converts results of `_Page.read`. In fp8, the pairs' low bytes are one plane and their high bytes the next."""
    if dtype != FP8:
        yield vectors
        return
    for shift in (8, 0):
        high_bytes = (builder.shl(pairs, constant_like(pairs, shift)) for pairs in vectors)
        yield [emit.decode_fp8(builder, builder.ashr(codes, constant_like(codes, 1))) for codes in high_bytes]


@intrinsic
def _multiply_keys(typer: Any, a: Any, b: Any, c: Any, d: Any, e: Any, rows: Any, steps: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        scores, queries, cache, pages, ahead, rows, steps = operands(builder, signature, values)
        pairs, tokens = pairing_of(cache.dtype), range(0, PANEL, LANES)
        places = [(_Page(builder, cache, pages, ahead, token // PAGE_TOKENS), token % PAGE_TOKENS) for token in tokens]
        for tile in tiles(builder, rows):
            tile.clear()
            with emit.rolled_loop(builder, I64(0), steps) as step:
                first = builder.mul(step, I64(PAGE_TOKENS * pairs))
                vectors = [page.read(first, token * pairs) for page, token in places]
                tile.multiply(queries, builder.mul(step, I64(pairs)), _decode_planes(builder, vectors, cache.dtype))
            tile.store(scores)

    return types.void(a, b, c, d, e, types.int64, types.int64), code


@intrinsic
def _multiply_values(typer: Any, a: Any, b: Any, c: Any, d: Any, e: Any, rows: Any, steps: Any, size: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        sums, weights, cache, pages, ahead, rows, steps, size = operands(builder, signature, values)
        pairs = pairing_of(cache.dtype)
        for tile in tiles(builder, rows):
            tile.load(sums)
            with emit.runs(builder, I64(0), steps, I64(PAGE_TOKENS // pairs)) as (number, start, stop):
                page = _Page(builder, cache, pages, ahead, number)
                with emit.rolled_loop(builder, start, stop) as step:
                    first = builder.mul(builder.sub(step, start), builder.mul(size, I64(pairs)))
                    vectors = [page.read(first, column * pairs) for column in range(0, PANEL, LANES)]
                    tile.multiply(weights, builder.mul(step, I64(pairs)), _decode_planes(builder, vectors, cache.dtype))
            tile.store(sums)

    return types.void(a, b, c, d, e, types.int64, types.int64, types.int64), code
