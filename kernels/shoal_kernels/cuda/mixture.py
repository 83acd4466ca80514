"""Mixtures of experts, in launches whose grids depend only on the number of rows, so that a graph can hold them.

A pair is a row and one of its choices. The pairs are sorted by expert, and each expert's are cut into tiles. Both
products are `linear`'s own chain of sums, so the company that a pair finds in its tile changes none of its bits. Each
pair's result has a place of its own, and a row's are then added in order of choice.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels.backend import MIN_ROUTED_WEIGHT, Epilogue, Experts, Matrix, Routes
from shoal_kernels.cuda import fp8, linear
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.linear import multiply
from shoal_kernels.cuda.packed import is_packed
from shoal_kernels.quantized import Encoding

BLOCK = 1024
MIN_WEIGHT = tl.constexpr(MIN_ROUTED_WEIGHT)
# Below any real score, and above that of an expert which is already chosen.
NO_SCORE = tl.constexpr(-1e30)
# Triton reads in wide pieces only from addresses that it knows to be multiples of this.
ALIGNMENT = tl.constexpr(16)
# Of a member of a `Kind`: its index among the shard's experts, then a distance for each of `_tensors_of`.
MEMBER_COLUMNS = tl.constexpr(6)


class Kind(NamedTuple):
    """Experts' matrices of one layout, which one launch serves. They stay where `pack` put them."""

    first: Matrix
    # [members, MEMBER_COLUMNS] in int64. A distance is from the first member's tensor, in its elements.
    members: Tensor


@dataclass(frozen=True)
class JoinedExperts(Experts):
    gate_up_kinds: Sequence[Kind]
    down_kinds: Sequence[Kind]


class Sorted(NamedTuple):
    """The pairs of the shard's expert `i` are `pairs[bounds[i] : bounds[i + 1]]`. Both are int32."""

    pairs: Tensor
    bounds: Tensor


class Load(NamedTuple):
    """What an even routing would give the products."""

    rows: int
    busy_experts: int


def join(experts: Experts) -> JoinedExperts:
    return JoinedExperts(**vars(experts), gate_up_kinds=_kinds_of(experts.gate_up), down_kinds=_kinds_of(experts.down))


def _kinds_of(matrices: Sequence[Matrix]) -> list[Kind]:
    by_layout: dict[Hashable, list[int]] = defaultdict(list)
    for index, matrix in enumerate(matrices):
        shapes = (None if tensor is None else (tensor.shape, tensor.dtype) for tensor in _tensors_of(matrix))
        by_layout[matrix.scheme and (matrix.scheme.encoding, matrix.scheme.group_size), *shapes].append(index)
    kinds = []
    for indices in by_layout.values():
        first = matrices[indices[0]]
        members = [[index, *map(_distance, _tensors_of(first), _tensors_of(matrices[index]))] for index in indices]
        kinds.append(Kind(first, torch.tensor(members, device=first.data.device)))
    return kinds


def _tensors_of(matrix: Matrix) -> tuple[Tensor | None, ...]:
    scheme = matrix.scheme
    return matrix.data, *((scheme.scales, scheme.zeros, scheme.table, scheme.order) if scheme else [None] * 4)


def _distance(origin: Tensor | None, tensor: Tensor | None) -> int:
    if origin is None or tensor is None:
        return 0
    num_bytes = tensor.data_ptr() - origin.data_ptr()
    assert num_bytes % (ALIGNMENT.value * tensor.itemsize) == 0
    return num_bytes // tensor.itemsize


