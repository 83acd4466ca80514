"""Phi-3 and the Phi-4 models that share its layout: fused projections, and rotary that may turn part of each head."""

from dataclasses import replace
from typing import Any

from shoal_shard.architecture import Architecture, MlpNames, Names
from shoal_shard.families.common import plain_decoder, read_window
from shoal_shard.rope import read_rope

_QKV = "self_attn.qkv_proj"
_NAMES = Names(query=_QKV, key=_QKV, value=_QKV, mlp=MlpNames.under("mlp", "gate_up_proj", "gate_up_proj"))


def phi3(raw_config: dict[str, Any]) -> Architecture:
    raw_config = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | raw_config
    # A window applies to every layer: transformers does not read this model's layer_types.
    raw_config |= {"layer_types": None}
    # Early releases called longrope by these names.
    rope = read_rope(raw_config, may_be_partial=True, aliases={"su": "longrope", "yarn": "longrope"})
    return replace(plain_decoder(raw_config, rope), window=read_window(raw_config), names=_NAMES)
