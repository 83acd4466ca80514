"""bitsandbytes: NF4 and FP4 in blocks, whose scales may be quantized in turn, and int8 with a scale for each output."""

import math

import msgspec
import torch
from torch import Tensor

from shoal_kernels.quantized import Encoding, Quantized
from shoal_proto.errors import StartupError
from shoal_shard.checkpoint import FLOAT_DTYPES, Checkpoint
from shoal_shard.quantization.arrange import from_columns
from shoal_shard.quantization.formats import common
from shoal_shard.split import Piece

# A byte's first code is in its high half.
_LANES = [1, 0]


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: common.Size
    nested_blocksize: common.Size | None = None
    nested_offset: float = 0


class BitsAndBytes(msgspec.Struct):
    load_in_4bit: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.load_in_4bit else 8

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        # 4-bit codes may be stored as floats, so their scales give them away.
        return f"{module}.weight.absmax" in checkpoint or f"{module}.SCB" in checkpoint

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized:
        return _read_4bit(checkpoint, piece) if self.load_in_4bit else _read_8bit(checkpoint, piece)


def _read_8bit(checkpoint: Checkpoint, piece: Piece) -> Quantized:
    layout = f"{piece.module}.weight_format"
    if layout in checkpoint and checkpoint.read(layout, (), (), {"U8"}) != 0:
        raise StartupError(f"{layout} says that the weight is in a GPU's tiles. Only the layout by rows is supported.")
    codes = common.unsigned(checkpoint.read_weight(piece, {"I8"}))
    largest = checkpoint.read(f"{piece.module}.SCB", (piece.outputs,), (piece.rows, None))
    return common.integers(8, codes, largest.float() / 127, None, common.in_sequence(piece, piece.inputs))


def _read_4bit(checkpoint: Checkpoint, piece: Piece) -> Quantized:
    at = f"{piece.module}.weight"
    state = _read_state(checkpoint, at)
    packed = checkpoint.read(at, checkpoint.shape(at), (), {"U8", *FLOAT_DTYPES}).flatten().view(torch.uint8)
    if state.shape != (piece.outputs, piece.inputs) or len(packed) != piece.outputs * (piece.inputs / 2):
        raise StartupError(
            f"{at} holds {list(state.shape)} in {len(packed)} bytes, "
            f"but config.json implies {[piece.outputs, piece.inputs]}."
        )
    codes = common.unpack(packed.view(piece.outputs, -1)[piece.rows], 4, piece.columns, _LANES)

    # Blocks run on from one row into the next, unless their size divides a row's.
    group_size = math.gcd(piece.inputs, state.blocksize)
    starts = torch.arange(piece.rows.start * piece.inputs, piece.rows.stop * piece.inputs, group_size)
    scales = _read_scales(checkpoint, at, state)[starts // state.blocksize].view(len(codes), -1)
    table = checkpoint.read(f"{at}.quant_map", (16,), ()).to(torch.float32, copy=True)
    return from_columns(codes, common.in_sequence(piece, group_size), Encoding.TABLE4, scales, table=table)


def _read_state(checkpoint: Checkpoint, at: str) -> _State:
    fp4 = f"{at}.quant_state.bitsandbytes__fp4"
    name = fp4 if fp4 in checkpoint else f"{at}.quant_state.bitsandbytes__nf4"
    text = checkpoint.read(name, checkpoint.shape(name), (), {"U8"}).numpy().tobytes()
    try:
        return msgspec.json.decode(text, type=_State)
    except msgspec.DecodeError as error:
        raise StartupError(f"{name} cannot be read: {error}") from error


def _read_scales(checkpoint: Checkpoint, at: str, state: _State) -> Tensor:
    """One for each block."""
    count = math.ceil(math.prod(state.shape) / state.blocksize)
    if state.nested_blocksize is None:
        return checkpoint.read(f"{at}.absmax", (count,), ())
    codes = checkpoint.read(f"{at}.absmax", (count,), (), {"U8"})
    table = checkpoint.read(f"{at}.nested_quant_map", (256,), ())
    outer = checkpoint.read(f"{at}.nested_absmax", (math.ceil(count / state.nested_blocksize),), ())
    return table[codes.int()] * outer[torch.arange(count) // state.nested_blocksize] + state.nested_offset
