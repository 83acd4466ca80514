"""A text to embed or classify, and what transformers' models take for it."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from shoal_proto import shard_pb2 as pb
from shoal_proto.pooling import PROMPT_TYPE


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    # Empty if all are 0.
    types: list[int]
    # Leading tokens that pooling leaves out.
    num_unpooled: int = 0

    @classmethod
    def admitted(cls, admission: pb.Admission) -> Self:
        types = list(admission.token_types)
        num_unpooled = types.count(PROMPT_TYPE)
        return cls(list(admission.tokens), [] if num_unpooled else types, num_unpooled)


class Body(Protocol):
    """A model without its head, which takes many texts in one pass."""

    # The class in which the model's head expects states.
    output_type: Any

    def states(self, texts: Sequence[Text]) -> Sequence[Tensor]:
        """The last hidden states of each text."""

    def first_states(self, texts: Sequence[Text]) -> Tensor:
        """[texts, 1, width]: those of each text's first token."""


class Inputs:
    """Makes a model's keyword arguments."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._device, names = device, inspect.signature(model.forward).parameters
        self._takes_types = "token_type_ids" in names and getattr(model.config, "type_vocab_size", 2) > 1
        self._options = {"use_cache": False} if "use_cache" in names else {}
        table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
        self._padding_position: int | None = getattr(table, "padding_idx", None)

    def __call__(self, tokens: list[list[int]], types: list[int] | None = None) -> dict[str, Any]:
        ids = self._tensor(tokens)
        typed = {"token_type_ids": self._tensor([types])} if types and self._takes_types else {}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **typed, **self._options}

    def packed(self, texts: Sequence[Text]) -> dict[str, Any]:
        """The texts end to end in one row, each with its own positions."""
        tokens, positions = _joined(text.tokens for text in texts), _joined(map(self._positions, texts))
        is_typed = any(text.types for text in texts)
        types = _joined(text.types or [0] * len(text.tokens) for text in texts) if is_typed else None
        return self([tokens], types) | {"position_ids": self._tensor([positions])}

    def _positions(self, text: Text) -> Iterable[int]:
        if (padding := self._padding_position) is None:
            return range(len(text.tokens))
        # RoBERTa and its heirs count from just after the padding token's id, and pass over that token.
        counted = count(padding + 1)
        return [padding if token == padding else next(counted) for token in text.tokens]

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        # NumPy reads a list several times as fast as torch.
        return torch.from_numpy(np.array(rows, np.int64)).to(self._device, non_blocking=True)


def _joined(lists: Iterable[Iterable[int]]) -> list[int]:
    return list(chain.from_iterable(lists))
