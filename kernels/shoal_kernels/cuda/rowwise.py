"""The kernels in which a program handles one row, or a stretch of one."""

import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.packed import hold_table, load_weights

ROW_BLOCK = 1024


@triton.jit(do_not_specialize=["slots", "positions", "tokens_stride", "first_token", "num_tokens", "out", "num_groups"])
def embed(
    slots,
    positions,
    tokens,
    tokens_stride,
    weights,
    weight_stride,
    first_token,
    num_tokens,
    scale,
    out,
    out_stride,
    width,
    scales,
    zeros,
    table,
    num_groups,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    wait_for_turn(CHAINED)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    index = tl.load(tokens + tl.load(slots + row).to(tl.int64) * tokens_stride + tl.load(positions + row)) - first_token
    is_own = (index >= 0) & (index < num_tokens)
    rows = tl.where(is_own, index, 0) + tl.zeros((1,), tl.int64)
    held_table = None
    if table is not None:
        held_table = hold_table(table)
    values = load_weights(
        weights, weight_stride, scales, zeros, held_table, num_groups, rows, first, BITS, FLOAT, GROUP, BLOCK, True
    )
    columns = first + tl.arange(0, BLOCK)[None, :]
    values = tl.where(is_own, values.to(tl.float32) * scale, 0.0)
    tl.store(out + row * out_stride + columns, values, mask=columns < width)


@triton.jit
def reorder(x, x_stride, order, out, width, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Gives a matrix its inputs in the order of its columns, so that its product reads them in wide pieces."""
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order + columns, mask=columns < width, other=0)
    tl.store(out + row * width + columns, tl.load(x + row * x_stride + sources), mask=columns < width)


@triton.jit(do_not_specialize=["select"])
def norm(x, x_stride, select, weight, epsilon, out, out_stride, width, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """The whole row is one block, so its sum has one order, and all of it is read before any is written."""
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = row
    if select is not None:
        source = tl.load(select + row).to(tl.int64)
    values = tl.load(x + source * x_stride + columns, mask=columns < width, other=0.0)
    gains = tl.load(weight + columns, mask=columns < width)
    normed = values * tl.rsqrt(tl.sum(values * values) / width + epsilon) * gains
    tl.store(out + row * out_stride + columns, normed.to(out.dtype.element_ty), mask=columns < width)


@triton.jit
def layer_norm(x, x_stride, weight, bias, epsilon, out, out_stride, width, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """The whole row is one block, as in `norm`."""
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, mask=inside, other=0.0)
    centred = tl.where(inside, values - tl.sum(values) / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    result = normed * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(x + row * x_stride + columns, result, mask=inside)
    tl.store(out + row * out_stride + columns, result.to(out.dtype.element_ty), mask=inside)


def launch_add_parts(card: Card, parts: Tensor, out: Tensor, accumulate: bool) -> None:
    count, row_count, width = parts.shape
    constants = {"PARTS": count, "ACCUMULATE": accumulate, "BLOCK": ROW_BLOCK}
    grid = row_count, triton.cdiv(width, ROW_BLOCK)
    card.launch(add_parts, grid, parts, row_count, out, out.stride(0), width, **constants)


@triton.jit(do_not_specialize=["num_rows"])
def add_parts(
    parts,
    num_rows,
    out,
    out_stride,
    width,
    PARTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = out + row * out_stride + columns
    total = tl.load(places, mask=columns < width) if ACCUMULATE else tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * num_rows + row) * width + columns, mask=columns < width)
    tl.store(places, total, mask=columns < width)
