"""What most families' configs share."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from shoal_kernels.backend import Epilogue
from shoal_shard.architecture import Architecture, MlpNames, Window
from shoal_shard.rope import Rope, read_rope

Size = Annotated[int, msgspec.Meta(ge=1)]
HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"


class _Decoder(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    is_causal: Literal[True] | None = None
    # Overrides of other options for single layers.
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None


class _Windows(msgspec.Struct):
    num_hidden_layers: int
    sliding_window: Size | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each layer")


def plain_decoder(raw_config: dict[str, Any], rope: Rope | None = None) -> Architecture:
    """Llama's layout, with no biases. Unless `rope` is given, it is read from the config."""
    config = msgspec.convert(raw_config, _Decoder)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=config.head_dim or config.hidden_size // config.num_attention_heads,
        norm_epsilon=config.rms_norm_eps,
        rope=rope or read_rope(raw_config),
        tied_head=config.tie_word_embeddings,
        activation=Epilogue.SWIGLU if config.hidden_act == "silu" else Epilogue.GEGLU,
    )


def read_window(
    raw_config: dict[str, Any], slides: Callable[[int], bool] = lambda layer: True, rope: Rope | None = None
) -> Window | None:
    """`slides` tells the layers that have the window, where the config does not list them."""
    config = msgspec.convert(raw_config, _Windows)
    layers, listed = range(config.num_hidden_layers), config.layer_types
    sliding = frozenset(i for i in layers if (listed[i] == "sliding_attention" if listed else slides(i)))
    return Window(config.sliding_window, sliding, rope) if config.sliding_window and sliding else None


def stacked_experts(parent: str) -> MlpNames:
    """As transformers holds experts in memory."""
    return MlpNames.under(f"{parent}.experts", "gate_up_proj.{}", "gate_up_proj.{}", "down_proj.{}")
