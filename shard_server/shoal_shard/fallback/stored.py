"""A model's folder, opened with transformers' classes: its modules, its tensors, and the form that each will take."""

import copy
import logging
import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from shoal_proto.errors import StartupError
from shoal_proto.own_code import check_own_code
from shoal_shard.fallback.awq_scales import apply_activation_scales, list_scale_names
from shoal_shard.fallback.layers import layers_of, name_of
from shoal_shard.fallback.matrices import Matrices, find_matrices
from shoal_shard.fallback.sharding import read_styles
from shoal_shard.fallback.tensors import ModuleTensors
from shoal_shard.quantization.formats.awq import Awq
from shoal_shard.quantization.plan import Module, Plan
from shoal_shard.stored import ModelFiles, Tie

log = logging.getLogger(__name__)
_LAYER_INDEX = re.compile(r"\.\d+\.")
# Read by every later token: see `Module.sensitive`.
_KEY_OR_VALUE = re.compile(r"\.(k_proj|v_proj|key|value)$")
_TRUST = "--trust-remote-code"
_ROUTER = re.compile(r"\.(gate|router|router\.layer|shared_expert_gate)$")


class StoredModules:
    implementation = "transformers"

    def __init__(self, files: ModelFiles, loaders: Sequence[Any], without: Collection[str] = ()) -> None:
        """Takes the first of transformers' auto classes that knows the model. `without` names submodules to drop."""
        self.files, self._without = files, without
        with explained(f"transformers cannot build this {files.description.model_type} model"):
            self._loader, self.config = _choose_loader(files, loaders)
            # With no weights, to look at.
            self.skeleton = skeleton = self._new_skeleton("eager")
            self.matrices = matrices = find_matrices(skeleton)
        self.styles = read_styles(skeleton, matrices, files.settings.num_shards)
        self.has_experts, heads = bool(matrices.banks), files.description.num_heads
        self.query_group = heads // (getattr(self.config.get_text_config(), "num_key_value_heads", None) or heads)

        self._is_awq, checkpoint = isinstance(files.format, Awq), files.checkpoint
        if not files.is_dummy:
            checkpoint = ModuleTensors(
                checkpoint, skeleton, matrices, list_scale_names(skeleton) if self._is_awq else ()
            )
        stated = [Tie(*names) for names in getattr(skeleton, "all_tied_weights_keys", {}).items()]
        ties = stated if files.is_dummy else filter(None, (tie.as_stored(checkpoint, files.format) for tie in stated))
        self._source_of = dict(ties)
        self.plan = Plan(files.settings, _planned(skeleton, matrices, self._source_of), checkpoint, files.format)

    def model_bytes(self, dtype: torch.dtype) -> int:
        """Each shard holds all that is not a matrix, in float32."""
        matrices = self.matrices.parameter_names
        rest = sum(each.nbytes for name, each in self.skeleton.named_parameters() if name not in matrices)
        return self.plan.model_bytes(dtype) + rest * self.files.settings.num_shards

    def owner_of(self, module: str) -> str:
        """The module whose weight this one uses."""
        return self._source_of.get(f"{module}.weight", module).removesuffix(".weight")

    def build(self, attention: str) -> PreTrainedModel:
        """Filled in float32, but for its matrices. Those are NaN, so that code which reads one directly shows."""
        model, checkpoint, device = self._new_skeleton(attention), self.plan.checkpoint, self.files.device
        nan, filled, is_real = torch.full((), math.nan, device=device), {}, not self.files.is_dummy
        for name, empty in model.state_dict(keep_vars=True).items():
            if name in self.matrices.parameter_names:
                filled[name] = nan.expand(empty.shape)
            elif isinstance(empty, nn.Parameter) or (is_real and name in checkpoint):
                kinds = [[str(checkpoint.stored_as(name))]] if is_real and not empty.is_floating_point() else []
                stored = checkpoint.read(self._source_of.get(name, name), tuple(empty.shape), (), *kinds)
                filled[name] = stored.to(device, empty.dtype, copy=True)
        model.load_state_dict(filled, strict=False, assign=True)
        if self._is_awq:
            apply_activation_scales(model, checkpoint, device)
        return model.to(device)

    def _new_skeleton(self, attention: str) -> PreTrainedModel:
        """Its parameters are on the meta device. Its buffers are real, since only their modules can compute them."""
        with register_module_parameter_registration_hook(_on_meta), no_init_weights():
            model = self._loader.from_config(
                copy.deepcopy(self.config),
                trust_remote_code=self.files.settings.trust_remote_code,
                dtype=torch.float32,
                attn_implementation=attention,
                experts_implementation="eager",
            )
        for name in self._without:
            if getattr(model, name, None) is not None:
                setattr(model, name, None)
        return model.eval().requires_grad_(False)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """A model's code can fail in any way."""
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise StartupError(f"{failure}: {type(error).__name__}: {error}") from error


def _choose_loader(files: ModelFiles, loaders: Sequence[Any]) -> tuple[Any, PreTrainedConfig]:
    kind, trusted = files.description.model_type, files.settings.trust_remote_code
    own_classes = files.description.config.get("auto_map", {})
    check_own_code(files.description, files.settings)
    if trusted or kind in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trusted, local_files_only=True)
        for loader in loaders:
            if (trusted and loader.__name__ in own_classes) or type(config) in loader._model_mapping:
                if own_classes and not trusted:
                    log.warning("Using transformers' %s code. The model's own may differ, and needs %s.", kind, _TRUST)
                return loader, config
    names = " or ".join(loader.__name__ for loader in loaders)
    remedy = f" If you trust the Python code that comes with it, pass {_TRUST}." if own_classes and not trusted else ""
    raise StartupError(f"transformers has no {names} for models of type {kind!r}.{remedy}")


def _on_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def _planned(model: PreTrainedModel, matrices: Matrices, ties: dict[str, str]) -> Iterator[Module]:
    text_prefix = name_of(layers_of(model), model) or ""
    twins = {source.removesuffix(".weight"): target.removesuffix(".weight") for target, source in ties.items()}
    for bank in matrices.banks.values():
        for gate, up, _ in map(bank.pieces, range(bank.count)):
            twins |= {gate.module: up.module, up.module: gate.module}
    for piece in matrices.all_pieces():
        name = piece.module
        if f"{name}.weight" not in ties:
            in_layer = name.startswith(text_prefix) and bool(_LAYER_INDEX.search(name))
            sensitive = not in_layer or bool(_KEY_OR_VALUE.search(name))
            size, routes = piece.outputs * piece.inputs, bool(_ROUTER.search(name))
            yield Module(name, size, sensitive=sensitive, twin=twins.get(name), routes=routes, in_layer=in_layer)
    for name, module in model.named_modules():
        if _ROUTER.search(name) and name not in matrices.pieces and hasattr(module, "weight"):
            yield Module(name, module.get_parameter("weight").numel(), routes=True)
