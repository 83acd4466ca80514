"""Rotary position angles. Scaling is fixed at start-up, so a token's angles never depend on its sequence's length."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_proto.errors import StartupError

log = logging.getLogger(__name__)


class Rope(msgspec.Struct, frozen=True):
    """The rotary settings, under the names that config.json gives them."""

    rope_type: str = "default"
    rope_theta: float = 10_000
    partial_rotary_factor: float = 1
    factor: float = 1
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()


class _Layout(msgspec.Struct):
    max_position_embeddings: int
    original_max_position_embeddings: int | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def read_rope(config: dict[str, Any], may_be_partial: bool = False, aliases: Mapping[str, str] = {}) -> Rope:
    """Older configs keep the base at the top level, and the rest in `rope_scaling`; newer ones in `rope_parameters`."""
    layout = msgspec.convert(config, _Layout)
    nested, context = layout.rope_scaling or layout.rope_parameters or {}, layout.max_position_embeddings
    if layer_types := [key for key, value in nested.items() if isinstance(value, dict)]:
        raise StartupError(f"This family does not support separate rope_parameters for {', '.join(layer_types)}.")
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    given = {key: value for part in (top_level, nested) for key, value in part.items() if value is not None}
    rope = msgspec.convert({"rope_type": nested.get("type", "default")} | given, Rope)
    trained = layout.original_max_position_embeddings or rope.original_max_position_embeddings or context
    rope = msgspec.structs.replace(
        rope,
        rope_type=aliases.get(rope.rope_type, rope.rope_type),
        original_max_position_embeddings=trained,
        factor=rope.factor if "factor" in given else context / trained,
    )
    if rope.rope_type not in _SCALINGS:
        raise StartupError(f"The rope scaling {rope.rope_type!r} is not supported. These are: {', '.join(_SCALINGS)}.")
    if rope.partial_rotary_factor != 1 and not may_be_partial:
        raise StartupError("This family does not support a partial_rotary_factor other than 1.")
    return rope


def rope_angles(rope: Rope, head_size: int, num_positions: int) -> Tensor:
    """[positions, head size]: cosines, then sines. In float32 throughout, as the models were trained.

    Pairs that rotary leaves alone come last, and turn by nothing.
    """
    size = _rotated_size(rope, head_size)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, size, 2).float() / size)
    frequencies, gain = _SCALINGS[rope.rope_type](rope, frequencies, num_positions)
    turns, still = torch.outer(torch.arange(num_positions).float(), frequencies), (0, (head_size - size) // 2)
    return torch.cat([F.pad(turns.cos() * gain, still, value=1), F.pad(turns.sin() * gain, still)], dim=1)


def head_order(rope: Rope, head_size: int, rotates_neighbours: bool) -> list[int]:
    """A head's dimensions as the kernels and `rope_angles` pair them: each in the first half with one in the second."""
    size = _rotated_size(rope, head_size)
    turned, still = list(range(size)), list(range(size, head_size))
    first, second = (turned[::2], turned[1::2]) if rotates_neighbours else (turned[: size // 2], turned[size // 2 :])
    return first + still[::2] + second + still[1::2]


def _rotated_size(rope: Rope, head_size: int) -> int:
    size = int(head_size * rope.partial_rotary_factor)
    if size % 2 or head_size % 2 or not 0 < size <= head_size:
        raise StartupError(f"Rotary cannot turn {size} of a head's {head_size} dimensions in pairs.")
    return size


def _slowed(rope: Rope, frequencies: Tensor, how_far: Tensor) -> Tensor:
    """`how_far` is from 0, for not at all, to 1, for by the whole factor."""
    return frequencies * (1 - how_far) + frequencies / rope.factor * how_far


def _llama3(rope: Rope, frequencies: Tensor, num_positions: int) -> tuple[Tensor, float]:
    turns_in_training = rope.original_max_position_embeddings * frequencies / math.tau
    kept = (turns_in_training - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return _slowed(rope, frequencies, 1 - kept.clamp(0, 1)), 1


def _yarn(rope: Rope, frequencies: Tensor, num_positions: int) -> tuple[Tensor, float]:
    def index_with(turns_in_training: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns_in_training
        return len(frequencies) * math.log(wavelength / math.tau, rope.rope_theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope.factor, 1))

    low, high = index_with(rope.beta_fast), index_with(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    stretched = ((torch.arange(len(frequencies)) - low) / max(high - low, 0.001)).clamp(0, 1)
    usual_gain = gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
    return _slowed(rope, frequencies, stretched), rope.attention_factor or usual_gain


def _longrope(rope: Rope, frequencies: Tensor, num_positions: int) -> tuple[Tensor, float]:
    trained = rope.original_max_position_embeddings
    factors = rope.long_factor if num_positions > trained else rope.short_factor
    if len(factors) != len(frequencies):
        raise StartupError(f"The rope scaling 'longrope' needs {len(frequencies)} short and long factors.")
    if num_positions > trained:
        log.warning("The context is over %d tokens, so short requests too use the model's long rope factors.", trained)
    usual_gain = math.sqrt(1 + math.log(max(rope.factor, 1), trained))
    return frequencies / torch.tensor(factors), rope.attention_factor or usual_gain


# Each gives the frequencies for a context of so many positions, and a gain for the cosines and sines.
_SCALINGS: dict[str, Callable[[Rope, Tensor, int], tuple[Tensor, float]]] = {
    "default": lambda rope, frequencies, num_positions: (frequencies, 1),
    "linear": lambda rope, frequencies, num_positions: (frequencies / rope.factor, 1),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
