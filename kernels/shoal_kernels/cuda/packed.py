"""Quantized weights on a card: how their codes are packed, and how a kernel unpacks them in registers.

A tensor core deals a row of weights out to four threads, two columns at a time. So a row is packed in runs of four
32-bit words, one for each of those threads, and no code has to change threads once its word is loaded.

Scales and zero points are float32, since a card cannot copy anything narrower ahead of its use.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shoal_kernels.quantized import Encoding, Quantized, Scheme

# Triton loads rows in wide pieces only if their length is a multiple of this.
ROW_UNIT_WORDS = 16
# Wider than any row, and a multiple of every tile's depth.
WHOLE_ROW = tl.constexpr(1 << 24)
# A whole number in the low bits of this float adds itself to it, which is far quicker than a conversion.
CARRIER, CARRIER_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def pack(weight: Quantized, device: torch.device) -> tuple[Tensor, Scheme]:
    """The weight's data on the device, and the scheme that goes with it."""
    scheme, columns = weight.scheme, weight.codes.shape[1]

    def copied(part: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
        return None if part is None else part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    if is_packed(scheme):
        data = _pack_words(weight.codes.to(device), 32 // scheme.encoding.bits)
    else:
        data = copied(weight.codes, torch.uint8).view(torch.float8_e4m3fn)
    return data, replace(
        scheme,
        group_size=WHOLE_ROW.value if scheme.group_size >= columns else scheme.group_size,
        scales=copied(scheme.scales),
        zeros=copied(scheme.zeros),
        table=copied(scheme.table),
        order=copied(scheme.order, torch.int32),
    )


def is_packed(scheme: Scheme | None) -> bool:
    """Whether a kernel unpacks the weights. Tensor cores read W8A8 weights as they are."""
    return scheme is not None and scheme.encoding is not Encoding.W8A8


def _pack_words(codes: Tensor, codes_per_word: int) -> Tensor:
    """Returns [outputs, words] in int32."""
    if padding := -codes.shape[1] % (ROW_UNIT_WORDS * codes_per_word):
        codes = F.pad(codes, (0, padding))
    pairs = codes.reshape(len(codes), -1, codes_per_word // 2, 4, 2).transpose(2, 3)
    as_bytes = pairs[..., 0] | pairs[..., 1] << 4 if codes_per_word == 8 else pairs
    return as_bytes.contiguous().view(len(codes), -1).view(torch.int32)


def arguments_of(scheme: Scheme | None) -> dict[str, object]:
    """What a kernel that reads weights takes, besides the weights."""
    if scheme is None:
        return {"scales": None, "zeros": None, "table": None, "num_groups": 0, "BITS": 0, "FLOAT": False, "GROUP": 0}
    tensors = {"scales": scheme.scales, "zeros": scheme.zeros, "table": scheme.table}
    bits = scheme.encoding.bits if is_packed(scheme) else 0
    constants = {"BITS": bits, "FLOAT": scheme.encoding is Encoding.FP8, "GROUP": scheme.group_size}
    return {**tensors, "num_groups": scheme.scales.shape[1], **constants}


@triton.jit
def hold_table(table):
    """Thread `i` of each warp gets entry `i % 16`, where the others can reach it faster than in any memory.

    It is made from tensors of one element, since a scalar would make Triton pass the weights through shared memory.
    """
    if INTERPRETED:
        held = table
    else:
        first = table + tl.zeros((1, 1, 1), tl.int32)
        held = tl.load(first)
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,f", [held], tl.int32, is_pure=True, pack=1)
        for entry in tl.static_range(1, 16):
            held = tl.where(lane % 16 == entry, tl.load(first + entry), held)
    return held


@triton.jit
def _look_up(held, codes):
    """Only the low four bits of a code count. The interpreter has no threads, and reads the table itself."""
    if INTERPRETED:
        values = tl.load(held + (codes & 15))
    else:
        values = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [held, codes], tl.float32, is_pure=True, pack=1
        )
    return values


@triton.jit
def load_weights(
    data,
    stride,
    scales,
    zeros,
    held_table,
    num_groups,
    rows,
    first,
    BITS: tl.constexpr,
    FLOAT: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """The weights of `rows`, dense or packed, in the DEPTH columns from `first`. Past a row's end they are finite."""
    PER_ITEM: tl.constexpr = 32 // BITS if BITS else 1
    places = tl.multiple_of(first // PER_ITEM, DEPTH // PER_ITEM) + tl.arange(0, DEPTH // PER_ITEM)[None, :]
    if RAGGED:
        weights = tl.load(data + rows[:, None] * stride + places, mask=places < stride, other=0.0)
    else:
        weights = tl.load(data + rows[:, None] * stride + places)
    if BITS:
        # The most columns that are sure to be in one group.
        ALIKE: tl.constexpr = min(GROUP & -GROUP, DEPTH)
        groups = tl.minimum((first + ALIKE * tl.arange(0, DEPTH // ALIKE)) // GROUP, num_groups - 1)
        groups = rows[:, None] * num_groups + groups[None, :]
        codes = _spread(weights, BITS).reshape(rows.shape[0], DEPTH // ALIKE, ALIKE)
        values = _decode(codes, zeros, groups, held_table, BITS, FLOAT)
        weights = (values * tl.load(scales + groups)[:, :, None]).reshape(rows.shape[0], DEPTH)
    return weights


@triton.jit
def _spread(words, BITS: tl.constexpr):
    """Each code in the low bits of a word: by row, run, pair within the word, thread, and column within the pair."""
    shifts = BITS * (2 * tl.arange(0, 16 // BITS)[:, None, None] + tl.arange(0, 2)[None, None, :])
    return words.reshape(words.shape[0], words.shape[1] // 4, 1, 4, 1) >> shifts[None, None, :, :, :]


@triton.jit
def _decode(codes, zeros, groups, held_table, BITS: tl.constexpr, FLOAT: tl.constexpr):
    if held_table is not None:
        values = _look_up(held_table, codes)
    elif FLOAT:
        # The sign, exponent and fraction go to their places in a float32, whose exponent has a larger bias.
        values = ((codes << 24 >> 4) & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = (codes & (2**BITS - 1) | CARRIER_BITS).to(tl.float32, bitcast=True)
        if zeros is None:
            values -= CARRIER + 128
        else:
            values -= CARRIER + tl.load(zeros + groups)[:, :, None]
    return values
