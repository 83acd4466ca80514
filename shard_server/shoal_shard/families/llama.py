"""Llama, and the models that share its layout, such as SmolLM2."""

from dataclasses import replace
from typing import Any

import msgspec

from shoal_shard.architecture import Architecture
from shoal_shard.families.common import plain_decoder


class _Config(msgspec.Struct):
    attention_bias: bool = False
    mlp_bias: bool = False


def llama(raw_config: dict[str, Any]) -> Architecture:
    config = msgspec.convert(raw_config, _Config)
    return replace(
        plain_decoder(raw_config),
        attention_bias=config.attention_bias,
        attention_output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
