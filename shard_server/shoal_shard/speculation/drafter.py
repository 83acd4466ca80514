"""Drafts with a cheaper model: a smaller one, or the served model's own low-bit copy.

It samples with the sequence's own settings and random numbers, so it tends to draw what the served model will.
"""

import time
from weakref import WeakKeyDictionary

from shoal_kernels.sampling import NO_TOKEN
from shoal_shard.forward import Forward
from shoal_shard.layout import Feed
from shoal_shard.slots import Sequence
from shoal_shard.speculation.cost import CostModel, load_of
from shoal_shard.speculation.proposer import Acceptance, Depths, Drafts, outcomes

PRIOR_ACCEPTANCE = 0.8
# Catching up on a sequence's text is paid for once. This is how many steps are taken to share the cost, at most.
CATCH_UP_STEPS = 64


class Drafter:
    def __init__(self, forward: Forward, shares_cache: bool) -> None:
        """All ranks must make this at the same time. With a cache of its own, it reads a text only once it is used."""
        forward.warm_up()
        self._forward, self._shares_cache = forward, shares_cache
        # Only two sizes are timed, since a request may be waiting.
        self._cost = CostModel(forward, measured_rows=(1, 8))
        self._overall = Acceptance(prior_weight=20, memory=0.998)
        self._by_sequence: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()
        self._num_read: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._drafts: Drafts = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        rate = self._overall.rate(PRIOR_ACCEPTANCE)
        if own := self._by_sequence.get(sequence):
            rate = own.rate(rate)
        return [rate**depth for depth in range(1, most + 1)]

    def seconds(self, sequences: list[Sequence]) -> tuple[float, float]:
        catch_up_s = sum(
            self._cost.seconds_per_row * unread / min(CATCH_UP_STEPS, sequence.max_length - sequence.length)
            for sequence in sequences
            if (unread := sequence.num_fed - self._first_unread(sequence))
        )
        context = sum(sequence.length for sequence in sequences)
        return catch_up_s, float(self._cost.seconds(len(sequences), context, context))

    def propose(self, depths: Depths) -> Drafts:
        for sequence in depths:
            self._catch_up(sequence, leaving=self._forward.max_rows // len(depths))
        drafts: Drafts = {sequence: [] for sequence in depths}
        feeds = [_feed(sequence, self._first_unread(sequence), sequence.length) for sequence in depths]
        while feeds := self._mask(feeds, drafts):
            started_s = time.perf_counter()
            tokens = self._forward.start(feeds).wait()[0][:, 0].tolist()
            self._cost.observe(load_of(feeds), time.perf_counter() - started_s)
            done, feeds = feeds, []
            for feed, token in zip(done, tokens, strict=True):
                sequence, end = feed.sequence, feed.positions.stop
                self._num_read[sequence] = end
                if token != NO_TOKEN:
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < depths[sequence] and token not in sequence.end_tokens:
                        feeds.append(_feed(sequence, end, end + 1))
        self._drafts = drafts
        return drafts

    def learn(self, sequence: Sequence, tokens: list[int]) -> None:
        # With no trials, this only forgets: a drafter that has fallen out of use gets another chance in time.
        results = outcomes(self._drafts.pop(sequence, []), tokens)
        self._overall.add(sum(results), len(results))
        own = self._by_sequence.setdefault(sequence, Acceptance(prior_weight=10, memory=0.95))
        own.add(sum(results), len(results))
        if sequence in self._num_read:
            self._num_read[sequence] = min(self._num_read[sequence], sequence.num_fed)

    def _mask(self, feeds: list[Feed], drafts: Drafts) -> list[Feed]:
        """Holds the next drafts to their grammars. Returns the feeds that can go on."""
        kept = {feed.sequence: list(drafts[feed.sequence]) for feed in feeds}
        self._forward.slots.write_masks(kept)
        return [feed for feed in feeds if kept[feed.sequence] == drafts[feed.sequence]]

    def _first_unread(self, sequence: Sequence) -> int:
        return sequence.num_fed if self._shares_cache else self._num_read.get(sequence, 0)

    def _catch_up(self, sequence: Sequence, leaving: int) -> None:
        while sequence.length - (start := self._first_unread(sequence)) > leaving:
            end = self._num_read[sequence] = min(start + self._forward.max_rows, sequence.num_fed)
            self._forward.start([Feed(sequence, range(start, end), [])]).wait()


def _feed(sequence: Sequence, start: int, end: int) -> Feed:
    return Feed(sequence, range(start, end), [end - 1])
