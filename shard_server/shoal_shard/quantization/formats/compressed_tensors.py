"""compressed-tensors, as LLM Compressor saves it: integers packed along the inputs, int8 or float8."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from shoal_kernels.quantized import Quantized
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.formats import common
from shoal_shard.quantization.formats.fp8 import read_fp8
from shoal_shard.split import Piece

_Layout = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"]


class _Weights(msgspec.Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[common.Size, common.Size] | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and (self.num_bits == 4 or not self.symmetric):
            raise ValueError("Only symmetric 8-bit floats are supported")


class _Group(msgspec.Struct):
    format: _Layout | None = None
    weights: _Weights | None = None


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class CompressedTensors(msgspec.Struct):
    format: _Layout
    config_groups: dict[str, _Group]
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("A transform_config, which rotates activations, is not supported")

    @property
    def bits(self) -> int:
        return min((weights.num_bits for weights in self._weights()), default=8)

    @property
    def has_floats(self) -> bool:
        return any(weights.type == "float" for weights in self._weights())

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.weight_scale" in checkpoint

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized:
        at, all_weights = f"{piece.module}.weight", self._weights()
        blocks = [weights.block_structure for weights in all_weights if weights.block_structure]
        blocks += [(1, weights.group_size) for weights in all_weights if weights.group_size and weights.group_size > 0]
        if checkpoint.stored_as(at) == "F8_E4M3":
            return read_fp8(checkpoint, piece, f"{at}_scale", blocks)

        if f"{at}_packed" in checkpoint:
            words = checkpoint.matrix_shape(f"{at}_packed")[1]
            bits = common.packed_bits(f"{at}_packed", words, piece.inputs)
            packed = checkpoint.read(f"{at}_packed", (piece.outputs, words), (piece.rows,), {"I32"})
            codes = common.unpack(packed, bits, piece.columns)
        else:
            bits, codes = 8, common.unsigned(checkpoint.read_weight(piece, {"I8"}))
        scales, width = common.read_grid(checkpoint, f"{at}_scale", piece, blocks)
        if f"{at}_g_idx" in checkpoint:
            groups = common.read_groups(checkpoint, f"{at}_g_idx", piece, scales.shape[1])
        else:
            groups = common.in_sequence(piece, width)
        # Every module of an asymmetric model must have zero points. In a mixed model, only the files can tell.
        has_zeros = f"{at}_zero_point" in checkpoint or not any(weights.symmetric for weights in all_weights)
        zeros = _read_zeros(checkpoint, piece, bits, scales.shape[1], blocks) if has_zeros else None
        return common.integers(bits, codes, scales, zeros, groups)

    def _weights(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]


def _read_zeros(
    checkpoint: Checkpoint, piece: Piece, bits: int, num_groups: int, blocks: list[tuple[int, int]]
) -> Tensor:
    name = f"{piece.module}.weight_zero_point"
    if checkpoint.stored_as(name) == "I32":
        words = checkpoint.read(name, (common.num_words(piece.outputs, bits), num_groups), (), {"I32"})
        return common.unpack(words.T, bits, piece.rows).T
    signed, _ = common.read_grid(checkpoint, name, piece, blocks, {"I8"})
    return common.unsigned(signed) - (128 - (1 << (bits - 1)))
