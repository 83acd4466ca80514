"""Paged attention, with one arithmetic for prompts, decoding and the checking of drafts.

A context is cut into splits of SPLIT tokens, at fixed positions. Each split gets an online softmax of its own, block by
block, and the splits are then folded together in order. With many rows, one program does all of that for its queries.
With few, the splits go to different programs and `fold_splits` follows. Both ways use the same block size and the
same functions, and a block or a split that is masked for a row leaves that row's state as it was, so the bits agree.
A sliding window is one more mask, and what it hides from a whole tile is passed over.

A softmax's state is its peak score, the sum of its weights, and the weighted sum of its values. Scores are in base 2.
A page is [tokens, head size].
"""

import triton
import triton.language as tl

from shoal_kernels.backend import PAGE_TOKENS
from shoal_kernels.cuda.chain import wait_for_turn

PAGE = tl.constexpr(PAGE_TOKENS)
SPLIT = tl.constexpr(256)
# The peak before any score. It is finite, so that the difference of two such peaks is a number.
NO_PEAK = tl.constexpr(-1e30)
# A stored state is its values, its peak and its sum, padded to keep the next one aligned.
STATE_EXTRA = tl.constexpr(4)


@triton.jit(do_not_specialize=["slots", "positions", "pages_stride"])
def rotate_and_store(
    qkv,
    qkv_stride,
    angles,
    slots,
    positions,
    pages,
    pages_stride,
    cache,
    query_gains,
    key_gains,
    epsilon,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes HEADS of a row's heads, be they queries, keys or values."""
    wait_for_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    inside = (heads < QUERIES + 2 * KV) & (columns < SIZE // 2)
    places = qkv + row * qkv_stride + heads * SIZE + columns
    first, second = tl.load(places, mask=inside, other=0.0), tl.load(places + SIZE // 2, mask=inside, other=0.0)
    is_value = heads >= QUERIES + KV
    if query_gains is not None:
        shrink = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + epsilon)
        gains = tl.where(heads < QUERIES, query_gains + columns, key_gains + columns)
        first = tl.where(is_value, first, first * shrink * tl.load(gains, mask=inside))
        second = tl.where(is_value, second, second * shrink * tl.load(gains + SIZE // 2, mask=inside))

    position = tl.load(positions + row).to(tl.int64)
    page = tl.load(pages + tl.load(slots + row).to(tl.int64) * pages_stride + position // PAGE).to(tl.int64)
    cos = tl.load(angles + position * SIZE + columns, mask=columns < SIZE // 2)
    sin = tl.load(angles + position * SIZE + SIZE // 2 + columns, mask=columns < SIZE // 2)
    new_first = tl.where(is_value, first, first * cos - second * sin)
    new_second = tl.where(is_value, second, second * cos + first * sin)

    # In a small tile, several threads read each element that one of them is about to overwrite.
    tl.debug_barrier()
    tl.store(places, new_first, mask=inside & (heads < QUERIES))
    tl.store(places + SIZE // 2, new_second, mask=inside & (heads < QUERIES))
    planes = tl.where(is_value, 2 * (heads - QUERIES - KV) + 1, 2 * (heads - QUERIES))
    cached = cache + ((page * 2 * KV + planes) * PAGE + position % PAGE) * SIZE + columns
    tl.store(cached, new_first.to(cache.dtype.element_ty), mask=inside & (heads >= QUERIES))
    tl.store(cached + SIZE // 2, new_second.to(cache.dtype.element_ty), mask=inside & (heads >= QUERIES))


@triton.jit
def _empty_state(TILE: tl.constexpr, WIDTH: tl.constexpr):
    return tl.full((TILE,), NO_PEAK, tl.float32), tl.zeros((TILE,), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)


@triton.jit
def _first_seen(position, window):
    first = 0
    if window is not None:
        first = tl.maximum(position + 1 - window, 0)
    return first


@triton.jit
def _absorb(state, queries, own_positions, window, scale, context, start, BLOCK: tl.constexpr, SIZE: tl.constexpr):
    """Takes the block of tokens at `start` into the state."""
    peak, total, mix = state
    pages, head_cache, page_stride, min_position, length = context
    tokens, columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK), tl.arange(0, queries.shape[1])
    # What lies past the end may be NaN, which a weight of zero would not hide. So the last token is read again.
    read = tl.minimum(tokens, length - 1)
    starts = head_cache + tl.load(pages + read // PAGE).to(tl.int64) * page_stride + read % PAGE * SIZE
    keys = tl.load(starts[None, :] + columns[:, None], mask=columns[:, None] < SIZE, other=0.0)
    values = tl.load(starts[:, None] + PAGE * SIZE + columns[None, :], mask=columns[None, :] < SIZE, other=0.0)
    keys, values = keys.to(queries.dtype), values.to(queries.dtype)

    scores = tl.dot(queries, keys, input_precision="ieee")
    needs_mask = start + BLOCK - 1 > min_position
    if window is not None:
        needs_mask |= start < length - window
    if needs_mask:
        seen = tokens[None, :] <= own_positions[:, None]
        if window is not None:
            seen &= tokens[None, :] > own_positions[:, None] - window
        scores = tl.where(seen, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
    mix = tl.dot(weights.to(values.dtype), values, mix * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), mix


@triton.jit
def _fold(peak, total, mix, split_peak, split_total, split_mix):
    new_peak = tl.maximum(peak, split_peak)
    fade, split_fade = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    return (
        new_peak,
        total * fade + split_total * split_fade,
        tl.fma(mix, fade[:, None], split_mix * split_fade[:, None]),
    )


@triton.jit
def _store_result(places, total, mix, inside):
    tl.store(places, (mix * tl.div_rn(1.0, total)[:, None]).to(places.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["window", "spans", "slots", "positions", "pages_stride", "max_splits"])
def attend(
    qkv,
    qkv_stride,
    scale,
    window,
    spans,
    slots,
    positions,
    pages,
    pages_stride,
    cache,
    out,
    out_stride,
    states,
    max_splits,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    APART: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The grid is (spans, KV heads times a span's tiles, lanes). A tile is TILE pairs of a row and a query head.

    If APART, the lanes deal the splits out among themselves, and leave [rows, query heads, splits] of `states`.
    """
    wait_for_turn(CHAINED)
    # A prompt's last spans have the most to read, so they start first.
    span, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1) % KV
    first_row, end_row = tl.load(spans + span), tl.load(spans + span + 1)
    first_pair = tl.program_id(1) // KV * TILE
    if first_row + first_pair // GROUP >= end_row:
        return
    pairs, columns = first_pair + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    first_position = tl.load(positions + first_row)
    length = first_position + tl.minimum(end_row - first_row, (first_pair + TILE - 1) // GROUP + 1)
    begin = _first_seen(first_position + first_pair // GROUP, window) // BLOCK * BLOCK
    first_split = begin // SPLIT + tl.program_id(2)
    if first_split * SPLIT >= length:
        return

    rows, heads = (first_row + pairs // GROUP).to(tl.int64), kv_head * GROUP + pairs % GROUP - OFFSET
    own_positions = first_position + pairs // GROUP
    is_real = (rows < end_row) & (heads >= 0) & (heads < QUERIES)
    inside = is_real[:, None] & (columns < SIZE)
    queries = tl.load(qkv + (rows * qkv_stride + heads * SIZE)[:, None] + columns, mask=inside, other=0.0)
    queries = queries.to(out.dtype.element_ty)
    own_pages = pages + tl.load(slots + first_row).to(tl.int64) * pages_stride
    context = (
        own_pages,
        cache + kv_head * (2 * PAGE * SIZE),
        KV * 2 * PAGE * SIZE,
        first_position + first_pair // GROUP,
        length,
    )

    # One loop over the blocks of all this program's splits, so that loads run ahead across a split's end.
    BLOCKS: tl.constexpr = SPLIT // BLOCK
    lanes = tl.num_programs(2) if APART else 1
    later_splits = ((length - 1) // SPLIT - first_split) // lanes
    last_blocks = tl.minimum(tl.cdiv(length - (first_split + later_splits * lanes) * SPLIT, BLOCK), BLOCKS)
    all_peak, all_total, all_mix = _empty_state(TILE, WIDTH)
    peak, total, mix = _empty_state(TILE, WIDTH)
    for block in range(tl.maximum(begin - first_split * SPLIT, 0) // BLOCK, later_splits * BLOCKS + last_blocks):
        split = first_split + block // BLOCKS * lanes
        start = split * SPLIT + (block - block // BLOCKS * BLOCKS) * BLOCK
        peak, total, mix = _absorb(
            (peak, total, mix), queries, own_positions, window, scale, context, start, BLOCK, SIZE
        )
        if start + BLOCK >= tl.minimum((split + 1) * SPLIT, length):
            if APART:
                state = states + ((rows * QUERIES + heads) * max_splits + split) * (WIDTH + STATE_EXTRA)
                tl.store(state[:, None] + columns, mix, mask=is_real[:, None])
                tl.store(state + WIDTH, peak, mask=is_real)
                tl.store(state + WIDTH + 1, total, mask=is_real)
            else:
                all_peak, all_total, all_mix = _fold(all_peak, all_total, all_mix, peak, total, mix)
            peak, total, mix = _empty_state(TILE, WIDTH)
    if not APART:
        _store_result(out + (rows * out_stride + heads * SIZE)[:, None] + columns, all_total, all_mix, inside)


@triton.jit(do_not_specialize=["spans_end", "positions", "window", "max_splits"])
def fold_splits(
    states,
    max_splits,
    spans_end,
    positions,
    window,
    out,
    out_stride,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes HEADS of a row's query heads. Rows in no span get zeros, and so all go to the same experts."""
    wait_for_turn(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, WIDTH)[None, :]
    firsts = states + (row * QUERIES + tl.minimum(heads, QUERIES - 1)) * max_splits * (WIDTH + STATE_EXTRA)
    peak, total, mix = _empty_state(HEADS, WIDTH)
    position, is_real = tl.load(positions + row), row < tl.load(spans_end)
    end = tl.where(is_real, position // SPLIT + 1, 0)
    for split in tl.range(_first_seen(position, window) // SPLIT, end, loop_unroll_factor=4):
        state = firsts + split * (WIDTH + STATE_EXTRA)
        split_mix = tl.load(state[:, None] + columns)
        peak, total, mix = _fold(peak, total, mix, tl.load(state + WIDTH), tl.load(state + WIDTH + 1), split_mix)
    inside = (heads[:, None] < QUERIES) & (columns < SIZE)
    _store_result(out + row * out_stride + heads[:, None] * SIZE + columns, tl.where(is_real, total, 1.0), mix, inside)
