"""Fixed K partitions, which give a narrow quantized matrix enough warps to unpack its weights.

The partitions depend on the matrix alone. Their sums are added to the output in order, whether they are computed by
consecutive launches or in parallel, so the bits are the same at every batch size.
"""

from typing import NamedTuple

import triton
from torch import Tensor

from shoal_kernels.backend import Epilogue, Matrix
from shoal_kernels.cuda import linear, rowwise
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.packed import is_packed

PARTITION_COUNT = 4
MAX_OUTPUTS, MIN_INPUTS = 8192, 2048
# A multiple of every tile's depth.
PARTITION_UNIT = 256
MAX_PARALLEL_ROWS = 64
SCRATCH_FLOATS = PARTITION_COUNT * MAX_PARALLEL_ROWS * MAX_OUTPUTS


class ParallelTile(NamedTuple):
    tile: linear.Tile


def get_partitions(matrix: Matrix, inputs: int, epilogue: Epilogue) -> range:
    """The first input of each partition. The range's step is a partition's size."""
    is_narrow = is_packed(matrix.scheme) and matrix.outputs <= MAX_OUTPUTS and inputs >= MIN_INPUTS
    count = PARTITION_COUNT if is_narrow and epilogue in (Epilogue.STORE, Epilogue.ADD) else 1
    return range(0, inputs, triton.cdiv(inputs, count * PARTITION_UNIT) * PARTITION_UNIT)


def launch_in_sequence(
    card: Card, tile: linear.Tile, x: Tensor, row_scales: Tensor | None, matrix: Matrix, out: Tensor, epilogue: Epilogue
) -> None:
    partitions = get_partitions(matrix, x.shape[1], epilogue)
    for index in range(len(partitions)):
        own_epilogue = Epilogue.ADD if index else epilogue
        linear.launch(card, tile, x, row_scales, matrix, out[None], own_epilogue, partitions[index : index + 1])


def launch_in_parallel(
    card: Card, tile: linear.Tile, scratch: Tensor, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue
) -> None:
    partitions = get_partitions(matrix, x.shape[1], epilogue)
    partial_sums = scratch[: len(partitions) * out.numel()].view(len(partitions), *out.shape)
    linear.launch(card, tile, x, None, matrix, partial_sums, Epilogue.STORE, partitions)
    rowwise.launch_add_parts(card, partial_sums, out, accumulate=epilogue is Epilogue.ADD)
