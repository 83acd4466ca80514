"""The model families, by the `model_type` in their config. Each is a function from a config to an `Architecture`."""

import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeAlias

import msgspec

from shoal_proto.errors import StartupError
from shoal_proto.model import ModelDescription
from shoal_proto.own_code import FAMILY_ENTRY_POINTS
from shoal_shard.architecture import Architecture
from shoal_shard.families.ernie import ernie, ernie_moe
from shoal_shard.families.gemma import gemma3, gemma3_text
from shoal_shard.families.granite import granite, granite_moe
from shoal_shard.families.llama import llama
from shoal_shard.families.mistral import mistral, mixtral
from shoal_shard.families.options import check_options_read
from shoal_shard.families.phi import phi3
from shoal_shard.families.qwen import qwen2, qwen3, qwen3_moe

Family: TypeAlias = Callable[[dict[str, Any]], Architecture]

FAMILIES: dict[str, Family] = {
    "ernie4_5": ernie,
    "ernie4_5_moe": ernie_moe,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "granite": granite,
    "granitemoe": granite_moe,
    "llama": llama,
    "mistral": mistral,
    "mixtral": mixtral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
}


def has_family(model: ModelDescription) -> bool:
    """Whether a family claims the model. It may still refuse one of the config's options."""
    return model.model_type in _registered() or (model.model_type in FAMILIES and not model.own_class)


def architecture_of(model: ModelDescription, own_family: str | None = None) -> Architecture:
    """`own_family` is --model-family. It wins over an entry point, which wins over a family of ours."""
    registered = _registered()
    if name := own_family or registered.get(model.model_type):
        family = _import_family(name)
    elif model.model_type in FAMILIES:
        family = FAMILIES[model.model_type]
    else:
        known = ", ".join(sorted(FAMILIES | registered))
        raise StartupError(f"Models of type {model.model_type!r} have no native family. These do: {known}.")
    try:
        architecture = family(model.config)
        if not name:
            check_options_read(family, model.config)
    except msgspec.ValidationError as error:
        raise StartupError(f"The model's config.json asks for what its family cannot do: {error}") from error
    if not isinstance(architecture, Architecture):
        raise StartupError(f"The model family {name} must return an Architecture, not {type(architecture).__name__}.")
    return architecture


def _registered() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=FAMILY_ENTRY_POINTS)}


def _import_family(name: str) -> Family:
    try:
        family = pkgutil.resolve_name(name)
    except (ValueError, ImportError, AttributeError) as error:
        raise StartupError(f"The model family {name!r} cannot be imported as module:name: {error}") from error
    if not callable(family):
        raise StartupError(f"The model family {name!r} is not a function. Name one, as module:name.")
    return family
