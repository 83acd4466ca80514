"""Runs one step: prompt chunks, running sequences and their drafts alike are rows of a single forward pass.

Without drafts or grammars, starting a step needs nothing of the last one's result, since the sampler leaves each token
on the device, where the next step reads it. So where the back end allows, a step starts before the last one ends.
"""

import time
from collections.abc import Iterator

from msgspec import Struct

from shoal_kernels.backend import Reading
from shoal_kernels.sampling import NO_TOKEN
from shoal_proto import shard_pb2 as pb
from shoal_shard.forward import Forward, Model
from shoal_shard.layout import Feed
from shoal_shard.slots import Capacity, Sequence, Slots
from shoal_shard.speculation.proposer import Drafts
from shoal_shard.speculation.sources import Sources
from shoal_shard.speculation.speculator import Speculator

_MIN_REPORTED_GRAMMAR_S = 0.001


class StartedStep(Struct, frozen=True):
    number: int
    started_s: float
    drafting_s: float
    feeds: list[Feed]
    drafts: Drafts
    # How far each item with no allowance has got with its images.
    encoded: list[pb.Output]
    # The ids and the logprobs chosen after each wanted position, in order.
    choices: Reading

    def has_ended(self) -> bool:
        return self.choices.has_arrived()


class Runner:
    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        num_pages: int,
        sources: Sources | None = None,
        vocabulary: pb.Vocabulary | None = None,
    ) -> None:
        self._slots = Slots(model.backend, capacity, num_pages, vocabulary)
        self.forward = Forward(model, model.new_cache(self._slots.num_pages), self._slots, capacity.step_tokens)
        self._sources = sources
        self._speculator: Speculator | None = None
        self._num_started = self._num_finished = 0
        self._finished_s = 0.0
        self._follows_grammar = False

    def prepare(self, request: pb.PrepareRequest) -> None:
        """Any thread may call this."""
        self._slots.grammars.prepare(request)

    def warm_up(self) -> None:
        self.forward.warm_up()
        if self._sources:
            self._speculator = Speculator(self.forward, self._sources)

    @property
    def steps_ahead(self) -> int:
        """How many steps may still be unfinished when the next one starts."""
        needs_tokens = self._follows_grammar or (self._speculator and not self._speculator.is_resting)
        return 0 if needs_tokens else self.forward.backend.steps_ahead

    def run(self, step: pb.Step) -> pb.StepReply:
        return self.finish(self.start(step))

    def start(self, step: pb.Step) -> StartedStep:
        assert self._num_started - self._num_finished <= self.steps_ahead
        started_s = time.perf_counter()
        # Iterating over protobuf's container would end with an IndexError, which costs more than a slice.
        for admission in step.admissions[:]:
            self._slots.admit(admission)
        if step.copies:
            self.forward.copy_pages([copy.source for copy in step.copies], [copy.target for copy in step.copies])
        # The router queued this step before it could hear that a sequence had finished. Ranks must all lay out the
        # same rows, so only the steps that each is sure to have finished count, whatever this one happens to know.
        first_unsure = self._num_started - self.steps_ahead
        self._num_started += 1
        items, encoded = {}, []
        for item in step.items[:]:
            sequence = self._slots.grant(item)
            if sequence.last_step >= first_unsure and sequence.length < sequence.max_length:
                if item.allowance:
                    items[sequence] = item
                else:
                    encoded.append(self.forward.model.encode_images(sequence))

        feeds, drafts = [_plan(sequence, item) for sequence, item in items.items()], {}
        if self._speculator:
            room = {sequence: most for sequence, item in items.items() if (most := _room_for_drafts(sequence, item))}
            drafts = self._speculator.draft(room, feeds)
        constrained = [feed.sequence for feed in feeds if feed.sequence.constraint and _generates(feed)]
        if constrained:
            self._slots.write_masks({sequence: drafts.get(sequence, []) for sequence in constrained})
        self._follows_grammar = bool(constrained)
        feeds = [_advance(feed, len(drafts.get(feed.sequence, ()))) for feed in feeds]
        drafting_s = time.perf_counter() - started_s
        return StartedStep(step.number, started_s, drafting_s, feeds, drafts, encoded, self.forward.start(feeds))

    def finish(self, step: StartedStep) -> pb.StepReply:
        """Waits for the oldest step that has started."""
        ids, logprobs = step.choices.wait()
        choices = zip(ids.tolist(), logprobs.tolist(), strict=True)
        reply = pb.StepReply(number=step.number, outputs=step.encoded)
        for feed in step.feeds:
            _record(feed, step.drafts.get(feed.sequence, []), choices, reply)
            if constraint := feed.sequence.constraint:
                if constraint.cpu_s >= _MIN_REPORTED_GRAMMAR_S:
                    reply.grammar_seconds[feed.sequence.slot] = constraint.cpu_s
                constraint.cpu_s = 0
            if feed.sequence.finish:
                feed.sequence.last_step = min(feed.sequence.last_step, self._num_finished)
        self._num_finished += 1
        began_s, self._finished_s = max(step.started_s, self._finished_s), time.perf_counter()
        reply.seconds = self._finished_s - began_s
        if self._speculator:
            self._speculator.learn(step.feeds, reply, reply.seconds - step.drafting_s * (began_s == step.started_s))
        return reply


