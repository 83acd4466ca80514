"""The layouts that hold every quantized weight exactly, whichever format it came in.

A weight is `value(codes[o, i]) * scales[o, i // group_size]`. Back ends keep the codes packed, and unpack in registers.
"""

from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# The smallest range that a row is scaled by, so that a row of zeros has a finite scale.
MIN_FP8_RANGE = 1e-20
FP8_GROUP_UNIT = 128


class Encoding(Enum):
    """How a code gives its value."""

    # One of the 16 values in `table`: symmetric int4, NF4 and FP4.
    TABLE4 = "table4"
    # The code less its group's zero point.
    INT4 = "int4"
    # The code less its group's zero point, or less 128 where there are none.
    INT8 = "int8"
    # The bits of a float8_e4m3fn.
    FP8 = "fp8"
    # As FP8, and the GEMM also rounds its input with `quantize_to_fp8`. A group is the whole row, or a multiple of
    # FP8_GROUP_UNIT columns. There is no `order`.
    W8A8 = "w8a8"

    @property
    def bits(self) -> int:
        return 4 if self in (Encoding.TABLE4, Encoding.INT4) else 8

    @property
    def is_float(self) -> bool:
        return self in (Encoding.FP8, Encoding.W8A8)


@dataclass(frozen=True)
class Scheme:
    """All of a quantized weight but its codes. In a `Matrix`, the tensors are in the back end's own layout."""

    encoding: Encoding
    # A multiple of 16, or else as wide as the codes. The last group may be short.
    group_size: int
    # [outputs, groups], in bfloat16, float16 or float32.
    scales: Tensor
    # [outputs, groups], in uint8. For INT4 they are at most 16.
    zeros: Tensor | None = None
    # [16], in float32.
    table: Tensor | None = None
    # int32: the input that each column of codes multiplies, when they are not in order. Columns that only fill up a
    # group name any input, and have the value zero.
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.scales, self.zeros, self.table, self.order) if tensor is not None)


@dataclass(frozen=True)
class Quantized:
    """A weight on its way to `Backend.pack`."""

    # [outputs, columns] in uint8, one code in each. There is an even number of columns.
    codes: Tensor
    scheme: Scheme
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def __getitem__(self, rows: Tensor | slice) -> "Quantized":
        scheme = self.scheme
        zeros = None if scheme.zeros is None else scheme.zeros[rows]
        return Quantized(self.codes[rows], replace(scheme, scales=scheme.scales[rows], zeros=zeros), self.inputs)

    def dequantize(self) -> Tensor:
        """[outputs, inputs] in float32: the definition that every kernel is tested against."""
        scheme, columns = self.scheme, self.codes.shape[1]

        def for_each_column(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(scheme.group_size, dim=1)[:, :columns]

        if scheme.table is not None:
            values = scheme.table[self.codes.int()]
        elif scheme.encoding.is_float:
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - (128 if scheme.zeros is None else for_each_column(scheme.zeros))
        weight = values * for_each_column(scheme.scales)
        return weight if scheme.order is None else weight.new_zeros(self.shape).index_add_(1, scheme.order, weight)


def quantize_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns float8_e4m3fn values, and the float32 [rows, 1] scales that map FP8_MAX to each row's largest value."""
    values = matrix.float()
    ranges = values.abs().amax(1, keepdim=True).clamp_(min=MIN_FP8_RANGE)
    # A tensor, since torch divides by a scalar through its reciprocal, which rounds twice.
    limits = torch.full_like(ranges, FP8_MAX)
    return (values * (limits / ranges)).to(torch.float8_e4m3fn), ranges / limits


def saturate_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts `values`. In fp8, which has no infinity, those out of range become the largest finite value."""
    return (values.clamp(-FP8_MAX, FP8_MAX) if dtype == torch.float8_e4m3fn else values).to(dtype)
