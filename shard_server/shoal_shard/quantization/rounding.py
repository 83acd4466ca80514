"""Quantizes a dense weight with no calibration data, on the device that holds it.

A group's codes depend on that group alone, so every split of a matrix between shards gives the same ones.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_kernels.quantized import Encoding, Quantized, Scheme, quantize_to_fp8

INT4_GROUP_SIZE = 64
INT8_GROUP_SIZE = 128
SCALE_DTYPE = torch.bfloat16

# Lloyd's algorithm found these for groups of bell-shaped random numbers, with the search below. They are exact in
# bfloat16, and lopsided because a scale's sign turns the group's largest weight to the long side.
TABLE = torch.tensor([-101, -76, -58, -44, -31, -20, -10, 0, 10, 20, 31, 43, 57, 73, 95, 128]) / 128
# The scales to try, as multiples of a group's largest weight.
_FACTORS = torch.cat([torch.linspace(0.8, 1.4, 22), -torch.linspace(1.0, 1.45, 10)])
# A weight over its group's largest falls in one of these bins. For each bin and factor: the best code, and its error.
_BINS = torch.linspace(-1, 1, 255)
_ERRORS, _CODES = (_BINS[:, None, None] - _FACTORS[:, None] * TABLE).square().min(dim=2)

# The weights that are rounded at a time: what a core's cache holds, or enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24


def to_int4(weight: Tensor, importance: Tensor | None = None, group_size: int = INT4_GROUP_SIZE) -> Quantized:
    """Gives each group the scale of least squared error. `importance` weighs that error, for each input."""
    device, middle = weight.device, len(_BINS) // 2
    factors, errors, codes = _FACTORS.to(device), _ERRORS.to(device), _CODES.T.to(device, torch.uint8).flatten()
    if importance is not None:
        importance = _in_whole_groups(importance.to(device), group_size)

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
        highest, lowest = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
        largest = torch.where(highest > -lowest, highest, lowest)
        bins = groups.div_(largest / middle).add_(middle + 0.5).int().clamp_(0, 2 * middle)
        weighting = None if importance is None else importance.repeat(bins.numel() // len(importance)).view_as(bins)
        # A bag adds up a row of errors for each weight of a group, so one pass tries every factor.
        best = F.embedding_bag(bins, errors, mode="sum", per_sample_weights=weighting).min(1, keepdim=True).indices
        return codes.index_select(0, bins.add_(best.int() * len(_BINS)).flatten()), largest * factors[best]

    all_codes, scales = _in_chunks(weight, group_size, round_groups)
    return Quantized(all_codes, Scheme(Encoding.TABLE4, group_size, scales, table=TABLE.to(device)), weight.shape[1])


def to_int8(weight: Tensor, group_size: int = INT8_GROUP_SIZE) -> Quantized:
    """Rounds to the nearest of 255 even steps, which are fine enough that a search for the scale would gain little."""

    def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
        scales = (groups.abs().amax(1, keepdim=True) / 127).to(SCALE_DTYPE).float()
        steps = groups.div_(scales.clamp(min=torch.finfo(SCALE_DTYPE).tiny))
        return steps.add_(128.5).clamp_(0, 255).int(), scales

    codes, scales = _in_chunks(weight, group_size, round_groups)
    return Quantized(codes, Scheme(Encoding.INT8, group_size, scales), weight.shape[1])


def round_to_fp8(weight: Tensor) -> Quantized:
    """Rounds to float8_e4m3fn, with one float32 scale for each output channel."""

    def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = quantize_to_fp8(rows)
        return values.view(torch.uint8), scales

    inputs = weight.shape[1]
    codes, scales = _in_chunks(weight, inputs, round_rows, torch.float32)
    return Quantized(codes, Scheme(Encoding.FP8, inputs, scales), inputs)


def _in_chunks(
    weight: Tensor,
    group_size: int,
    round_groups: Callable[[Tensor], tuple[Tensor, Tensor]],
    scale_dtype: torch.dtype = SCALE_DTYPE,
) -> tuple[Tensor, Tensor]:
    """The codes and scales of a weight. `round_groups` gets whole rows as [groups, group size], and may spoil them."""
    outputs, inputs = weight.shape
    codes = weight.new_empty((outputs, inputs), dtype=torch.uint8)
    scales = weight.new_empty((outputs, math.ceil(inputs / group_size)), dtype=scale_dtype)
    rows = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // inputs)
    for chunk, chunk_codes, chunk_scales in zip(weight.split(rows), codes.split(rows), scales.split(rows), strict=True):
        new_codes, new_scales = round_groups(_in_whole_groups(chunk, group_size).view(-1, group_size))
        chunk_codes.copy_(new_codes.view(len(chunk), -1)[:, :inputs])
        chunk_scales.copy_(new_scales.view_as(chunk_scales))
    return codes, scales


def _in_whole_groups(values: Tensor, group_size: int) -> Tensor:
    """A copy in float32, with zeros to fill the last group."""
    values = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return F.pad(values, (0, spare)) if (spare := -values.shape[-1] % group_size) else values
