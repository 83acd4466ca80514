"""A model's files as a native family reads them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from shoal_proto.errors import StartupError
from shoal_shard.architecture import Architecture
from shoal_shard.decoder import Decoder
from shoal_shard.families import architecture_of, has_family
from shoal_shard.place import Place
from shoal_shard.quantization.plan import Module, Norm, Plan
from shoal_shard.slots import Capacity
from shoal_shard.stored import ModelFiles, Tie
from shoal_shard.unused_tensors import check_tensors_read


class NativeModel:
    implementation = "native"

    def __init__(self, files: ModelFiles) -> None:
        model = architecture_of(files.description, files.settings.model_family)
        self._files = files
        self.architecture = model = model if files.is_dummy else _as_stored(model, files)
        self.plan = Plan(files.settings, _modules_of(model), files.checkpoint, files.format)
        self.query_group, self.has_experts = model.num_heads // model.num_kv_heads, model.mixture is not None

    def model_bytes(self, dtype: torch.dtype) -> int:
        return self.plan.model_bytes(dtype)

    def load(self, place: Place, capacity: Capacity) -> Decoder:
        weights, expert_parallel = place.weights(self.plan), place.launch.settings.expert_parallel
        decoder = Decoder(self.architecture, weights, place.group, capacity, expert_parallel, place.cache_dtype)
        check_tensors_read(self._files, self.plan, set(_list_row_parallel_biases(self.architecture)).__contains__)
        return decoder


def why_not_native(files: ModelFiles) -> str | None:
    """None if a native family is to run, as --model-impl says."""
    description, settings = files.description, files.settings
    if settings.model_impl == "transformers":
        if settings.model_family:
            raise StartupError("--model-family has no effect with --model-impl transformers. Leave out one of the two.")
        return "--model-impl asks for it."
    if settings.model_impl == "native" or settings.model_family:
        if description.takes_images:
            raise StartupError("No native family takes images. Leave out --model-impl and --model-family.")
        return None
    if description.takes_images or not has_family(description):
        return f"models of type {description.own_class or description.model_type!r} have no native family."
    try:
        layer = architecture_of(description).names.layer.format(0)
    except StartupError as refusal:
        return str(refusal)
    if not files.is_dummy and not any(name.startswith(layer) for name in files.checkpoint):
        return f"its native family reads tensors named {layer}*, and the files have none."
    return None


def _as_stored(model: Architecture, files: ModelFiles) -> Architecture:
    """Settles what the config leaves to the files."""
    checkpoint, names = files.checkpoint, model.names
    if (mixture := model.mixture) and (stacked := mixture.stacked_names):
        expert = stacked.expert.at(names.layer.format(min(mixture.layers, default=0)))
        if f"{expert.down}.weight" in checkpoint:
            model = replace(model, mixture=replace(mixture, names=stacked))
    stated = Tie(f"{names.head}.weight", f"{names.embedding}.weight")
    if model.tied_head and (tie := stated.as_stored(checkpoint, files.format)):
        return replace(model, names=replace(names, embedding=tie.source.removesuffix(".weight")))
    return replace(model, tied_head=False)


def _list_row_parallel_biases(model: Architecture) -> Iterator[str]:
    """Only rank 0 reads these."""
    for index in range(model.num_layers):
        prefix, mixture = model.names.layer.format(index), model.mixture_in(index)
        if model.attention_output_bias:
            yield f"{prefix}{model.names.attention_output}.bias"
        if model.mlp_bias:
            yield f"{prefix}{(mixture.names.shared if mixture else model.names.mlp).down}.bias"


def _modules_of(model: Architecture) -> Iterator[Module]:
    """A fused module comes once for each of its parts."""
    names, hidden = model.names, model.hidden_size
    table = model.vocab_size * hidden
    queries, kv = (heads * model.head_size * hidden for heads in (model.num_heads, model.num_kv_heads))
    yield Module(names.embedding, table, sensitive=True, twin=names.head if model.tied_head else None, in_layer=False)
    for index in range(model.num_layers):
        # No later layer can correct the last one, and every later token reads the keys and values.
        at, is_last = names.layer.format(index), index == model.num_layers - 1
        yield Module(at + names.query, queries, Norm(at + names.attention_norm, model.norm_offset), is_last)
        yield Module(at + names.key, kv, sensitive=True)
        yield Module(at + names.value, kv, sensitive=True)
        yield Module(at + names.attention_output, queries, sensitive=is_last)
        mlps, mlp_norm = [(names.mlp.at(at), model.mlp_size)], Norm(at + names.mlp_norm, model.norm_offset)
        if mixture := model.mixture_in(index):
            yield Module(at + mixture.names.router, mixture.num_experts * hidden, routes=True)
            mlps = [(mixture.names.expert.at(at, number), mixture.width) for number in range(mixture.num_experts)]
            mlps += [(mixture.names.shared.at(at), mixture.shared_width)] if mixture.shared_width else []
        for mlp, width in mlps:
            # These two are one matrix to the kernels.
            yield Module(mlp.gate, width * hidden, mlp_norm, is_last, twin=mlp.up)
            yield Module(mlp.up, width * hidden, mlp_norm, is_last, twin=mlp.gate)
            yield Module(mlp.down, width * hidden, sensitive=is_last)
    if not model.tied_head:
        yield Module(names.head, table, sensitive=True, in_layer=False)