def launch(
    card: Card, scratch: Tensor, x: Tensor, experts: JoinedExperts, routes: Routes, out: Tensor, epilogue: Epilogue
) -> None:
    """As many rows at a time as `scratch` has room for."""
    count, choices, hidden, width = len(experts.down), routes.experts.shape[1], out.shape[1], experts.down[0].inputs
    fp8_floats = fp8.count_scratch_floats(max(hidden, width))
    floats_per_row = choices * (hidden + triton.cdiv(width * x.itemsize, 4) + fp8_floats + 1)
    rows_at_once = (len(scratch) - count - 1) // floats_per_row // ALIGNMENT.value * ALIGNMENT.value
    most = rows_at_once * choices
    sizes = most * hidden, most * width * x.itemsize // 4, most * fp8_floats, most, count + 1
    results, activated, fp8_scratch, pairs, bounds = scratch[: sum(sizes)].split(sizes)
    results, activated = results.view(most, hidden), activated.view(x.dtype).view(most, width)
    # Tiles follow the whole call's rows, in the few sizes that warming up meets.
    tuned_rows = min(triton.next_power_of_2(len(x)), linear.MAX_TUNED_ROWS)
    load = Load(triton.cdiv(tuned_rows * choices, count), min(tuned_rows * choices, count))

    split = (tensor.split(rows_at_once) for tensor in (x, routes.experts, routes.weights, out))
    for rows, chosen, weights, total in zip(*split, strict=True):
        by_expert = Sorted(pairs.view(torch.int32)[: chosen.numel()], bounds.view(torch.int32))
        card.launch(sort_pairs, (count + 1,), chosen, chosen.numel(), experts.first, *by_expert, BLOCK=BLOCK)
        for kind in experts.gate_up_kinds:
            _multiply(card, load, by_expert, rows, choices, kind, activated, experts.activation, fp8_scratch)
        for kind in experts.down_kinds:
            _multiply(card, load, by_expert, activated[: chosen.numel()], 1, kind, results, Epilogue.STORE, fp8_scratch)
        arguments = results, chosen, weights, experts.first, count, total, total.stride(0), hidden
        constants = {"ADD": epilogue is Epilogue.ADD, "CHOICES": choices, "BLOCK": BLOCK}
        card.launch(add_choices, (len(rows), triton.cdiv(hidden, BLOCK)), *arguments, **constants)


