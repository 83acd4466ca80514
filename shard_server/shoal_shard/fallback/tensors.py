"""A checkpoint under the names and in the shapes of a model's modules.

Files often differ from them, in a prefix, in an older name, or in how experts are stacked. transformers' own conversion
rules say how, and are applied here to one tensor at a time.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from shoal_proto.errors import StartupError
from shoal_shard.checkpoint import FLOAT_DTYPES, Checkpoint, split_tensor_name
from shoal_shard.fallback.matrices import ExpertBank, Matrices

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass(frozen=True)
class _Source:
    # The stored tensor, or the first of several.
    key: str
    # Makes the module's tensor, if it is not simply that one.
    derive: Callable[[], Tensor] | None = None


class ModuleTensors(Checkpoint):
    def __init__(
        self, files: Checkpoint, model: PreTrainedModel, matrices: Matrices, extra_names: Collection[str]
    ) -> None:
        """`extra_names` are of optional tensors that `model` has no parameter for."""
        self._files, self._model = files, model
        # By the name in the files: the name after transformers' renamings, whether or not the model has that tensor.
        self.renamed: dict[str, str] = {}
        self._sources: dict[str, _Source] = {}
        self._converted = lru_cache(maxsize=4)(self._convert)
        self._follow_rules(matrices, extra_names)
        for name in {f"{module}.weight" for module in matrices.transposed} & self._sources.keys():
            self._sources[name] = self._view(name, torch.t)
        for bank in matrices.banks.values():
            if f"{bank.name}.0.down_proj.weight" not in self:
                self._unstack(bank)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def dtype(self, apart: Collection[str] = ()) -> torch.dtype:
        keys = (self._sources[name].key for module in apart if (name := f"{module}.weight") in self)
        return self._files.dtype({key.removesuffix(".weight") for key in keys})

    def shape(self, name: str) -> tuple[int, ...]:
        source = self._source(name)
        return tuple(source.derive().shape) if source.derive else self._files.shape(source.key)

    def stored_as(self, name: str) -> str | None:
        return self._files.stored_as(self._sources[name].key) if name in self else None

    def get_stored_name(self, name: str) -> str:
        return self._source(name).key

    def read(
        self, name: str, shape: tuple[int, ...], part: tuple[slice | None, ...], dtypes: Collection[str] = FLOAT_DTYPES
    ) -> Tensor:
        source = self._source(name)
        if not source.derive:
            return self._files.read(source.key, shape, part, dtypes)
        if (tensor := source.derive()).shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}.")
        return tensor[part]

    def _source(self, name: str) -> _Source:
        if name not in self:
            raise StartupError(f"The checkpoint has no tensor named {name}.")
        return self._sources[name]

    def _follow_rules(self, matrices: Matrices, extra_names: Collection[str]) -> None:
        rules = get_model_conversion_mapping(self._model)
        wanted = self._model.state_dict() | dict.fromkeys(extra_names, torch.empty(0))
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._conversions: dict[str, tuple[WeightConverter, dict[str, list[str]]]] = {}

        def rename(key: str) -> tuple[str, str | None]:
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, wanted)
            return (key, None) if name not in wanted and key in wanted else (name, pattern)

        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename(key)
            self.renamed[key] = name
            module, leaf = split_tensor_name(key)
            is_wanted = name in wanted
            if not is_wanted:  # A quantized weight's codes and scales go where the weight would.
                name, pattern = rename(f"{module}.weight")
            if name not in wanted:
                continue
            if pattern is None:
                self._sources[name if is_wanted else name.removesuffix("weight") + leaf] = _Source(key)
                continue
            converter, (bank, _, stack) = converter_of[pattern], name.rpartition(".")
            if bank in matrices.banks and [type(each).__name__ for each in converter.operations] in _STACKING:
                # Stored one by one, which is how we want them.
                part = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
                part = "down_proj" if stack == "down_proj" else part if len(converter.source_patterns) > 1 else ""
                if part:
                    self._sources[f"{bank}.{re.findall(r'[.]([0-9]+)[.]', key)[-1]}.{part}.{leaf}"] = _Source(key)
                    continue
            if is_wanted:
                self._conversions.setdefault(name, (converter, defaultdict(list)))[1][pattern].append(key)
                first, *others = converter.target_patterns
                for target in (name, *(name.replace(first, other) for other in others)):
                    self._sources.setdefault(target, _Source(key, partial(self._take_converted, name, target)))

    def _take_converted(self, first_target: str, target: str) -> Tensor:
        result = self._converted(first_target)[target]
        return result[0] if isinstance(result, list) else result

    def _convert(self, first_target: str) -> dict[str, Tensor | list[Tensor]]:
        rule, keys_of = self._conversions[first_target]
        converter: Any = copy.deepcopy(rule)
        for pattern, keys in keys_of.items():
            for key in keys:
                converter.add_tensor(first_target, key, pattern, partial(self._read_stored, key))
        return converter.convert(first_target, model=self._model, config=self._model.config)

    def _unstack(self, bank: ExpertBank) -> None:
        gate_up, down = f"{bank.name}.gate_up_proj", f"{bank.name}.down_proj"
        if gate_up not in self or down not in self:
            return
        places = (gate_up, slice(bank.width)), (gate_up, slice(bank.width, None)), (down, slice(None))
        for expert in range(bank.count):
            for piece, (stack, rows) in zip(bank.pieces(expert), places, strict=True):
                self._sources[f"{piece.module}.weight"] = self._view(stack, lambda each, at=(expert, rows): each[at])

    def _view(self, name: str, view: Callable[..., Tensor]) -> _Source:
        source = self._sources[name]
        whole = source.derive or partial(self._read_stored, source.key)
        return _Source(source.key, lambda: view(whole()))

    def _read_stored(self, key: str) -> Tensor:
        return self._files.read(key, self._files.shape(key), ())
