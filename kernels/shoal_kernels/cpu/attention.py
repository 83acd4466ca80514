"""Paged attention: the matrix tile twice, for queries times keys and for weights times values.

An online softmax joins blocks of BLOCK tokens, which start at fixed positions and are visited in order. One kernel
serves prompts and decoding, so the two agree to the bit.
"""

import math
from typing import Any

from shoal_kernels.backend import PAGE_TOKENS
from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.pages import get_decode_divisor, multiply_keys, multiply_values
from shoal_kernels.cpu.target import LANES, PANEL, TILE_ROWS
from shoal_kernels.cpu.vector import (
    LOG2_E,
    exp2,
    lane_max,
    lane_sum,
    load,
    load_before,
    maximum,
    splat,
    store,
    store_before,
)
from shoal_kernels.cpu.view import View, carve, nothing, row

BLOCK = 128
BLOCK_PAGES = BLOCK // PAGE_TOKENS
# Enough queries to pay for fetching a block, and few enough for their state to stay near the first-level cache.
SPAN_ROWS = 32


@compiled
def attend(
    item: int,
    scratch: View,
    qkv: View,
    scale: float,
    spans: View,
    num_spans: int,
    slots: View,
    positions: View,
    pages: View,
    cache: View,
    query_heads: int,
    size: int,
    group: int,
    offset: int,
    window: int,
    out: View,
) -> None:
    """An item is a KV head and its queries in one span. A head's items are in a row, so shared pages stay warm."""
    kv_head, span = item // num_spans, item % num_spans
    first_row, rows = spans[span], spans[span + 1] - spans[span]
    first_head = max(0, kv_head * group - offset)
    heads = min(query_heads, (kv_head + 1) * group - offset) - first_head
    page_ids, head_cache = row(pages, slots[first_row]), cache + 2 * kv_head * PAGE_TOKENS * size
    first_position, count = positions[first_row], rows * heads
    length = first_position + rows

    width = (size + PANEL - 1) // PANEL * PANEL
    block, coming = carve(scratch, pages, 0), carve(scratch + BLOCK_PAGES, pages, 0)
    scores = carve(scratch + BLOCK, scratch, BLOCK)
    weights = carve(row(scores, TILE_ROWS), out, BLOCK)
    # For each query: its weighted sum of values, a vector of sums of weights, and its highest score.
    states = carve(row(weights, TILE_ROWS), scratch, width + 2 * LANES)
    queries = carve(row(states, count), out, width)

    divisor = get_decode_divisor(cache)
    for query in range(count):
        source = row(qkv, first_row + query // heads) + (first_head + query % heads) * size
        for i in range(0, size, LANES):
            store(row(queries, query), i, load_before(source, i, size, 0.0) * (scale * LOG2_E * divisor))
        for i in range(0, width + LANES, LANES):
            store(row(states, query), i, splat(0.0))
        # Finite, so that a block outside the query's window gets weights of zero, and not of NaN.
        row(states, query)[width + LANES] = -3e38

    for start in range(_first_block(first_position, window), length, BLOCK):
        _list_pages(block, page_ids, start, length)
        if start + BLOCK < length:
            _list_pages(coming, page_ids, start + BLOCK, length)
        else:
            # What this thread is likely to read next: the first block of the next span.
            last_row = spans[min(span + 2, num_spans)] - 1
            end = positions[last_row] + 1
            _list_pages(coming, row(pages, slots[last_row]), _first_block(end - 1, window), end)

        for first in range(max(0, start - first_position) * heads, count, TILE_ROWS):
            height = min(TILE_ROWS, count - first)
            tile = row(queries, first), row(states, first), scores, weights
            seen = first_position + 1 - start, first, heads, window
            # Prefetching slows a tile, so only a block's last one does it.
            if first + height == count:
                _attend_block(tile, height, seen, size, width, head_cache, block, coming)
            else:
                _attend_block(tile, height, seen, size, width, head_cache, block, nothing())

    for query in range(count):
        state = row(states, query)
        result = row(out, first_row + query // heads) + (first_head + query % heads) * size
        total = lane_sum(load(state, width)) / divisor
        for i in range(0, size, LANES):
            store_before(result, i, size, load(state, i) / total)


@compiled
def _first_block(position: int, window: int) -> int:
    """Where the first block that this position sees starts."""
    return max(0, position + 1 - window) // BLOCK * BLOCK if window else 0


@compiled
def _attend_block(
    tile: Any, height: int, seen: Any, size: int, width: int, cache: View, pages: View, ahead: View
) -> None:
    """Query `i` of the span sees `first_visible + i // heads` of the block's tokens, and the tile starts at `first`."""
    (queries, states, scores, weights), (first_visible, first, heads, window) = tile, seen
    tokens = min(BLOCK, first_visible + (first + height - 1) // heads)
    for token in range(0, tokens, PANEL):
        page = token // PAGE_TOKENS
        multiply_keys(scores + token, queries, height, size, cache, pages + page, ahead + page)
    for r in range(height):
        visible = BLOCK if first_visible >= BLOCK else first_visible + (first + r) // heads
        if window:
            for i in range(min(BLOCK, first_visible + (first + r) // heads - window)):
                row(scores, r)[i] = -math.inf
        _weigh(row(scores, r), visible, row(weights, r), row(states, r), width)
    for column in range(0, size, PANEL):
        multiply_values(states + column, weights, height, tokens, column, size, cache, pages, ahead)


@compiled
def _list_pages(listing: View, page_ids: View, start: int, length: int) -> None:
    """A block's pages. The sequence's last page stands in for those past its end."""
    for i in range(BLOCK_PAGES):
        listing[i] = page_ids[min(start // PAGE_TOKENS + i, (length - 1) // PAGE_TOKENS)]


@compiled
def _weigh(scores: View, visible: int, weights: View, state: View, width: int) -> None:
    """One query's step of the online softmax, in base 2."""
    if visible < BLOCK:
        for i in range(visible // LANES * LANES, BLOCK, LANES):
            store(scores, i, load_before(scores, i, visible, -math.inf))
    peaks = load(scores, 0)
    for i in range(LANES, BLOCK, LANES):
        peaks = maximum(peaks, load(scores, i))
    peak, highest = lane_max(peaks), state[width + LANES]
    if peak > highest:
        shrink = exp2(splat(highest - peak))
        for i in range(0, width + LANES, LANES):
            store(state, i, load(state, i) * shrink)
        state[width + LANES] = highest = peak

    totals = load(state, width)
    for i in range(0, BLOCK, LANES):
        weight = exp2(load(scores, i) - highest)
        totals = totals + weight
        store(weights, i, weight)
    store(state, width, totals)
