"""Gives a transformers model its matrices: packed for the kernels, or streamed from the files for a comparison."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoal_kernels.backend import Experts, Heads
from shoal_kernels.quantized import Quantized
from shoal_shard.fallback.awq_scales import shard_activation_scales
from shoal_shard.fallback.ignored_tensors import build_ignore_predicate
from shoal_shard.fallback.matrices import ExpertBank
from shoal_shard.fallback.sharding import Split, Style
from shoal_shard.fallback.shells import EXCHANGE_SIZE, Mixture, Projection, TokenTable
from shoal_shard.fallback.stored import StoredModules
from shoal_shard.parallel import Exchange
from shoal_shard.place import Place
from shoal_shard.split import Piece, share_experts
from shoal_shard.unused_tensors import check_tensors_read


@dataclass(frozen=True)
class Modules:
    model: PreTrainedModel
    nbytes: int
    exchange: Exchange
    # See `Split.heads`.
    heads: Callable[[int, int, int], Heads]


def load_modules(stored: StoredModules, place: Place, attention: str) -> Modules:
    """`attention` is a name in transformers' attention interface."""
    weights, group = place.weights(stored.plan), place.group
    # torch's threads would cut a tensor at places that depend on the batch.
    torch.set_num_threads(1)
    model, matrices = stored.build(attention), stored.matrices
    own_bytes = sum(each.untyped_storage().nbytes() for each in model.parameters())
    split = Split(model, group, stored.plan.group_size)
    exchange = Exchange(weights.backend, group, EXCHANGE_SIZE if group.size > 1 else 1)

    styles = {name: stored.styles.get(name, Style.WHOLE) for name in matrices.pieces}
    pieces = {name: split.own_part(whole, styles[name]) for name, whole in matrices.pieces.items()}
    shard_activation_scales(model, [piece for name, piece in pieces.items() if styles[name] is Style.COLUMNS])
    owned = [piece for name, piece in pieces.items() if stored.owner_of(name) == name]
    linears = dict(weights.in_parallel(lambda piece: (piece.module, weights.linear([piece])), owned))
    for name, piece in pieces.items():
        linear, original = linears[stored.owner_of(name)], model.get_submodule(name)
        if name == matrices.token_table:
            TokenTable.take_over(original, linear, piece, exchange)
        else:
            model.set_submodule(name, Projection(original, linear, piece, styles[name], exchange))

    def load_experts(bank: ExpertBank) -> Experts:
        dealt_whole = place.launch.settings.expert_parallel
        numbers, own = share_experts(bank.count, bank.width, group, dealt_whole, stored.plan.group_size)
        return weights.experts(numbers, partial(bank.pieces, part=own), bank.activation)

    banks = matrices.banks.values()
    for bank, experts in zip(banks, weights.in_parallel(load_experts, banks), strict=True):
        model.set_submodule(bank.name, Mixture(experts, bank.count, exchange))
    check_tensors_read(stored.files, stored.plan, build_ignore_predicate(stored))
    return Modules(model, weights.nbytes + own_bytes, exchange, split.heads)


def streamed(stored: StoredModules) -> PreTrainedModel:
    """transformers' own code in float32, whole. Each matrix is read when it is used, so this needs little memory."""
    model, matrices = stored.build("eager"), stored.matrices
    for name, whole in matrices.pieces.items():
        module: Any = model.get_submodule(name)
        read = partial(_read_dense, stored, [replace(whole, module=stored.owner_of(name))])
        module.register_forward_pre_hook(partial(_lend, read, name in matrices.transposed))
        module.register_forward_hook(partial(_take_back, module.weight))
    for name, bank in matrices.banks.items():
        module = model.get_submodule(name)
        del module.gate_up_proj, module.down_proj
        module.gate_up_proj, module.down_proj = (_Stack(stored, bank, parts) for parts in (slice(2), slice(2, 3)))
    return model


@dataclass(frozen=True)
class _Stack:
    """Stands for a stack of experts, and reads the one that is asked for."""

    stored: StoredModules
    bank: ExpertBank
    parts: slice

    def __getitem__(self, expert: Tensor | int) -> Tensor:
        return _read_dense(self.stored, list(self.bank.pieces(int(expert)))[self.parts])


def _read_dense(stored: StoredModules, pieces: Sequence[Piece]) -> Tensor:
    """As rounded as the served weights are, so that a comparison shows faults and not quantization."""
    device = stored.files.device
    forms = (stored.plan.read(piece, device) for piece in pieces)
    dense = [(each.dequantize() if isinstance(each, Quantized) else each).to(device).float() for each in forms]
    return dense[0] if len(dense) == 1 else torch.cat(dense)


def _lend(read: Callable[[], Tensor], transposed: bool, module: nn.Module, inputs: object) -> None:
    module.weight = nn.Parameter(read().T if transposed else read(), requires_grad=False)


def _take_back(placeholder: nn.Parameter, module: nn.Module, inputs: object, output: object) -> None:
    module.weight = placeholder
