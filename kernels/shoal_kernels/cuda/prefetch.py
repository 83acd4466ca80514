"""Requests a program's first weights into the L2 cache before the PDL wait, while memory would otherwise be idle.

No kernel writes weights, so reading them early is safe.
"""

import triton
import triton.language as tl
from torch import Tensor

# About what a program's pipeline holds.
PROGRAM_BYTES = 64 << 10
# Larger steps are bound by compute.
MAX_ROWS = 64
REQUEST_COUNT = tl.constexpr(128)
ALIGNMENT_BYTES = 16


def has_aligned_rows(matrix: Tensor) -> bool:
    """Whether the TMA unit, which also does bulk prefetches, can address each row."""
    return not (matrix.data_ptr() | matrix.stride(0) * matrix.itemsize) % ALIGNMENT_BYTES


def get_request_bytes(weights: Tensor, row_count: int) -> int:
    """The size of each of a program's requests, or zero for no prefetch."""
    return PROGRAM_BYTES // REQUEST_COUNT.value if has_aligned_rows(weights) and row_count <= MAX_ROWS else 0


@triton.jit
def prefetch_weights(
    weights, stride, first_row, first_column, width, request_bytes, WIDTH: tl.constexpr, HALVES: tl.constexpr
):
    """Takes WIDTH rows from `first_row` in each of the matrix's HALVES of `width` rows, from `first_column` on."""
    ITEM_BYTES: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth // 8
    requests = tl.arange(0, REQUEST_COUNT)
    rows, halves = first_row + requests % WIDTH, requests // WIDTH % HALVES
    columns = first_column + requests // (WIDTH * HALVES) * (request_bytes // ITEM_BYTES)
    byte_counts = tl.where(rows < width, tl.minimum(request_bytes, (stride - columns) * ITEM_BYTES), 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [weights + (halves * width + rows).to(tl.int64) * stride + columns, byte_counts],
        tl.int32,
        is_pure=False,
        pack=1,
    )
