"""Random weights in a checkpoint's place, for `--load-format dummy`. They are sliced and packed as real ones are."""

import zlib
from collections.abc import Collection

import torch
from torch import Tensor

from shoal_proto.model import ModelDescription
from shoal_shard.checkpoint import Checkpoint

_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class DummyCheckpoint(Checkpoint):
    """Holds every tensor that is asked for. Its values depend on its name and the device, and not on the split."""

    def __init__(self, model: ModelDescription, device: torch.device) -> None:
        self._model, self._device = model, device

    def __contains__(self, name: str) -> bool:
        return True

    def dtype(self, apart: Collection[str] = ()) -> torch.dtype:
        config = self._model.config
        return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice | None, ...], dtypes: Collection[str] = ()
    ) -> Tensor:
        """Scaled so that each layer keeps the size of its input, and so has its say in the logits."""
        mean = float(len(shape) == 1 and name.endswith(".weight"))
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(shape, dtype=self.dtype(), device=self._device)
        # A random routing bias would send every token to the same experts.
        spread = 0 if name.endswith("_bias") else shape[-1] ** -0.5
        return whole.normal_(mean, spread, generator=generator)[part]