def _multiply(
    card: Card,
    load: Load,
    by_expert: Sorted,
    x: Tensor,
    pairs_per_row: int,
    kind: Kind,
    out: Tensor,
    epilogue: Epilogue,
    fp8_scratch: Tensor,
) -> None:
    (matrix, members), num_pairs, width, row_scales = kind, len(by_expert.pairs), out.shape[1], None
    if matrix.scheme and matrix.scheme.encoding is Encoding.W8A8:
        x, row_scales = fp8.quantize_activations(card, x, fp8_scratch)
    order = matrix.scheme.order if matrix.scheme else None
    inputs, outputs = matrix.inputs if order is None else len(order), matrix.outputs * load.busy_experts
    # Inputs that are gathered one by one take a register each for their addresses.
    rows = load.rows if order is None else linear.MIN_SIDE
    tile = linear.choose_tile(card.chip, rows, outputs, epilogue.gated, x.itemsize, is_packed(matrix.scheme))
    constants = linear.constants_of(tile, epilogue, inputs, x.itemsize, matrix.scheme)
    # Each expert's first pair may open a tile, and the rest fill them.
    opened = min(num_pairs, len(members))
    card.launch(
        expert_linear,
        (opened + (num_pairs - opened) // tile.rows, triton.cdiv(width, constants["OUTPUTS"])),
        *(*by_expert, members, len(members), x, x.stride(0), row_scales, order, inputs),
        *(matrix.data, matrix.data.stride(0), out, width),
        **constants,
        PAIRS_PER_ROW=pairs_per_row,
        MEMBERS=triton.next_power_of_2(len(members)),
    )


@triton.jit
def route(
    logits,
    logits_stride,
    count,
    bias,
    experts,
    weights,
    NORMALIZE: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes a row, whole."""
    wait_for_turn(CHAINED)
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(logits + row * logits_stride + numbers, mask=numbers < count, other=-float("inf"))
    chances = tl.exp(values - tl.max(values))
    chances = tl.div_rn(chances, tl.sum(chances))
    scores = chances
    if bias is not None:
        scores += tl.load(bias + numbers, mask=numbers < count, other=0.0)
    # NaN fails the comparison.
    scores = tl.where((scores > NO_SCORE) & (numbers < count), scores, NO_SCORE)

    ranks = tl.full((BLOCK,), CHOICES, tl.int32)
    for choice in range(CHOICES):
        is_best = numbers == tl.argmax(scores, 0, tie_break_left=True)
        ranks, scores = tl.where(is_best, choice, ranks), tl.where(is_best, -float("inf"), scores)
    if NORMALIZE:
        chances = tl.div_rn(chances, tl.maximum(tl.sum(tl.where(ranks < CHOICES, chances, 0.0)), MIN_WEIGHT))
    tl.store(experts + row * CHOICES + ranks, numbers, mask=ranks < CHOICES)
    tl.store(weights + row * CHOICES + ranks, chances, mask=ranks < CHOICES)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def sort_pairs(chosen, num_pairs, first_expert, pairs, bounds, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """A program counts the pairs of the experts before its own, and then lists its own. The last one only counts."""
    wait_for_turn(CHAINED)
    own, place = first_expert + tl.program_id(0), 0
    for first in range(0, num_pairs, BLOCK):
        some = first + tl.arange(0, BLOCK)
        place += tl.sum((tl.load(chosen + some, mask=some < num_pairs, other=own) < own).to(tl.int32))
    tl.store(bounds + tl.program_id(0), place)
    if tl.program_id(0) < tl.num_programs(0) - 1:
        for first in range(0, num_pairs, BLOCK):
            some = first + tl.arange(0, BLOCK)
            is_own = (tl.load(chosen + some, mask=some < num_pairs, other=-1) == own).to(tl.int32)
            tl.store(pairs + place + tl.cumsum(is_own, 0) - 1, some, mask=is_own == 1)
            place += tl.sum(is_own)


@triton.jit(do_not_specialize=["num_members", "num_groups"])
def expert_linear(
    pairs,
    bounds,
    members,
    num_members,
    x,
    x_stride,
    row_scales,
    order,
    inputs,
    weights,
    weight_stride,
    out,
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
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The grid is (the most tiles that the pairs can make, blocks of outputs). `out` has a row for each pair."""
    wait_for_turn(CHAINED)
    tile, listed = tl.program_id(0), tl.arange(0, MEMBERS) < num_members
    starts = bounds + tl.load(members + MEMBER_COLUMNS * tl.arange(0, MEMBERS), mask=listed, other=0)
    tiles = tl.where(listed, tl.cdiv(tl.load(starts + 1) - tl.load(starts), ROWS), 0)
    if tile >= tl.sum(tiles):
        return
    is_earlier = tl.cumsum(tiles, 0) <= tile
    member = members + MEMBER_COLUMNS * tl.sum(is_earlier.to(tl.int32))
    start = bounds + tl.load(member)
    places = tl.load(start) + (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    present = places < tl.load(start + 1)
    own_pairs = tl.load(pairs + places, mask=present, other=0).to(tl.int64)

    weights += tl.multiple_of(tl.load(member + 1), ALIGNMENT)
    if scales is not None:
        scales += tl.load(member + 2)
    if zeros is not None:
        zeros += tl.load(member + 3)
    if table is not None:
        table += tl.load(member + 4)
    if order is not None:
        order += tl.load(member + 5)
    x_starts, outputs = x + own_pairs // PAIRS_PER_ROW * x_stride, tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if row_scales is not None:
        row_scales += own_pairs // PAIRS_PER_ROW
    total = multiply(
        x_starts, row_scales, present, order, (0, inputs), inputs, weights, weight_stride, None, outputs, width,
        scales, zeros, table, num_groups, BITS, FLOAT, GROUP, EPILOGUE, RAGGED, DEPTH,
    )  # fmt: skip
    inside = present[None, :] & (outputs[:, None] < width)
    tl.store(out + own_pairs[None, :] * width + outputs[:, None], total.to(out.dtype.element_ty), mask=inside)


# Where a rank writes its part depends on the number of rows, so `out` must not be specialised on its address.
@triton.jit(do_not_specialize=["first_expert", "count", "out"])
def add_choices(
    results,
    chosen,
    weights,
    first_expert,
    count,
    out,
    out_stride,
    width,
    ADD: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, total = out + row * out_stride + columns, tl.zeros((BLOCK,), tl.float32)
    if ADD:
        total = tl.load(places, mask=columns < width)
    for choice in tl.static_range(CHOICES):
        pair = row * CHOICES + choice
        index = tl.load(chosen + pair) - first_expert
        is_held = (index >= 0) & (index < count)
        result = tl.load(results + pair * width + columns, mask=columns < tl.where(is_held, width, 0))
        total = tl.where(is_held, total + result * tl.load(weights + pair), total)
    tl.store(places, total, mask=columns < width)
