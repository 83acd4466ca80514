"""Chooses the proposer and the depths that promise the most tokens for each second."""

from typing import NamedTuple

import numpy as np

from shoal_shard.speculation.cost import CostModel, Load
from shoal_shard.speculation.proposer import Depths, Proposer

# Predictions are rough, so drafts must promise at least this much more than a plain step.
LEAST_GAIN = 1.02


class Offer(NamedTuple):
    tokens_per_s: float
    proposer: int
    depths: list[int]


def best_offer(proposers: list[Proposer], room: Depths, plain: Load, cost: CostModel | None) -> Offer:
    """`plain` is the step without drafts. With no cost model, every draft is worth having."""
    least = LEAST_GAIN * plain.rows / float(cost.seconds(*plain)) if cost else 0
    offers = (_offer(number, proposer, room, plain, cost) for number, proposer in enumerate(proposers))
    return max([Offer(least, 0, [0] * len(room)), *offers], key=lambda offer: offer.tokens_per_s)


def _offer(number: int, proposer: Proposer, room: Depths, plain: Load, cost: CostModel | None) -> Offer:
    """Takes the likeliest drafts first, whichever sequence they are for, and stops where the rate peaks."""
    drafts = [
        (-chance, depth, owner, sequence.length)
        for owner, (sequence, most) in enumerate(room.items())
        for depth, chance in enumerate(proposer.chances(sequence, most), 1)
    ]
    if not drafts:
        return Offer(0, number, [])
    negated_chances, depths, owners, lengths = np.array(sorted(drafts)).T
    rates = plain.rows - negated_chances.cumsum()
    if cost:
        rows, (once_s, level_s) = plain.rows + np.arange(1, len(drafts) + 1), proposer.seconds(list(room))
        checking_s = cost.seconds(rows, plain.context, plain.pairs + lengths.cumsum())
        rates /= checking_s + once_s + level_s * np.maximum.accumulate(depths)
    count = int(rates.argmax()) + 1
    return Offer(float(rates[count - 1]), number, np.bincount(owners[:count].astype(int), minlength=len(room)).tolist())
