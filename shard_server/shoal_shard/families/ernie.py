"""ERNIE 4.5, whose rotary turns neighbours, and its MoE: shared experts, a routing bias and leading dense layers."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from shoal_kernels.backend import MIN_ROUTED_WEIGHT
from shoal_shard.architecture import Architecture, Mixture, MixtureNames
from shoal_shard.families.common import Size, plain_decoder, stacked_experts

_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": True,
}
_BIAS = "moe_statics.e_score_correction_bias"


class _Config(msgspec.Struct):
    use_bias: bool = False


class _Experts(msgspec.Struct):
    moe_num_experts: Size = 64
    moe_k: Size = 6
    moe_intermediate_size: Size = 1536
    moe_num_shared_experts: Annotated[int, msgspec.Meta(ge=0)] = 2
    moe_layer_start_index: int = 1
    # Inclusive, and -1 is the last layer.
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1
    # In this model it also gives the output head a bias.
    use_bias: Literal[False] = False
    moe_norm_min: Annotated[float, msgspec.Meta(ge=MIN_ROUTED_WEIGHT, le=MIN_ROUTED_WEIGHT)] = MIN_ROUTED_WEIGHT


def ernie(raw_config: dict[str, Any]) -> Architecture:
    model, biased = plain_decoder(_DEFAULTS | raw_config), msgspec.convert(raw_config, _Config).use_bias
    return replace(model, attention_bias=biased, attention_output_bias=biased, mlp_bias=biased, rotates_neighbours=True)


def ernie_moe(raw_config: dict[str, Any]) -> Architecture:
    model = ernie({"num_key_value_heads": 4, "head_dim": None} | raw_config)
    config = msgspec.convert(raw_config, _Experts)
    last = model.num_layers - 1 if config.moe_layer_end_index == -1 else config.moe_layer_end_index
    layers = range(config.moe_layer_start_index, last + 1)
    mixture = Mixture(
        num_experts=config.moe_num_experts,
        num_chosen=config.moe_k,
        width=config.moe_intermediate_size,
        layers=frozenset(layer for layer in layers if (layer + 1) % config.moe_layer_interval == 0),
        shared_width=config.moe_num_shared_experts * config.moe_intermediate_size,
        names=MixtureNames(routing_bias=f"mlp.{_BIAS}"),
        stacked_names=MixtureNames(expert=stacked_experts("mlp"), routing_bias=f"mlp.gate.{_BIAS}"),
    )
    return replace(model, mixture=mixture)
