"""What several formats share: codes packed in words, integers with zero points, and grids of scales."""

import math
from collections.abc import Collection
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from shoal_kernels.quantized import Encoding, Quantized
from shoal_proto.errors import StartupError
from shoal_shard.checkpoint import FLOAT_DTYPES, Checkpoint
from shoal_shard.quantization.arrange import from_columns
from shoal_shard.split import Piece

Size = Annotated[int, Meta(ge=1)]

WORD_BITS = 32
_SIGNED_INT4 = torch.arange(-8.0, 8.0)


def unpack(words: Tensor, bits: int, part: slice, lanes: list[int] | None = None) -> Tensor:
    """A range of the codes that each row's words hold, a byte for each, from a word's low bits to its high ones.

    In a format with another order, a word's code `i` is in its lane `lanes[i]`.
    """
    per_word = words.itemsize * 8 // bits
    first = part.start // per_word
    needed = words[:, first : math.ceil(part.stop / per_word)]
    codes = needed.new_empty(needed.shape).copy_(needed).view(torch.uint8)
    if bits == 4:
        pairs = codes.short()
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    if lanes:
        codes = torch.stack([codes[:, lane::per_word] for lane in lanes], dim=2).flatten(1)
    return codes[:, part.start - first * per_word : part.stop - first * per_word]


def num_words(count: int, bits: int) -> int:
    return math.ceil(count * bits / WORD_BITS)


def packed_bits(name: str, words: int, count: int) -> int:
    """The bits of each of `count` codes in so many words. A config may set them module by module."""
    for bits in (4, 8):
        if words == num_words(count, bits):
            return bits
    raise StartupError(f"{name} packs {count} codes in {words} words, so they have neither 4 nor 8 bits.")


def in_sequence(piece: Piece, group_size: int) -> Tensor:
    """The group of each of a piece's columns, where groups are runs of inputs."""
    return torch.arange(piece.columns.start, piece.columns.stop) // group_size


def even_groups(piece: Piece, group_size: int) -> tuple[int, Tensor]:
    """The number of groups in a row, and `in_sequence`. A size of -1 is the whole row."""
    group_size = group_size if group_size > 0 else piece.inputs
    return math.ceil(piece.inputs / group_size), in_sequence(piece, group_size)


def read_groups(checkpoint: Checkpoint, name: str, piece: Piece, num_groups: int) -> Tensor:
    """The group of each of a piece's columns, from a table. Activation order scatters a group over the inputs."""
    groups = checkpoint.read(name, (piece.inputs,), (piece.columns,), {"I32", "I64"})
    if groups.min() < 0 or groups.max() >= num_groups:
        raise StartupError(f"{name} names a group outside the {num_groups} that have scales.")
    return groups


def read_grid(
    checkpoint: Checkpoint,
    name: str,
    piece: Piece,
    blocks: Collection[tuple[int, int]],
    dtypes: Collection[str] = (*FLOAT_DTYPES, "F8_E8M0"),
) -> tuple[Tensor, int]:
    """A value for the tensor, for each output or for each block, as [the piece's rows, groups]; and the group size."""
    shape = checkpoint.shape(name)
    grid = checkpoint.read(name, shape, (), dtypes)
    grid = grid.reshape(-1, 1) if grid.dim() < 2 else grid
    # A block that is larger than the matrix is the same as one that fits it.
    fitting = {
        (min(height, piece.outputs), min(width, piece.inputs))
        for height, width in [(piece.outputs, piece.inputs), (1, piece.inputs), *blocks]
        if grid.shape == (math.ceil(piece.outputs / height), math.ceil(piece.inputs / width))
    }
    if len(fitting) != 1:
        raise StartupError(f"{name} has the shape {list(shape)}, which does not fit one block size of config.json.")
    height, width = fitting.pop()
    grid = grid.float() if grid.dtype == torch.float8_e8m0fnu else grid
    return grid[torch.arange(piece.rows.start, piece.rows.stop) // height], width


def integers(bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Quantized:
    """Unsigned codes less zero points. Where those are all the middle code, a faster layout leaves them out."""
    if zeros is not None and (zeros != 1 << (bits - 1)).any():
        return from_columns(codes, groups, Encoding.INT4 if bits == 4 else Encoding.INT8, scales, zeros=zeros)
    if bits == 4:
        return from_columns(codes, groups, Encoding.TABLE4, scales, table=_SIGNED_INT4)
    return from_columns(codes, groups, Encoding.INT8, scales)


def unsigned(signed: Tensor) -> Tensor:
    """int8 values as the codes that stand for them."""
    return signed.view(torch.uint8) ^ 128
