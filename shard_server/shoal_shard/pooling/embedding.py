"""From a text's hidden states to its vector, by the modules that sentence-transformers lists."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from shoal_proto.errors import StartupError
from shoal_proto.model import WEIGHTS_FILE
from shoal_proto.pooling import Mode, PoolingDescription, Stage, read_config
from shoal_shard.fallback.stored import explained
from shoal_shard.pooling.text import Body, Inputs, Text

Layer = Callable[[Tensor], Tensor]
_VECTOR = "sentence_embedding"


class _Dense(msgspec.Struct, forbid_unknown_fields=True):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: str = _VECTOR
    module_output_name: str = _VECTOR
    use_residual: bool = False


class _LayerNorm(msgspec.Struct):
    dimension: int


class Embedder:
    """Each text is pooled by itself, so that torch never sees the batch's shape."""

    def __init__(self, model: Any, description: PoolingDescription, folder: Path, device: torch.device) -> None:
        self.base = model.get_encoder() if model.config.is_encoder_decoder else model
        self.may_read_first_tokens = list(description.modes) == ["cls"] and description.pools_prompt
        self._inputs, self._modes = Inputs(self.base, device), description.modes
        self._layers = [_load_layer(stage, folder / stage.path, device) for stage in description.stages]

    def alone(self, text: Text) -> Tensor:
        return self._embed(self.base(**self._inputs([text.tokens], text.types))[0][0], text)

    def packed(self, body: Body, texts: Sequence[Text]) -> Tensor:
        return torch.stack(list(map(self._embed, body.states(texts), texts)))

    def from_first_tokens(self, body: Body, texts: Sequence[Text]) -> Tensor:
        return torch.stack(list(map(self._embed, body.first_states(texts), texts)))

    def _embed(self, states: Tensor, text: Text) -> Tensor:
        vector = torch.cat([_pool(mode, states.float(), text.num_unpooled) for mode in self._modes])
        for layer in self._layers:
            vector = layer(vector)
        return vector


def _pool(mode: Mode, states: Tensor, first: int) -> Tensor:
    states = states[first:]
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(dim=0)
        case "mean":
            return states.mean(dim=0)
        case "mean_sqrt_len_tokens":
            return states.sum(dim=0) / len(states) ** 0.5
        case "weightedmean":
            weights = torch.arange(first + 1, first + 1 + len(states), device=states.device)[:, None]
            return (states * weights).sum(dim=0) / weights.sum()


def _load_layer(stage: Stage, folder: Path, device: torch.device) -> Layer:
    if stage.kind == "Normalize":
        return partial(F.normalize, dim=0)
    if stage.kind == "LayerNorm":
        return _filled(
            folder, device, norm=nn.LayerNorm(read_config(folder / "config.json", _LayerNorm).dimension)
        ).norm

    dense = read_config(folder / "config.json", _Dense)
    package, _, name = dense.activation_function.rpartition(".")
    if not package.startswith("torch.nn") or name not in (*nn.modules.activation.__all__, "Identity"):
        raise StartupError(f"{folder} uses {dense.activation_function}, which is not one of torch's activations.")
    if dense.use_residual or {dense.module_input_name, dense.module_output_name} != {_VECTOR}:
        raise StartupError(f"{folder} is not a plain layer over the pooled vector, which is all that shoal can run.")
    linear = nn.Linear(dense.in_features, dense.out_features, dense.bias)
    return nn.Sequential(*_filled(folder, device, linear=linear, activation_function=getattr(nn, name)()).values())


def _filled(folder: Path, device: torch.device, **modules: nn.Module) -> Any:
    named = nn.ModuleDict(modules)
    with explained(f"Cannot load the weights in {folder}"):
        named.load_state_dict(load_file(folder / WEIGHTS_FILE))
    return named.to(device).eval()
