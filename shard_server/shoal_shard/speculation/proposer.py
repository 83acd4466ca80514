"""What a source of drafts must do, and how each keeps score of itself."""

from dataclasses import dataclass
from typing import Protocol

from shoal_shard.slots import Sequence

Depths = dict[Sequence, int]
Drafts = dict[Sequence, list[int]]


class Proposer(Protocol):
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """For each draft on offer, the chance that it and all before it are accepted."""

    def seconds(self, sequences: list[Sequence]) -> tuple[float, float]:
        """The cost of proposing for these sequences: once, and for each level of depth."""

    def propose(self, depths: Depths) -> Drafts:
        """Up to that many drafts for each sequence, which it also writes to the token table. All ranks call this."""

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        """Hears what a sequence really generated, after every step in which `chances` was asked."""


@dataclass
class Acceptance:
    """A success rate that forgets old trials, and leans on a prior while it has few."""

    prior_weight: float
    memory: float
    successes: float = 0
    trials: float = 0

    def rate(self, prior: float) -> float:
        return (self.successes + self.prior_weight * prior) / (self.trials + self.prior_weight)

    def add(self, successes: int, trials: int) -> None:
        self.successes = self.memory * self.successes + successes
        self.trials = self.memory * self.trials + trials


def outcomes(drafts: list[int], tokens: list[int]) -> list[bool]:
    """Whether each draft was right, as far as that is known: up to the first wrong one."""
    results = [draft == token for draft, token in zip(drafts, tokens, strict=False)]
    return results if all(results) else results[: results.index(False) + 1]
