"""AWQ, in AutoAWQ's GEMM layout: codes and zero points are both packed along the outputs."""

from typing import Literal

import msgspec

from shoal_kernels.quantized import Quantized
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.formats import common
from shoal_shard.split import WHOLE, Piece

# A word holds the even outputs, then the odd ones.
_LANES = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(msgspec.Struct):
    bits: Literal[4] = 4
    # -1 is a whole row.
    group_size: int = 128
    # Three libraries' names for the layout.
    version: Literal["gemm", "GEMM"] | None = None
    format: Literal["gemm"] | None = None
    checkpoint_format: Literal["gemm"] | None = None

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized:
        at, width = piece.module, common.num_words(piece.outputs, self.bits)
        num_groups, groups = common.even_groups(piece, self.group_size)
        words = checkpoint.read(f"{at}.qweight", (piece.inputs, width), (piece.columns,), {"I32"})
        scales = checkpoint.read(f"{at}.scales", (num_groups, piece.outputs), (WHOLE, piece.rows))
        zeros = checkpoint.read(f"{at}.qzeros", (num_groups, width), (), {"I32"})
        codes, zeros = (common.unpack(each, self.bits, piece.rows, _LANES).T.contiguous() for each in (words, zeros))
        return common.integers(self.bits, codes, scales.T, zeros, groups)
