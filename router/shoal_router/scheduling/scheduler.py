"""Continuous batching: spends each step's token budget on running sequences, then prompts, then drafts.

A step is planned before the replies to earlier ones are in. Two facts make that safe:

- Shards run steps in order. So a page or a slot that is given up can go to another sequence in the very next step, and
  a prompt's page can be shared from the step that fills it.
- Answers are repeatable. So what is still in flight for a preempted sequence is dropped, and computed again later.
  A crash is the same move, applied to every sequence.
"""

import math
from collections import OrderedDict, deque

from shoal_proto.shard_pb2 import Output, ShardInfo, StepReply
from shoal_router.scheduling import prefixes
from shoal_router.scheduling.pages import PagePool
from shoal_router.scheduling.plan import Grant, Plan, Seat
from shoal_router.scheduling.progress import Progress
from shoal_router.scheduling.scores import Scores
from shoal_router.scheduling.sequence import Sequence
from shoal_router.scheduling.suspects import Suspects

# A prompt with more full steps than this still to go is long, and must not hold up other sequences.
_LONG_PROMPT_STEPS = 4


class Scheduler:
    """Sequences can be added and removed at any time. Steps are planned only between a `start` and a `crash`."""

    def __init__(self, shares_prefixes: bool = True) -> None:
        self.pool = PagePool(0)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, Seat] = {}  # Oldest first.
        self.in_flight: deque[Plan] = deque()
        self.suspects = Suspects()
        # Grammars that the shards have yet to compile. Other sequences pass those that wait for one.
        self.pending_grammars: set[str] = set()
        self.num_preemptions = self.page_tokens = self.num_slots = 0
        self.has_shards = False
        # Whether the present shards have decoded a token or finished a sequence.
        self.shards_work = False
        self._shares_prefixes = shares_prefixes
        self._isolated: Sequence | None = None
        # Shards encode the images of one sequence at a time.
        self._encoding: Seat | None = None

    def start(self, shard: ShardInfo, num_pages: int) -> None:
        """Begins an epoch, on shards that hold nothing yet."""
        self.pool = PagePool(num_pages)
        self.has_shards, self.shards_work = True, False
        self.page_tokens = shard.page_tokens
        # No more slots than tokens in a step, so that every seated sequence can advance in every step.
        self.num_slots = min(shard.max_slots, shard.max_step_tokens)
        self._free_slots = list(reversed(range(self.num_slots)))
        self._step_tokens = shard.max_step_tokens
        self._mixed_prompt_tokens = shard.mixed_prompt_tokens
        self._max_drafts = shard.max_drafts
        self._next_step = 0

    def crash(self) -> None:
        """Ends an epoch. No reply will come for the steps in flight."""
        fed = {grant.seat.sequence: grant.position for plan in self.in_flight for grant in plan.grants.values()}
        self.has_shards = False
        self.in_flight.clear()
        self._requeue_all()
        positions = {each: fed[each] for each in self.waiting if each in fed}
        doubts_shards = bool(fed or self.pending_grammars) and not self.shards_work
        self.suspects.note_crash(positions, was_alone=len(fed) == 1, doubts_shards=doubts_shards)

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) < sequence.max_length
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence, whether it is waiting, running or finished. An unfinished one can be added again."""
        if sequence in self.running:
            self._unseat(sequence)
        self.waiting.pop(sequence, None)
        self.suspects.forget(sequence)

    def plan(self) -> Plan | None:
        """The next step, which must then be sent; or None if nothing can run until a reply or a request comes."""
        self.pool.start_step()
        self._isolated = self.suspects.to_isolate()
        if self._isolated and self._isolated not in self.running:
            self._requeue_all()
        self._fill(plan := Plan(self._next_step))
        if not plan.grants:
            return None
        plan.write_items()
        self._next_step += 1
        self.in_flight.append(plan)
        return plan

    def find_stuck(self) -> Sequence | None:
        """After `plan` gave nothing: a sequence that these shards are too small for, though earlier ones were not."""
        if self.in_flight:
            return None
        candidates = [self._isolated] if self._isolated else self.running or self.waiting
        return next(filter(self._is_grammar_ready, candidates), None)

    def update(self, reply: StepReply) -> list[Progress]:
        """Records the reply to the oldest step in flight."""
        plan = self.in_flight.popleft()
        assert reply.number == plan.step.number
        progresses = []
        for output in reply.outputs:
            grant = plan.grants[output.slot]
            seat = grant.seat
            # Also those of a sequence that has left, since others may be waiting to borrow them.
            if seat.scores and grant.start < grant.end:
                seat.scores.extend(output.prompt_tokens)
            if self.running.get(seat.sequence) is seat:
                progresses.append(self._record(grant, output))
            if seat.scores and output.finish and not seat.scores.is_whole:
                # Scoring failed part of the way, so some pages that are shared will never be filled or scored.
                self._requeue_all()
                self.pool = PagePool(self.pool.num_pages)
        if self.suspects:
            for grant in plan.grants.values():
                self.suspects.note_progress(grant.seat.sequence, grant.position)
        return progresses

    def audit(self) -> None:
        """Checks that every page and slot is accounted for."""
        seats = self.running.values()
        self.pool.audit(page for seat in seats for page in seat.pages)
        assert sorted(self._free_slots + [seat.slot for seat in seats]) == list(range(self.num_slots))
        assert self.running.keys().isdisjoint(self.waiting)
        for seat in seats:
            assert seat.room >= 0
            assert self._pages_for(seat.num_fed) <= len(seat.pages) <= self._pages_for(seat.sequence.max_length)
            if not self.in_flight and seat.num_unfed <= 0:
                assert (seat.num_fed, seat.num_drafts_in_flight) == (len(seat.sequence.tokens) - 1, 0)

    def _fill(self, plan: Plan) -> None:
        decoding = [
            seat
            for seat in list(self.running.values())
            if seat.num_fed >= seat.num_known and seat.room and seat.sequence in self.running and self._make_room(seat)
        ]
        spare = self._step_tokens - len(decoding)
        spare -= self._feed_prompts(plan, spare, decoding)
        for position, seat in enumerate(decoding):
            share = spare // (len(decoding) - position) if self._max_drafts else 0
            num_drafts = self._grant_drafts(seat, share) if share else 0
            spare -= num_drafts
            plan.feed(seat, 1 + num_drafts, num_drafts)

    def _feed_prompts(self, plan: Plan, budget: int, decoding: list[Seat]) -> int:
        """Returns the tokens spent."""
        unfed = [seat for seat in self.running.values() if seat.num_fed < seat.num_known]
        long_tokens = _LONG_PROMPT_STEPS * self._step_tokens
        short = [seat for seat in unfed if seat.num_unfed <= long_tokens]
        has_long = len(short) < len(unfed)
        # Large chunks are quicker in all, but small ones keep streams smooth.
        if decoding and (has_long or any(seat.sequence.is_streamed for seat in decoding)):
            budget = min(budget, max(self._mixed_prompt_tokens, len(decoding)))
        # Shorter prompts pass a long one, with up to half of each step.
        spent = self._feed_in_order(plan, budget // 2, short, long_tokens) if has_long else 0
        return spent + self._feed_in_order(plan, budget - spent, [s for s in unfed if s.slot not in plan.grants])

    def _feed_in_order(self, plan: Plan, budget: int, seated: list[Seat], max_tokens: float = math.inf) -> int:
        """Feeds those that are `seated`, then newcomers of up to `max_tokens`. Returns the tokens spent."""
        seats, spent = iter(seated), 0
        while spent < budget and (seat := next(seats, None) or self._admit(plan, max_tokens)):
            num_tokens = min(budget - spent, seat.num_encoded - seat.num_fed)
            spent += num_tokens
            plan.feed(seat, num_tokens)
            self._publish(seat, seat.num_fed)
        return spent

    def _grant_drafts(self, seat: Seat, budget: int) -> int:
        wanted = min(self._max_drafts, budget, seat.room - 1)
        while (fitting := len(seat.pages) * self.page_tokens - seat.num_fed - 1) < wanted:
            if self._num_spare_pages() <= 0:
                return fitting
            seat.pages.append(self.pool.take())
        return wanted

    def _next_to_admit(self, max_tokens: float = math.inf) -> Sequence | None:
        if self._isolated:
            return self._isolated if not self.running and self._is_grammar_ready(self._isolated) else None
        if not self._free_slots:
            return None
        fitting = (each for each in self.waiting if len(each.tokens) <= max_tokens and self._is_grammar_ready(each))
        return next((each for each in fitting if not (each.images and self._encoding)), None)

    def _is_grammar_ready(self, sequence: Sequence) -> bool:
        return sequence.grammar not in self.pending_grammars

    def _admit(self, plan: Plan, max_tokens: float) -> Seat | None:
        """Seats the next sequence, if there are pages for all of its known tokens."""
        if not plan.can_admit or not (sequence := self._next_to_admit(max_tokens)):
            return None
        hit = prefixes.look_up(self.pool, sequence, self.page_tokens)
        num_new = self._pages_for(len(sequence.tokens)) - len(hit.pages)
        if num_new + self.pool.count_idle(hit.pages) > self._num_spare_pages():
            return None
        self.pool.hold(hit.pages)
        seat = self._seat(sequence, hit.pages + [self.pool.take() for _ in range(num_new)])
        num_shared = len(hit.pages) * self.page_tokens
        seat.num_published_pages, seat.num_fed = len(hit.pages), num_shared + hit.num_similar
        seat.num_encoded = sequence.next_image(seat.num_fed)
        if seat.num_encoded < seat.num_known:
            self._encoding = seat
        if hit.num_similar:
            plan.step.copies.add(source=hit.similar_page, target=seat.pages[len(hit.pages)])
        if sequence.awaits_scores:
            seat.scores = Scores(sequence, hit.lender, num_shared)
        # Only whole pages are reported: an exact count would let a client spell out another's prompt, guess by guess.
        plan.admit(seat, num_shared)
        return seat

    def _record(self, grant: Grant, output: Output) -> Progress:
        seat, sequence = grant.seat, grant.seat.sequence
        # Iterating over protobuf's container would end with an IndexError, which costs more than the slice.
        tokens = output.tokens[:]
        ids = [token.id for token in tokens]
        progress = Progress(sequence, ids, output.finish, tokens if sequence.has_logprobs else None)
        if seat is self._encoding and output.num_encoded:
            seat.num_encoded = max(seat.num_encoded, output.num_encoded)
            self._encoding = seat if seat.num_encoded < seat.num_known else None
        if seat.scores:
            progress.scores = seat.scores.tokens[sequence.num_scored :]
            sequence.num_scored += len(progress.scores)
        if ids:
            sequence.tokens += ids
            if grant.num_drafts:
                seat.num_fed -= 1 + grant.num_drafts - len(ids)
                seat.num_drafts_in_flight -= grant.num_drafts
            self._publish(seat, len(sequence.tokens) - 1)
        if progress.finish:
            progress.pooled = output.pooled
            self.remove(sequence)
        if not self.shards_work:
            self.shards_work = bool(progress.finish) or grant.start >= seat.num_known
        return progress

    def _publish(self, seat: Seat, num_certain: int) -> None:
        if self._shares_prefixes and num_certain // self.page_tokens > seat.num_published_pages:
            prefixes.publish(self.pool, seat, num_certain, self.page_tokens)

    def _make_room(self, seat: Seat) -> bool:
        """Finds a page for a sequence's next token, by preempting the newest sequences if it must."""
        if seat.num_fed < len(seat.pages) * self.page_tokens:
            return True
        while not self.pool.num_available:
            if seat.num_drafts_in_flight:
                return False  # The need may be for drafts that end up rejected. Its reply will tell.
            if len(self.running) == 1:
                return False
            self.num_preemptions += 1
            if self._requeue_newest() is seat.sequence:
                return False
        seat.pages.append(self.pool.take())
        return True

    def _requeue_newest(self) -> Sequence:
        sequence = next(reversed(self.running))
        self._unseat(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        return sequence

    def _requeue_all(self) -> None:
        while self.running:
            self._requeue_newest()

    def _seat(self, sequence: Sequence, pages: list[int]) -> Seat:
        self.waiting.pop(sequence, None)
        self.running[sequence] = seat = Seat(sequence, self._free_slots.pop(), pages, len(sequence.tokens))
        return seat

    def _unseat(self, sequence: Sequence) -> None:
        seat = self.running.pop(sequence)
        if seat is self._encoding:
            self._encoding = None
        self.pool.release(seat.pages)
        self._free_slots.append(seat.slot)

    def _num_spare_pages(self) -> int:
        """Pages for newcomers and drafts. Each running sequence keeps one, so that these force no preemption."""
        return self.pool.num_available - len(self.running)

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)