def _plan(sequence: Sequence, item: pb.Item) -> Feed:
    positions = range(sequence.num_fed, min(sequence.num_fed + item.allowance, sequence.length))
    wanted = list(range(positions.start, min(positions.stop, sequence.prompt_length - 1))) if item.score_prompt else []
    feed = Feed(sequence, positions, wanted)
    if _generates(feed):
        wanted.append(sequence.length - 1)
    return feed


def _generates(feed: Feed) -> bool:
    return feed.positions.stop == feed.sequence.length


def _room_for_drafts(sequence: Sequence, item: pb.Item) -> int:
    is_running = sequence.num_fed + 1 == sequence.length
    return min(item.allowance, sequence.max_length - sequence.length) - 1 if is_running else 0


def _advance(feed: Feed, num_drafts: int) -> Feed:
    """Counts the feed as done, and its drafts as accepted."""
    sequence, (start, end) = feed.sequence, (feed.positions.start, feed.positions.stop)
    sequence.num_fed = end + num_drafts
    sequence.length = max(sequence.length, sequence.num_fed + 1)
    if not num_drafts:
        return feed
    return Feed(sequence, range(start, sequence.num_fed), [*feed.wanted, *range(end, sequence.num_fed)])


def _record(
    feed: Feed, drafts: list[int], choices: Iterator[tuple[list[int], list[float]]], reply: pb.StepReply
) -> None:
    sequence, results = feed.sequence, list(zip(feed.wanted, choices, strict=False))
    # The sequence may have finished in a step that was still running when this one started.
    if sequence.finish or not results:
        return
    output = reply.outputs.add(slot=sequence.slot)
    for position, (ids, logprobs) in results:
        in_prompt = position + 1 < sequence.prompt_length
        if sequence.constraint and sequence.constraint.has_failed:
            sequence.finish = pb.FINISH_GRAMMAR_FAILED
        elif ids[0] == NO_TOKEN:
            sequence.finish = pb.FINISH_NOT_FINITE
        if sequence.finish:
            break
        token = (output.prompt_tokens if in_prompt else output.tokens).add(id=ids[0], logprob=logprobs[0])
        if sequence.top_logprobs:
            token.top_ids.extend(top for top in ids[1 : 1 + sequence.top_logprobs] if top != NO_TOKEN)
            token.top_logprobs.extend(logprobs[1 : 1 + len(token.top_ids)])
        if not in_prompt:
            sequence.append(ids[0])
            # The next row was fed the draft for this token, and is worth nothing unless that was right.
            if sequence.finish or not drafts or drafts[len(output.tokens) - 1 : len(output.tokens)] != ids[:1]:
                break
    if sequence.finish:
        output.finish = sequence.finish
    if drafts:
        sequence.length = len(sequence.text)
        sequence.num_fed = sequence.length - 1
        reply.drafts_proposed += len(drafts)
        reply.drafts_accepted += max(0, len(output.tokens) - 1)
