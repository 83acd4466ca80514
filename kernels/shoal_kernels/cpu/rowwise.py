"""Operations on one row at a time. An item is a row."""

import math

from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.target import LANES
from shoal_kernels.cpu.vector import lane_sum, load_before, multiply_add, splat, store_before
from shoal_kernels.cpu.view import View, row


@compiled
def norm(
    item: int,
    scratch: View,
    x: View,
    select: View,
    selecting: bool,
    weight: View,
    epsilon: float,
    out: View,
    width: int,
) -> None:
    normalize(row(x, select[item] if selecting else item), weight, epsilon, row(out, item), width)


@compiled
def normalize(source: View, weight: View, epsilon: float, target: View, width: int) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load_before(source, i, width, 0.0)
        squares = multiply_add(values, values, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
    for i in range(0, width, LANES):
        normed = load_before(source, i, width, 0.0) * scale
        store_before(target, i, width, normed * load_before(weight, i, width, 0.0))


@compiled
def add_parts(item: int, scratch: View, parts: View, num_parts: int, out: View, width: int) -> None:
    for i in range(0, width, LANES):
        total = load_before(row(out, item), i, width, 0.0)
        for part in range(num_parts):
            total = total + load_before(row(parts, part) + item * width, i, width, 0.0)
        store_before(row(out, item), i, width, total)


@compiled
def reorder(item: int, scratch: View, x: View, order: View, out: View, width: int) -> None:
    for i in range(width):
        row(out, item)[i] = row(x, item)[order[i]]
