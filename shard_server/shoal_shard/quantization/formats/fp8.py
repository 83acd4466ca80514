"""float8 weights with a scale for the tensor, for each output or for each block."""

from collections.abc import Collection
from typing import ClassVar

import msgspec
import torch

from shoal_kernels.quantized import Encoding, Quantized
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.arrange import from_columns
from shoal_shard.quantization.formats import common
from shoal_shard.split import Piece


class Fp8(msgspec.Struct):
    bits: ClassVar[int] = 8
    weight_block_size: tuple[common.Size, common.Size] | None = None

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return (checkpoint.stored_as(f"{module}.weight") or "").startswith("F8")

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized:
        # Despite its name, this too multiplies the codes.
        inverse = f"{piece.module}.weight_scale_inv"
        name = inverse if inverse in checkpoint else f"{piece.module}.weight_scale"
        return read_fp8(checkpoint, piece, name, [self.weight_block_size] if self.weight_block_size else [])


def read_fp8(checkpoint: Checkpoint, piece: Piece, scales_name: str, blocks: Collection[tuple[int, int]]) -> Quantized:
    codes = checkpoint.read_weight(piece, {"F8_E4M3"}).view(torch.uint8)
    scales, width = common.read_grid(checkpoint, scales_name, piece, blocks)
    return from_columns(codes, common.in_sequence(piece, width), Encoding.FP8, scales)
