"""Whole texts laid end to end in the rows of one pass, and how much of its own text a token sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

SPAN_QUERIES = 64
# Further than any text is long, and exact in float32.
UNLIMITED = 1 << 23


@dataclass(frozen=True)
class Texts:
    lengths: Sequence[int]
    # For each SPAN_QUERIES tokens of a text, in int32: the text's first row, its length, and the span's first position.
    spans: Tensor


@dataclass(frozen=True)
class Sight:
    """A token sees itself, and at most this many tokens on either side."""

    before: int = UNLIMITED
    after: int = UNLIMITED
    # Float32 [heads, 2 * n - 1], for texts of up to n tokens. Column `n - 1 + query - key` is added to that score.
    bias: Tensor | None = None


def pack_texts(lengths: Sequence[int], device: torch.device) -> Texts:
    texts = zip(accumulate(lengths, initial=0), lengths, strict=False)
    spans = [(first_row, length, start) for first_row, length in texts for start in range(0, length, SPAN_QUERIES)]
    return Texts(lengths, torch.tensor(spans, dtype=torch.int32, device=device))
