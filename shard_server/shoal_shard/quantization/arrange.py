"""Cuts and joins quantized weights without changing a value."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal_kernels.quantized import FP8_GROUP_UNIT, Encoding, Quantized, Scheme

# The kernels take groups of any multiple of this.
GROUP_UNIT = 16
# About what a group's scale and zero point take.
_GROUP_BITS = 24


def from_columns(
    codes: Tensor,
    groups: Tensor,
    encoding: Encoding,
    scales: Tensor,
    zeros: Tensor | None = None,
    table: Tensor | None = None,
) -> Quantized:
    """A weight of any columns of a matrix. Column `i` of the codes has column `groups[i]` of the scales and zeros."""
    inputs = codes.shape[1]
    scheme = Scheme(encoding, inputs, scales, zeros, table)
    # A cut inside a group leaves runs of several lengths. Smaller groups that repeat a scale hold them all.
    run = math.gcd(*(groups.diff().nonzero().flatten() + 1).tolist())
    if run % GROUP_UNIT or inputs % 2:
        return _sorted_by_group(codes, scheme, groups)
    group_size = run or inputs
    return Quantized(codes.contiguous(), _regrouped(scheme, groups[::group_size], group_size), inputs)


def supports_w8a8(weight: Quantized) -> bool:
    scheme = weight.scheme
    has_aligned_groups = scheme.group_size >= weight.inputs or scheme.group_size % FP8_GROUP_UNIT == 0
    return scheme.encoding is Encoding.FP8 and scheme.order is None and has_aligned_groups


def can_stack(first: Quantized, second: Quantized) -> bool:
    a, b = first.scheme, second.scheme
    return (
        (a.encoding, a.group_size, a.zeros is None) == (b.encoding, b.group_size, b.zeros is None)
        and first.codes.device == second.codes.device
        and _same(a.table, b.table)
        and _same(a.order, b.order)
    )


def stack(weights: Sequence[Quantized]) -> Quantized:
    """One weight with the outputs of them all."""
    schemes = [weight.scheme for weight in weights]
    zeros = [scheme.zeros for scheme in schemes if scheme.zeros is not None]
    scales = torch.cat([scheme.scales for scheme in schemes])
    scheme = replace(schemes[0], scales=scales, zeros=torch.cat(zeros) if zeros else None)
    return Quantized(torch.cat([weight.codes for weight in weights]), scheme, weights[0].inputs)


def _sorted_by_group(codes: Tensor, scheme: Scheme, groups: Tensor) -> Quantized:
    """Brings each group's columns together, and pads them to a multiple of the group size that wastes least."""
    inputs = codes.shape[1]
    groups, by_group = groups.sort(stable=True)
    present, counts = groups.unique_consecutive(return_counts=True)

    def total_bits(size: int) -> int:
        return int((-(-counts // size)).sum()) * (size * scheme.encoding.bits + _GROUP_BITS)

    group_size = min(range(GROUP_UNIT, int(counts.max()) + GROUP_UNIT, GROUP_UNIT), key=total_bits)
    parts = -(-counts // group_size)
    scheme = _regrouped(scheme, present.repeat_interleave(parts), group_size)

    spare = parts * group_size - counts
    places = torch.arange(inputs) + (spare.cumsum(0) - spare).repeat_interleave(counts)
    order = torch.full((inputs + int(spare.sum()),), -1).index_copy_(0, places, by_group).to(codes.device)
    padding = (order < 0).nonzero().flatten()
    codes = codes.index_select(1, order.clamp_(min=0))
    codes[:, padding] = _code_of_zero(scheme) if scheme.zeros is None else scheme.zeros[:, padding // group_size]
    return Quantized(codes, replace(scheme, order=order.int()), inputs)


def _regrouped(scheme: Scheme, groups: Tensor, group_size: int) -> Scheme:
    zeros = None if scheme.zeros is None else scheme.zeros[:, groups].contiguous()
    return replace(scheme, group_size=group_size, scales=scheme.scales[:, groups].contiguous(), zeros=zeros)


def _code_of_zero(scheme: Scheme) -> int:
    if scheme.table is not None:
        return int(scheme.table.abs().argmin())
    return 0 if scheme.encoding is Encoding.FP8 else 128


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)
