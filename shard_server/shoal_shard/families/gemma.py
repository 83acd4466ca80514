"""Gemma 3's text model: a norm on each side of every block, and most layers in a window with angles of its own."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from shoal_shard.architecture import Architecture, Names
from shoal_shard.families.common import HEAD_NORMS, Size, read_window
from shoal_shard.families.llama import llama
from shoal_shard.rope import read_rope

# Published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_NAMES = Names(
    head_norms=HEAD_NORMS,
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_NAMES_WITH_VISION = replace(
    _NAMES,
    embedding="language_model.model.embed_tokens",
    final_norm="language_model.model.norm",
    head="language_model.lm_head",
    layer="language_model.model.layers.{}.",
)


class _WithVision(msgspec.Struct):
    text_config: dict[str, Any]
    tie_word_embeddings: bool = True


class _Config(msgspec.Struct):
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    # Every so many layers, one has no window.
    sliding_window_pattern: Size = 6
    rope_local_base_freq: float = 10_000
    # By the type of layer.
    rope_parameters: dict[str, dict[str, Any] | None] | None = None
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None


def gemma3_text(raw_config: dict[str, Any]) -> Architecture:
    raw_config, config = _DEFAULTS | raw_config, msgspec.convert(raw_config, _Config)
    ropes = config.rope_parameters or {}
    whole = (ropes.get("full_attention") or {}) | (raw_config.get("rope_scaling") or {})
    local = {"rope_theta": config.rope_local_base_freq} | (ropes.get("sliding_attention") or {})
    model = llama(raw_config | {"hidden_act": config.hidden_activation, "rope_scaling": whole, "rope_parameters": None})
    local_rope = read_rope(raw_config | {"rope_scaling": local})
    return replace(
        model,
        window=read_window(raw_config, lambda layer: (layer + 1) % config.sliding_window_pattern > 0, local_rope),
        norm_offset=1,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=model.hidden_size**0.5,
        names=_NAMES,
    )


def gemma3(raw_config: dict[str, Any]) -> Architecture:
    """From 4B up, the files hold a vision tower too, which is left unread."""
    config = msgspec.convert(raw_config, _WithVision)
    model = gemma3_text(config.text_config | {"tie_word_embeddings": config.tie_word_embeddings})
    return replace(model, names=_NAMES_WITH_VISION)
