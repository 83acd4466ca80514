"""Qwen2 and 2.5, with biased queries, keys and values; Qwen3, which norms its heads instead; and Qwen3-MoE."""

from dataclasses import replace
from typing import Any

import msgspec

from shoal_shard.architecture import Architecture, Mixture, MixtureNames, Names
from shoal_shard.families.common import HEAD_NORMS, Size, plain_decoder, read_window, stacked_experts


class _Config(msgspec.Struct):
    attention_bias: bool = False
    use_sliding_window: bool = False
    # The layers from this one on have the window.
    max_window_layers: int = 28


class _Experts(msgspec.Struct):
    num_experts: Size = 128
    # transformers saves the count under this name.
    num_local_experts: Size | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def qwen2(raw_config: dict[str, Any]) -> Architecture:
    config = msgspec.convert(raw_config, _Config)
    model = replace(plain_decoder({"num_key_value_heads": 32} | raw_config), attention_bias=True)
    window = read_window({"sliding_window": 4096} | raw_config, lambda layer: layer >= config.max_window_layers)
    return replace(model, window=window if config.use_sliding_window else None)


def qwen3(raw_config: dict[str, Any]) -> Architecture:
    biased = msgspec.convert(raw_config, _Config).attention_bias
    model = qwen2({"head_dim": 128} | raw_config)
    return replace(model, attention_bias=biased, attention_output_bias=biased, names=Names(head_norms=HEAD_NORMS))


def qwen3_moe(raw_config: dict[str, Any]) -> Architecture:
    # Its window, where it has one, is in every layer.
    model = qwen3(
        {"head_dim": None, "num_key_value_heads": 4} | raw_config | {"max_window_layers": 0, "layer_types": None}
    )
    config = msgspec.convert(raw_config, _Experts)
    every_step = range(config.decoder_sparse_step - 1, model.num_layers, config.decoder_sparse_step)
    mixture = Mixture(
        num_experts=config.num_local_experts or config.num_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=frozenset(every_step).difference(config.mlp_only_layers or ()),
        normalize=config.norm_topk_prob,
        stacked_names=MixtureNames(expert=stacked_experts("mlp")),
    )
    return replace(model, mixture=mixture)
