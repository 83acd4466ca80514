"""Gets each step its drafts. The choice depends on timing, so rank 0 makes it for all."""

import math
import time

from shoal_proto.shard_pb2 import StepReply
from shoal_shard.forward import Forward
from shoal_shard.layout import Feed
from shoal_shard.speculation.cost import CostModel, Load, load_of
from shoal_shard.speculation.drafter import Drafter
from shoal_shard.speculation.lookup import Lookup
from shoal_shard.speculation.planner import best_offer
from shoal_shard.speculation.proposer import Depths, Drafts, Proposer
from shoal_shard.speculation.sources import Sources

# Where planning finds no use for drafts, it rests until it has cost no more than this share of the time.
PLANNING_SHARE = 0.004
LONGEST_REST_STEPS = 64
# What a device that runs ahead loses when it must wait for the host instead.
STALL_S = 5e-4


class Speculator:
    def __init__(self, target: Forward, sources: Sources) -> None:
        """All ranks must make this at the same time."""
        self._target, self._sources, self._bulletin = target, sources, sources.bulletin
        self._cost = CostModel(target) if sources.adaptive else None
        self._proposers: list[Proposer] = [Lookup(target.slots)]
        if model := sources.draft_model:
            forward = target.beside(model, model.new_cache(target.slots.num_pages))
            self._proposers.append(Drafter(forward, shares_cache=False))
        self._coming = sources.low_bit_copy
        self._exchange([])
        self._rest_steps = 0
        self._planned: Depths = {}
        sources.idle_since_s = time.monotonic()

    @property
    def is_resting(self) -> bool:
        """Whether the next step is sure to need nothing of the results of earlier ones."""
        return self._rest_steps > 0

    def draft(self, room: Depths, feeds: list[Feed]) -> Drafts:
        """`room` is the most drafts that each sequence may have, in a step that is so far made of `feeds`."""
        self._sources.idle_since_s = math.inf
        if self.is_resting or not room:
            self._rest_steps = max(0, self._rest_steps - 1)
            return {}
        choice = self._choose(room, load_of(feeds)) if self._bulletin.rank == 0 else [0] * (2 + len(room))
        number, self._rest_steps, *depths = self._exchange(choice)
        self._planned = room
        wanted = {sequence: depth for sequence, depth in zip(room, depths, strict=True) if depth}
        return self._proposers[number].propose(wanted) if wanted else {}

    def learn(self, feeds: list[Feed], reply: StepReply, seconds: float) -> None:
        """After each step. `seconds` is the served model's time alone."""
        self._sources.idle_since_s = time.monotonic()
        planned, self._planned = self._planned, {}
        if not planned:
            return
        generated = {output.slot: [token.id for token in output.tokens] for output in reply.outputs}
        for sequence in planned:
            for proposer in self._proposers:
                proposer.learn(sequence, generated.get(sequence.slot, []))
        # The rows of a prompt skip the output head, and so cost less than the rows that are being priced.
        if self._cost and all(len(feed.wanted) == len(feed.positions) for feed in feeds):
            self._cost.observe(load_of(feeds), seconds)

    def _choose(self, room: Depths, plain: Load) -> list[int]:
        started_s = time.perf_counter()
        offer, rest_steps = best_offer(self._proposers, room, plain, self._cost), 0
        if self._cost and not any(offer.depths):
            spent_s = time.perf_counter() - started_s + STALL_S * self._target.backend.steps_ahead
            rest_steps = min(LONGEST_REST_STEPS, int(spent_s / PLANNING_SHARE / self._cost.seconds(*plain)))
        return [offer.proposer, rest_steps, *offer.depths]

    def _exchange(self, choice: list[int]) -> list[int]:
        """Gives rank 0's choice. The same message tells when every rank has its low-bit copy."""
        posted = self._bulletin.exchange([bool(self._coming and self._coming.done()), *choice])
        if self._coming and all(has_come for has_come, *_ in posted):
            forward = self._target.beside(self._coming.result(), self._target.cache)
            self._proposers.append(Drafter(forward, shares_cache=True))
            self._coming = None
        return posted[0][1:]
