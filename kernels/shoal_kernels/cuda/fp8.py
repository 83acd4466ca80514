"""Quantizes a GEMM's input to fp8, with one scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels import quantized
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.chain import wait_for_turn

FP8_MAX, MIN_FP8_RANGE = tl.constexpr(quantized.FP8_MAX), tl.constexpr(quantized.MIN_FP8_RANGE)


def count_scratch_floats(width: int) -> int:
    """For each row of `quantize_activations`."""
    return triton.cdiv(width, 4) + 1


def quantize_activations(card: Card, x: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the fp8 values and the rows' scales, as views of the float32 `scratch`."""
    row_count, width = x.shape
    capacity = len(scratch) // count_scratch_floats(width)
    values = scratch.view(torch.float8_e4m3fn)[: x.numel()].view(x.shape)
    scales, block = scratch[-capacity:], triton.next_power_of_2(width)
    warp_count = min(max(block // 1024, 1), 16)
    card.launch(quantize_rows, (row_count,), x, x.stride(0), values, scales, width, BLOCK=block, num_warps=warp_count)
    return values, scales


@triton.jit
def quantize_rows(x, x_stride, out, scales, width, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    wait_for_turn(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, mask=columns < width, other=0.0).to(tl.float32)
    value_range = tl.maximum(tl.max(tl.abs(values)), MIN_FP8_RANGE)
    tl.store(scales + row, tl.div_rn(value_range, FP8_MAX))
    scaled = values * tl.div_rn(FP8_MAX, value_range)
    tl.store(out + row * width + columns, scaled.to(out.dtype.element_ty), mask=columns < width)
