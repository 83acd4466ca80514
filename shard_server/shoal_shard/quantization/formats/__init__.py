"""The formats of quantized checkpoints, by the `quant_method` in their config. Each reads its own tensors."""

from typing import Any, Protocol

import msgspec

from shoal_kernels.quantized import Quantized
from shoal_proto.errors import StartupError
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.formats.awq import Awq
from shoal_shard.quantization.formats.bitsandbytes import BitsAndBytes
from shoal_shard.quantization.formats.compressed_tensors import CompressedTensors
from shoal_shard.quantization.formats.fp8 import Fp8
from shoal_shard.quantization.formats.gptq import Gptq
from shoal_shard.split import Piece


class Format(Protocol):
    """A `quantization_config`. Its fields' types admit only what `read` reads exactly."""

    @property
    def bits(self) -> int: ...

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        """Whether the module is quantized. The files decide, since each library has its own ways to name exceptions."""

    def read(self, checkpoint: Checkpoint, piece: Piece) -> Quantized: ...


FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
}


def has_fp8_weights(stored: Format) -> bool:
    return isinstance(stored, Fp8) or (isinstance(stored, CompressedTensors) and stored.has_floats)


def get_method_name(stored: Format) -> str:
    return next(method for method, format_type in FORMATS.items() if isinstance(stored, format_type))


def format_of(model_config: dict[str, Any]) -> Format | None:
    """None for an ordinary checkpoint."""
    # Early compressed-tensors files use the second name.
    config = model_config.get("quantization_config") or model_config.get("compression_config")
    if not (config := config or (model_config.get("text_config") or {}).get("quantization_config")):
        return None
    method = config.get("quant_method") if isinstance(config, dict) else config
    if not isinstance(method, str) or method not in FORMATS:
        raise StartupError(f"Checkpoints quantized by {method!r} are not supported. These are: {', '.join(FORMATS)}.")
    try:
        return msgspec.convert(config, FORMATS[method])
    except msgspec.ValidationError as error:
        raise StartupError(f"The {method} quantization_config asks for what shoal cannot do: {error}") from error
