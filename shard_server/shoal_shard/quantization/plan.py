"""Decides the form of each of a model's matrices, from the flags and the checkpoint, and reads it in that form."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal_kernels.quantized import FP8_GROUP_UNIT, Encoding, Quantized
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.arrange import from_columns, supports_w8a8
from shoal_shard.quantization.formats import Format, get_method_name, has_fp8_weights
from shoal_shard.quantization.rounding import INT4_GROUP_SIZE, INT8_GROUP_SIZE, round_to_fp8, to_int4, to_int8
from shoal_shard.split import Piece

log = logging.getLogger(__name__)

OWN_FORMS = {"int4": 4, "int8": 8}
# The bits of the nearest form to each of TGI's.
TGI_FORMS = {
    **dict.fromkeys(["awq", "bitsandbytes-fp4", "bitsandbytes-nf4", "exl2", "gptq", "marlin"], 4),
    **dict.fromkeys(["bitsandbytes", "compressed-tensors", "eetq", "fp8"], 8),
}
# What scales and zero points add to each weight, at most, in groups of 64 or more.
_SCALE_BITS = 0.5


@dataclass(frozen=True)
class Norm:
    name: str
    # Added to its stored weights.
    offset: float


@dataclass(frozen=True)
class Module:
    name: str
    size: int
    # The RMS norm that scales its inputs.
    norm: Norm | None = None
    # Its errors move the logits most, for its size, so it never gets fewer than 8 bits.
    sensitive: bool = False
    # --quantize-ignore may name this instead, with the same effect.
    twin: str | None = None
    # A router's errors change which experts run, so it keeps the form and the precision that it is stored in.
    routes: bool = False
    # In a text layer, unlike the embedding, the LM head and a vision tower. --activation-dtype applies only there.
    in_layer: bool = True


class Plan:
    def __init__(
        self, settings: Settings, modules: Iterable[Module], checkpoint: Checkpoint, stored: Format | None
    ) -> None:
        self.checkpoint, self._format, self._modules = checkpoint, stored, _by_name(modules)
        self._asked = asked = settings.quantize or ""
        # On a quantized checkpoint, TGI's names only say what it is.
        self._bits = OWN_FORMS.get(asked) or (None if stored else TGI_FORMS.get(asked))
        fp8_activations = settings.activation_dtype == "fp8"
        if settings.quantize_ignore and not (self._bits or fp8_activations):
            raise StartupError(
                "--quantize-ignore has no effect without --quantize int8, --quantize int4 or --activation-dtype fp8."
            )

        ignored = _matching(settings.quantize_ignore, list(self._modules.values()))
        self._stored = {name: stored.bits for name in self._modules if stored and stored.holds(checkpoint, name)}
        eligible = [module for name, module in self._modules.items() if name not in ignored and not module.routes]
        self._w8a8 = {module.name for module in eligible if fp8_activations and module.in_layer}
        self._rounded = {
            module.name: bits
            for module in eligible
            if module.name not in self._stored and (bits := self._choose_bits(module))
        }
        self._logged_weight_only = False
        if fp8_activations:
            self._check_fp8_activations()

    @property
    def module_names(self) -> Iterable[str]:
        return self._modules.keys()

    @property
    def bits(self) -> int | None:
        """Of the narrowest weights. None if all are dense."""
        return min((self._stored | self._rounded).values(), default=None)

    @property
    def group_size(self) -> int:
        """A cut at a multiple of this is inside no group, unless a checkpoint's groups are unusually large."""
        return INT8_GROUP_SIZE if self.bits else 1

    def stored_dtype(self) -> torch.dtype:
        """What `--dtype auto` means."""
        return self.checkpoint.dtype(apart={name for name, module in self._modules.items() if module.routes})

    def model_bytes(self, dtype: torch.dtype) -> int:
        """An estimate, over all shards."""
        bits = {name: bits + _SCALE_BITS for name, bits in (self._stored | self._rounded).items()}
        return int(sum(module.size * bits.get(name, 8 * dtype.itemsize) for name, module in self._modules.items()) / 8)

    def describe(self) -> str:
        """For the log."""
        sentences = []
        if self._stored:
            sentences.append(
                f"The checkpoint holds {len(self._stored)} quantized matrices, which are served as they are."
            )
        if self._bits and self._asked in TGI_FORMS:
            sentences.append(f"--quantize {self._asked} selects the nearest form, which is int{self._bits}.")
        if self._w8a8:
            sentences.append(
                f"--activation-dtype fp8 applies to {len(self._w8a8)} matrices, "
                f"of which {len(self._w8a8 & self._rounded.keys())} are converted to fp8 at load."
            )
        if self._bits:
            widths = [bits for name, bits in self._rounded.items() if name not in self._w8a8]
            sentences.append(f"Quantizing {widths.count(4)} matrices to 4 bits and {widths.count(8)} to 8 bits.")
        num_dense = len(self._modules) - len(self._stored) - len(self._rounded)
        return " ".join([*sentences, f"Dense matrices: {num_dense}."])

    def read(self, piece: Piece, device: torch.device) -> Tensor | Quantized:
        if self._format and piece.module in self._stored:
            weight = self._format.read(self.checkpoint, piece)
        elif piece.module in self._w8a8:
            weight = self._convert_to_fp8(piece, device)
        elif piece.module in self._rounded:
            weight = self._round(piece, self._rounded[piece.module], device)
        else:
            return self.checkpoint.read_weight(piece)
        return self._enable_fp8_activations(weight, piece) if piece.module in self._w8a8 else weight

    def _choose_bits(self, module: Module) -> int | None:
        """For a module that is stored dense."""
        return 8 if module.name in self._w8a8 or (self._bits and module.sensitive) else self._bits

    def _check_fp8_activations(self) -> None:
        if self._format and not has_fp8_weights(self._format):
            raise StartupError(
                f"--activation-dtype fp8 needs fp8 weights, but this {get_method_name(self._format)} checkpoint has "
                f"{self._format.bits}-bit weights in another encoding. Use an unquantized or fp8 checkpoint, "
                "or omit --activation-dtype."
            )
        if self._bits == 4:
            raise StartupError(
                f"--activation-dtype fp8 needs fp8 weights, but --quantize {self._asked} selects 4-bit weights. "
                "Omit one of the two flags."
            )
        if not self._w8a8:
            raise StartupError(
                "--activation-dtype fp8 applies to no matrix of this model. Omit it, or narrow --quantize-ignore."
            )

    def _convert_to_fp8(self, piece: Piece, device: torch.device) -> Quantized:
        """Rounds whole rows even where the piece has only some columns, so that codes do not depend on the split."""
        whole = round_to_fp8(self.checkpoint.read_weight(replace(piece, columns=slice(0, piece.inputs))).to(device))
        codes = whole.codes[:, piece.columns]
        return from_columns(codes, torch.zeros(codes.shape[1], dtype=torch.long), Encoding.FP8, whole.scheme.scales)

    def _enable_fp8_activations(self, weight: Quantized, piece: Piece) -> Quantized:
        """Returns `weight` unchanged if its layout does not allow W8A8."""
        if supports_w8a8(weight):
            return replace(weight, scheme=replace(weight.scheme, encoding=Encoding.W8A8))
        if not self._logged_weight_only:
            self._logged_weight_only = True
            log.warning(
                "%s and matrices with the same layout stay weight-only: --activation-dtype fp8 needs fp8 weights with "
                "one scale for each row or each multiple of %d columns, and this shard has %s with a group size of %d.",
                *(piece.module, FP8_GROUP_UNIT, weight.scheme.encoding.value, weight.scheme.group_size),
            )
        return weight

    def _round(self, piece: Piece, bits: int, device: torch.device) -> Quantized:
        """Rounds whole groups even where the piece ends inside one, so that codes do not depend on the split."""
        size, start, stop = INT4_GROUP_SIZE if bits == 4 else INT8_GROUP_SIZE, piece.columns.start, piece.columns.stop
        around = slice(start - start % size, min(piece.inputs, math.ceil(stop / size) * size))
        weight = self.checkpoint.read_weight(replace(piece, columns=around)).to(device)
        if bits == 8:
            whole = to_int8(weight, size)
        elif norm := self._modules[piece.module].norm:
            gains = self.checkpoint.read(f"{norm.name}.weight", (piece.inputs,), (around,)).float() + norm.offset
            whole = to_int4(weight, gains.square(), size)
        else:
            whole = to_int4(weight, None, size)
        own, scheme = slice(start - around.start, stop - around.start), whole.scheme
        groups = torch.arange(own.start, own.stop) // size
        return from_columns(whole.codes[:, own], groups, scheme.encoding, scheme.scales, table=scheme.table)


def _by_name(parts: Iterable[Module]) -> dict[str, Module]:
    modules: dict[str, Module] = {}
    for part in parts:
        if above := modules.get(part.name):
            part = replace(above, size=above.size + part.size, sensitive=above.sensitive or part.sensitive)
        modules[part.name] = part
    return modules


def _matching(patterns: Sequence[str], modules: Sequence[Module]) -> set[str]:
    examples = f"Modules have names such as {', '.join(module.name for module in [*modules[:8], modules[-1]])}."
    matched: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise StartupError(
                f"--quantize-ignore {pattern!r} is not a regular expression: {error}. {examples}"
            ) from error
        found = {module.name for module in modules if search(module.name) or (module.twin and search(module.twin))}
        if not found:
            raise StartupError(f"--quantize-ignore {pattern!r} matches no module. {examples}")
        matched |= found
    return matched
