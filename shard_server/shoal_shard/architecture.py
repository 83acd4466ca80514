"""What a model family tells the one decoder: its sizes, its options and the names of its tensors."""

from dataclasses import dataclass, replace
from typing import Self

from shoal_kernels.backend import Epilogue
from shoal_proto.errors import StartupError
from shoal_shard.rope import Rope


@dataclass(frozen=True)
class MlpNames:
    """If `gate` and `up` name one module, it holds the gate's rows first."""

    gate: str
    up: str
    down: str

    @classmethod
    def under(cls, parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Self:
        return cls(f"{parent}.{gate}", f"{parent}.{up}", f"{parent}.{down}")

    def at(self, layer: str, expert: int = 0) -> Self:
        return replace(self, **{role: layer + name.format(expert) for role, name in vars(self).items()})


_MLP, _EXPERT, _SHARED = map(MlpNames.under, ("mlp", "mlp.experts.{}", "mlp.shared_experts"))


@dataclass(frozen=True)
class MixtureNames:
    router: str = "mlp.gate"
    # With the expert's number filled in. Where one tensor holds all the experts, the number follows its name.
    expert: MlpNames = _EXPERT
    shared: MlpNames = _SHARED
    # A tensor of [1, experts], which is added to the router's probabilities when experts are chosen.
    routing_bias: str | None = None


@dataclass(frozen=True)
class Names:
    """Module names in the checkpoint. A layer's modules follow `layer`, with its index filled in.

    A norm is applied only if it has a name. If `query`, `key` and `value` name one module, it holds them in that order.
    """

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    # The RMS norms of each query head and of each key head.
    head_norms: tuple[str, str] | None = None
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp: MlpNames = _MLP
    mlp_output_norm: str | None = None


@dataclass(frozen=True)
class Window:
    """In these layers a token attends to the last `tokens`, itself included."""

    tokens: int
    layers: frozenset[int]
    # Where these layers have angles of their own.
    rope: Rope | None = None


@dataclass(frozen=True)
class Mixture:
    """In these layers, experts take the MLP's place."""

    num_experts: int
    num_chosen: int
    width: int
    layers: frozenset[int]
    # Whether the chosen experts' weights are scaled to add up to 1.
    normalize: bool = True
    # Of an MLP that every token goes through, beside its experts.
    shared_width: int = 0
    names: MixtureNames = MixtureNames()
    # As transformers saves them when it keeps its own layout, with all the experts in one tensor.
    stacked_names: MixtureNames | None = None

    def __post_init__(self) -> None:
        if not 0 < self.num_chosen <= self.num_experts:
            raise StartupError(f"The model's config.json chooses {self.num_chosen} of {self.num_experts} experts.")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    tied_head: bool
    # Of the queries, keys and values.
    attention_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    activation: Epilogue = Epilogue.SWIGLU
    # Whether rotary turns each two neighbours in a head, and not its two halves.
    rotates_neighbours: bool = False
    window: Window | None = None
    mixture: Mixture | None = None
    # Added to the weights of every norm.
    norm_offset: float = 0
    # Of the attention scores. By default, one over the root of the head size.
    attention_scale: float | None = None
    embedding_scale: float = 1
    # Of what attention and the MLP add to the residual stream.
    residual_scale: float = 1
    logit_scale: float = 1
    names: Names = Names()

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise StartupError(f"The model's {self.num_heads} heads cannot share {self.num_kv_heads} KV heads evenly.")

    def window_in(self, layer: int) -> Window | None:
        return self.window if self.window and layer in self.window.layers else None

    def mixture_in(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    @property
    def dense_widths(self) -> set[int]:
        """Of the MLPs that every token goes through, shared experts included."""
        mixtures = map(self.mixture_in, range(self.num_layers))
        return {mixture.shared_width if mixture else self.mlp_size for mixture in mixtures} - {0}
