"""Checks that a built-in family reads every option that transformers declares for its model type."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shoal_proto.config_schema import read_config_schema
from shoal_proto.errors import StartupError
from shoal_shard.architecture import Architecture

_HARMLESS_OPTION = re.compile(
    # Training only.
    r"initializer_range|pretraining_tp|\w*(dropout|_pdrop)|output_router_logits|router_(aux_loss_coef|jitter_noise)"
    # Read by the router, or unused in a forward pass.
    r"|use_cache|\w+_token_(id|index)"
    # Of the multi-token prediction layers and the vision tower, which are not run.
    r"|num_mtp_layers|num_nextn_predict_layers|vision_config|mm_tokens_per_image"
)
# No type that a family can declare accepts this value.
_INVALID_VALUE = object()

_BuildArchitecture = Callable[[dict[str, Any]], Architecture]


def check_options_read(family: _BuildArchitecture, config: dict[str, Any]) -> None:
    """Raises StartupError for an option that differs from transformers' default and that `family` would ignore."""
    if names := list(_find_unread_options(family, config, config["model_type"])):
        raise StartupError(f"The model's config.json sets {', '.join(names)}, which its native family does not apply.")


def is_option_ignored(family: _BuildArchitecture, config: dict[str, Any], name: str) -> bool:
    """Whether the option may change the output, while an invalid value for it has no effect on `family`."""
    if _HARMLESS_OPTION.fullmatch(name):
        return False
    try:
        return family(config | {name: _INVALID_VALUE}) == family(config)
    except (msgspec.ValidationError, TypeError):
        return False


def _find_unread_options(family: _BuildArchitecture, config: dict[str, Any], model_type: str) -> Iterator[str]:
    schema = read_config_schema(model_type)
    for name, default in schema.defaults.items():
        if config.get(name, default) != default and is_option_ignored(family, config, schema.aliases.get(name, name)):
            yield name
    if isinstance(text_config := config.get("text_config"), dict) and "text_config" in schema.defaults:
        text_type = text_config.get("model_type", f"{model_type}_text")
        yield from _find_unread_options(lambda text: family(config | {"text_config": text}), text_config, text_type)
