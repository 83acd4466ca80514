"""Routing, and products grouped by expert.

A step's choices are sorted by expert, so that each expert's rows lie together. `multiply` then enters `linear`'s own
kernel for each panel of each expert that has rows. So an expert may be in any format, and a row's bits are those that
`linear` gives it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shoal_kernels.backend import MIN_ROUTED_WEIGHT, Epilogue, Experts
from shoal_kernels.cpu import linear
from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.entry import encode_call, enter
from shoal_kernels.cpu.packing import Panels
from shoal_kernels.cpu.target import LANES
from shoal_kernels.cpu.vector import (
    LOG2_E,
    exp2,
    lane_max,
    lane_sum,
    load_before,
    maximum,
    multiply_add,
    splat,
    store,
    store_before,
)
from shoal_kernels.cpu.view import View, address, carve, row

# The place of a choice whose expert is another shard's.
NOWHERE = -1
# Room in scratch memory for one call's words, in float32s. It keeps the rest aligned.
CALL_ROOM = 128


@dataclass(frozen=True)
class Bank:
    """The same matrix of every expert."""

    matrices: Sequence[Panels]
    epilogue: Epilogue
    x_dtype: torch.dtype
    out_dtype: torch.dtype

    @property
    def panels(self) -> int:
        return len(self.matrices[0].data)

    @property
    def width(self) -> int:
        return self.matrices[0].outputs // (2 if self.epilogue.gated else 1)

    @cached_property
    def calls(self) -> Tensor:
        """For each expert, the entry point of its `linear`, and then that call's words."""
        x, out = torch.empty(1, 1, dtype=self.x_dtype), torch.empty(1, self.width, dtype=self.out_dtype)
        arguments = (linear.arguments_of(x, matrix, out, self.epilogue, threads=1) for matrix in self.matrices)
        return torch.tensor([(entry, *words) for entry, words in (encode_call(linear.linear, a) for a in arguments)])

    @cached_property
    def orders(self) -> Tensor | None:
        """The input that each depth of each expert multiplies, unless all take theirs in order."""
        if all(matrix.order is None for matrix in self.matrices):
            return None
        in_order = torch.arange(self.matrices[0].inputs, dtype=torch.int32)
        orders = [in_order if matrix.order is None else matrix.order for matrix in self.matrices]
        return torch.nn.utils.rnn.pad_sequence(orders, batch_first=True)


@dataclass(frozen=True)
class Banks(Experts):
    gate_up_bank: Bank
    down_bank: Bank


@compiled
def route(
    item: int,
    scratch: View,
    logits: View,
    num_experts: int,
    bias: View,
    has_bias: bool,
    normalize: bool,
    experts: View,
    weights: View,
    choices: int,
) -> None:
    """An item is a row."""
    source, chances, keys = row(logits, item), scratch, scratch + (num_experts + LANES)
    peaks, totals = splat(-math.inf), splat(0.0)
    for i in range(0, num_experts, LANES):
        peaks = maximum(peaks, load_before(source, i, num_experts, -math.inf))
    for i in range(0, num_experts, LANES):
        chance = exp2((load_before(source, i, num_experts, -math.inf) - lane_max(peaks)) * LOG2_E)
        store(chances, i, chance)
        totals = totals + chance
    total = lane_sum(totals)
    for i in range(num_experts):
        chances[i] = chances[i] / total
        key = chances[i] + bias[i] if has_bias else chances[i]
        # Above the mark of an expert that is taken, even if it is NaN.
        keys[i] = key if key > -1e38 else -1e38

    chosen_total = 0.0
    for choice in range(choices):
        best, highest = 0, keys[0]
        for i in range(1, num_experts):
            if keys[i] > highest:
                best, highest = i, keys[i]
        row(experts, item)[choice], keys[best] = best, -math.inf
        chosen_total += chances[best]
    divisor = max(chosen_total, MIN_ROUTED_WEIGHT) if normalize else 1.0
    for choice in range(choices):
        row(weights, item)[choice] = chances[row(experts, item)[choice]] / divisor


@compiled
def sort(
    item: int, scratch: View, experts: View, count: int, first: int, num_experts: int, places: View, runs: View
) -> None:
    """The one item gives each of `count` choices its place among the sorted rows.

    `runs[0, 0]` counts the experts that have rows. A row follows for each: the expert, and its range of places.
    """
    cursors = carve(scratch, places, 0)
    for expert in range(num_experts):
        cursors[expert] = 0
    for i in range(count):
        if first <= experts[i] < first + num_experts:
            cursors[experts[i] - first] += 1
    num_runs = start = 0
    for expert in range(num_experts):
        end, cursors[expert] = start + cursors[expert], start
        if end > start:
            num_runs += 1
            run = row(runs, num_runs)
            run[0], run[1], run[2] = expert, start, end
        start = end
    runs[0] = num_runs
    for i in range(count):
        places[i] = NOWHERE
        if first <= experts[i] < first + num_experts:
            places[i] = cursors[experts[i] - first]
            cursors[experts[i] - first] += 1


@compiled
def gather(
    item: int,
    scratch: View,
    x: View,
    is_sorted: bool,
    experts: View,
    places: View,
    first: int,
    orders: View,
    has_orders: bool,
    out: View,
) -> None:
    """Copies a row's inputs to each of its places, in the order that the expert there takes them. An item is a row."""
    width = out.stride
    for choice in range(places.stride):
        place = row(places, item)[choice]
        if place == NOWHERE:
            continue
        source, target = row(x, place if is_sorted else item), row(out, place)
        if has_orders:
            order = row(orders, row(experts, item)[choice] - first)
            for i in range(width):
                target[i] = source[order[i]]
        else:
            for i in range(0, width, LANES):
                store_before(target, i, width, load_before(source, i, width, 0.0))


@compiled
def multiply(
    item: int, scratch: View, x: View, calls: View, runs: View, panels: int, threads: int, share: int, out: View
) -> None:
    """Each thread has `share` items. As many as it needs are its part of the panels that have rows, one each."""
    thread, total = item // share, runs[0] * panels
    unit = thread * total // threads + item % share
    if unit >= (thread + 1) * total // threads:
        return
    run = row(runs, 1 + unit // panels)
    call, words = row(calls, run[0]), carve(scratch, calls, 0)
    for i in range(calls.stride - 1):
        words[i] = call[i + 1]
    for start in range(run[1], run[2], linear.ITEM_ROWS):
        # `linear` takes these first.
        words[0], words[1], words[2], words[3] = address(row(x, start)), x.stride, address(row(out, start)), out.stride
        words[4] = min(linear.ITEM_ROWS, run[2] - start)
        enter(call[0], words, unit % panels, scratch + CALL_ROOM)


@compiled
def combine(item: int, scratch: View, results: View, places: View, weights: View, adding: bool, out: View) -> None:
    """An item is a row."""
    width, target = results.stride, row(out, item)
    for i in range(0 if adding else width):
        target[i] = 0.0
    for choice in range(places.stride):
        place, weight = row(places, item)[choice], row(weights, item)[choice]
        for i in range(0, 0 if place == NOWHERE else width, LANES):
            result = load_before(row(results, place), i, width, 0.0)
            store_before(target, i, width, multiply_add(result, weight, load_before(target, i, width, 0.0)))
