"""GPTQ, as GPTQModel and AutoGPTQ save it: codes packed along the inputs, and zero points along the outputs."""

from typing import Literal

import msgspec

from shoal_kernels.quantized import Quantized
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.formats import common
from shoal_shard.split import WHOLE, Piece

_ONE_IN_EACH_LANE = {4: 0x11111111, 8: 0x01010101}


class Gptq(msgspec.Struct):
    bits: Literal[4, 8]
    # -1 is a whole row.
    group_size: int = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    # These change how the codes are stored, or what else a layer computes.
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized:
        at, outputs = piece.module, piece.outputs
        height = checkpoint.matrix_shape(f"{at}.qweight")[0]
        bits = common.packed_bits(f"{at}.qweight", height, piece.inputs)
        words = checkpoint.read(f"{at}.qweight", (height, outputs), (WHOLE, piece.rows), {"I32"})

        if f"{at}.g_idx" in checkpoint:
            num_groups = checkpoint.matrix_shape(f"{at}.scales")[0]
            groups = common.read_groups(checkpoint, f"{at}.g_idx", piece, num_groups)
        else:
            num_groups, groups = common.even_groups(piece, self.group_size)
        scales = checkpoint.read(f"{at}.scales", (num_groups, outputs), (WHOLE, piece.rows))
        zeros = checkpoint.read(f"{at}.qzeros", (num_groups, common.num_words(outputs, bits)), (), {"I32"})
        if (self.checkpoint_format or self.format) != "gptq_v2":
            # The first version stores one less than each zero point. A zero point of 0 borrows from the next lane.
            zeros = zeros + _ONE_IN_EACH_LANE[bits]
        codes = common.unpack(words.T, bits, piece.columns)
        return common.integers(bits, codes, scales.T, common.unpack(zeros, bits, piece.rows).T, groups)
