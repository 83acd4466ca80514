"""Drafts what followed the last time that the sequence's latest tokens came up.

It reads only the sequence's own text. Another request's would leak through timing.
"""

from itertools import accumulate, cycle, islice
from operator import mul
from weakref import WeakKeyDictionary

from shoal_shard.slots import Sequence, Slots
from shoal_shard.speculation.proposer import Acceptance, Depths, Drafts, outcomes

# The lengths of suffix to look for. The longest one found wins.
SUFFIX_LENGTHS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32
LONGEST = SUFFIX_LENGTHS[-1]
# Keeps a search cheap however long the context is.
WINDOW_TOKENS = 32_768


class Lookup:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        # A longer match is likelier to go on, so each length keeps its own score.
        self._acceptance = [Acceptance(prior_weight=8, memory=0.995) for _ in range(LONGEST + 1)]
        self._rates = [_prior(length) for length in range(LONGEST + 1)]
        self._offers: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        matched, drafts = self._offers[sequence] = _continuation(sequence.text, most)
        return list(accumulate((self._rates[min(LONGEST, matched + i)] for i in range(len(drafts))), mul))

    def seconds(self, sequences: list[Sequence]) -> tuple[float, float]:
        return 0, 0

    def propose(self, depths: Depths) -> Drafts:
        drafts = {sequence: _continuation(sequence.text, depth)[1] for sequence, depth in depths.items()}
        for sequence, tokens in drafts.items():
            self._slots.write_drafts(sequence, tokens)
        return drafts

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        """An offer is scored even if it was not taken up, since that costs nothing."""
        matched, drafts = self._offers.pop(sequence, (0, []))
        for depth, was_right in enumerate(outcomes(drafts, tokens)):
            length = min(LONGEST, matched + depth)
            self._acceptance[length].add(was_right, 1)
            self._rates[length] = self._acceptance[length].rate(_prior(length))


def _prior(matched: int) -> float:
    return matched / (matched + 4)


def _continuation(text: str, count: int) -> tuple[int, list[int]]:
    """The length of the longest suffix that came up before, and what followed it most recently."""
    matched, end = 0, len(text) - 1
    for length in SUFFIX_LENGTHS:
        # A longer match ends no later than the shorter one did.
        start = text.rfind(text[-length:], max(0, len(text) - WINDOW_TOKENS), end)
        if start < 0:
            break
        matched, end = length, start + length
    # What runs on into the suffix itself is a repeating pattern.
    return matched, list(map(ord, islice(cycle(text[end : end + count]), count if matched else 0)))
