"""Attention inside whole texts, with no cache. Tiles and blocks lie at fixed positions of a text, wherever it is."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels.cuda.attention import NO_PEAK
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.linear import MIN_SIDE
from shoal_kernels.texts import SPAN_QUERIES, Sight, Texts

LOG2_E = tl.constexpr(math.log2(math.e))


def launch(
    card: Card,
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    texts: Texts,
    sight: Sight,
    out: Tensor,
) -> None:
    """The products' operands are rounded to `dtype`."""
    (_, heads, size), bias = q.shape, sight.bias
    width, tile = max(triton.next_power_of_2(size), MIN_SIDE), SPAN_QUERIES if dtype.itemsize == 2 else MIN_SIDE
    card.launch(
        attend_within,
        (len(texts.spans), heads, SPAN_QUERIES // tile),
        *(q, q.stride(0), k, k.stride(0), v, v.stride(0), float(scale), texts.spans, sight.before, sight.after),
        *(bias, 0 if bias is None else bias.shape[1], out, out.stride(0)),
        OPERAND=getattr(tl, str(dtype).removeprefix("torch.")),
        GROUP=heads // k.shape[1],
        SIZE=size,
        WIDTH=width,
        TILE=tile,
        # As many tokens as keep a block of keys within 16 KB.
        BLOCK=min(max((16 << 10) // (4 * width), MIN_SIDE), 64),
        num_warps=4 if width <= 128 else 8,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["before", "after", "bias_width"])
def attend_within(
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    scale,
    spans,
    before,
    after,
    bias,
    bias_width,
    out,
    out_stride,
    OPERAND: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The grid is (spans, heads, a span's tiles). Scores are in base 2."""
    wait_for_turn(CHAINED)
    span, head = spans + 3 * tl.program_id(0), tl.program_id(1)
    first_row, length, first = (
        tl.load(span).to(tl.int64),
        tl.load(span + 1),
        tl.load(span + 2) + tl.program_id(2) * TILE,
    )
    if first >= length:
        return
    # Past the text's end, its last token is read again rather than masked.
    own, columns = tl.minimum(first + tl.arange(0, TILE), length - 1), tl.arange(0, WIDTH)
    in_head, kv_columns = columns[None, :] < SIZE, head // GROUP * SIZE + columns[None, :]
    queries = tl.load(q + (first_row + own)[:, None] * q_stride + head * SIZE + columns[None, :], in_head, other=0.0)
    queries = queries.to(OPERAND)

    peak, total = tl.full((TILE,), NO_PEAK, tl.float32), tl.zeros((TILE,), tl.float32)
    mix = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(tl.maximum(first - before, 0), tl.minimum(first + TILE + after, length), BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        rows = (first_row + tl.minimum(tokens, length - 1))[:, None]
        keys = tl.load(k + rows * k_stride + kv_columns, in_head, other=0.0).to(OPERAND)
        values = tl.load(v + rows * v_stride + kv_columns, in_head, other=0.0).to(OPERAND)
        distances = own[:, None] - tokens[None, :]
        seen = (tokens[None, :] < length) & (distances <= before) & (-distances <= after)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if bias is not None:
            scores += tl.load(bias + head * bias_width + bias_width // 2 + distances, seen, other=0.0)
        scores = tl.where(seen, scores * LOG2_E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mix = tl.dot(weights.to(OPERAND), values, mix * fade[:, None], input_precision="ieee")
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    places = out + (first_row + own)[:, None] * out_stride + head * SIZE + columns[None, :]
    tl.store(places, mix * tl.div_rn(1.0, total)[:, None], in_head & (first + tl.arange(0, TILE) < length)[:, None])
