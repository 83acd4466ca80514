"""Granite, which is Llama with four multipliers, and Granite MoE."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from shoal_shard.architecture import Architecture, Mixture, MixtureNames, MlpNames
from shoal_shard.families.common import Size, stacked_experts
from shoal_shard.families.llama import llama

_Factor = Annotated[float, msgspec.Meta(gt=0)]
_EXPERT = MlpNames.under("block_sparse_moe", "input_linear.{}", "input_linear.{}", "output_linear.{}")


class _Config(msgspec.Struct):
    attention_multiplier: _Factor = 1
    embedding_multiplier: _Factor = 1
    residual_multiplier: _Factor = 1
    logits_scaling: _Factor = 1


class _Experts(msgspec.Struct):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2


def granite(raw_config: dict[str, Any]) -> Architecture:
    config = msgspec.convert(raw_config, _Config)
    return replace(
        llama(raw_config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_moe(raw_config: dict[str, Any]) -> Architecture:
    model, config = granite(raw_config), msgspec.convert(raw_config, _Experts)
    mixture = Mixture(
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=model.mlp_size,
        layers=frozenset(range(model.num_layers)),
        names=MixtureNames("block_sparse_moe.router.layer", _EXPERT),
        stacked_names=MixtureNames("block_sparse_moe.router", stacked_experts("block_sparse_moe")),
    )
    return replace(model, mixture=mixture)
