"""Mistral, which has a sliding window, and Mixtral, which has experts too."""

from dataclasses import replace
from typing import Any

import msgspec

from shoal_shard.architecture import Architecture, Mixture, MixtureNames, MlpNames
from shoal_shard.families.common import Size, plain_decoder, read_window, stacked_experts


class _Experts(msgspec.Struct):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2


def mistral(raw_config: dict[str, Any]) -> Architecture:
    raw_config = {"num_key_value_heads": 8, "sliding_window": 4096} | raw_config
    return replace(plain_decoder(raw_config), window=read_window(raw_config))


def mixtral(raw_config: dict[str, Any]) -> Architecture:
    # A window applies to every layer: transformers does not read this model's layer_types.
    model = mistral(
        {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6} | raw_config | {"layer_types": None}
    )
    config = msgspec.convert(raw_config, _Experts)
    mixture = Mixture(
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=model.mlp_size,
        layers=frozenset(range(model.num_layers)),
        names=MixtureNames("block_sparse_moe.gate", MlpNames.under("block_sparse_moe.experts.{}", "w1", "w3", "w2")),
        stacked_names=MixtureNames("mlp.gate", stacked_experts("mlp")),
    )
    return replace(model, mixture=mixture)
