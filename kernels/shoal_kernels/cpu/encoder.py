"""What BERT's layers have and a decoder's lack: the layer norm, and GELU in its exact form."""

import math

from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.target import LANES
from shoal_kernels.cpu.vector import (
    Vector,
    exp2,
    lane_sum,
    load_before,
    maximum,
    minimum,
    multiply_add,
    splat,
    store_before,
)
from shoal_kernels.cpu.view import View, row


@compiled
def layer_norm(
    item: int, scratch: View, x: View, weight: View, bias: View, epsilon: float, out: View, width: int
) -> None:
    """An item is a row."""
    values, total, squares = row(x, item), splat(0.0), splat(0.0)
    for i in range(0, width, LANES):
        total = total + load_before(values, i, width, 0.0)
    mean = lane_sum(total) / width
    for i in range(0, width, LANES):
        centred = load_before(values, i, width, mean) - mean
        squares = multiply_add(centred, centred, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
    for i in range(0, width, LANES):
        normed = (load_before(values, i, width, 0.0) - mean) * scale
        result = multiply_add(normed, load_before(weight, i, width, 0.0), load_before(bias, i, width, 0.0))
        store_before(values, i, width, result)
        store_before(row(out, item), i, width, result)


@compiled
def gelu(x: Vector) -> Vector:
    """Within 2e-7 and a rounding. It is max(x, 0) - |x| * Φ(-|x|), where a polynomial gives the logarithm of Φ."""
    size = minimum(maximum(x, x * -1.0), 6.0)
    log_tail = multiply_add(size, 2.798127206915524e-05, -0.0007228879840113223)
    log_tail = multiply_add(size, log_tail, 0.007922361604869366)
    log_tail = multiply_add(size, log_tail, -0.05315614119172096)
    log_tail = multiply_add(size, log_tail, -0.4589710235595703)
    log_tail = multiply_add(size, log_tail, -1.1511337757110596)
    return maximum(x, 0.0) - size * exp2(multiply_add(size, log_tail, -1.0))
