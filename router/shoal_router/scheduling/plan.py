"""One step as it is planned: the message for the shards, and what the scheduler must remember until its reply."""

from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from shoal_proto.shard_pb2 import Step
from shoal_router.scheduling.scores import Scores
from shoal_router.scheduling.sequence import Sequence

# A cached prompt costs a step only one token, but the rest still travel. A message cannot pass 2 GiB, and every stream
# waits while the router handles the tokens and their logprobs.
# Of images and grammars.
MAX_STEP_PAYLOAD_BYTES = 64 << 20
MAX_STEP_ADMITTED_TOKENS = 1 << 16


@dataclass(eq=False, slots=True)
class Seat:
    """One stay of a sequence on the shards, from its admission until it ends or is preempted."""

    sequence: Sequence
    slot: int
    pages: list[int]
    # Tokens known at admission. These are fed in chunks; later ones the shards find for themselves.
    num_known: int
    # Tokens fed once the steps in flight have run: an upper bound, which counts every draft in flight as accepted.
    num_fed: int = 0
    # Tokens that can be fed without waiting for an image. Items with no allowance raise it, a piece in each step.
    num_encoded: int = 0
    num_published_pages: int = 0
    # Only if the prompt is scored during this stay.
    scores: Scores | None = None
    num_sent_pages: int = 0
    num_drafts_in_flight: int = 0

    @property
    def num_unfed(self) -> int:
        return self.num_known - self.num_fed

    @property
    def is_decoding(self) -> bool:
        """Whether it has had a token during this stay."""
        return len(self.sequence.tokens) > self.num_known

    @property
    def room(self) -> int:
        """Tokens that may still be fed. A sequence's last token never is."""
        return self.sequence.max_length - 1 - self.num_fed


class Grant(Struct, gc=False):
    seat: Seat
    start: int
    end: int
    num_drafts: int

    @property
    def position(self) -> int:
        """Where it ends, leaving out tokens that are not yet confirmed."""
        return min(self.end, len(self.seat.sequence.tokens))


class Plan:
    def __init__(self, number: int) -> None:
        self.step = Step(number=number)
        # Whether the step belongs on the Prefill stream.
        self.feeds_prompt = False
        # The sequences that it admits for the first time.
        self.newcomers: list[Sequence] = []
        # By slot.
        self.grants: dict[int, Grant] = {}
        self._encoded_items: list[bytes] = []
        self._payload_bytes = self._num_admitted_tokens = 0

    @property
    def sequences(self) -> list[Sequence]:
        return [grant.seat.sequence for grant in self.grants.values()]

    @property
    def can_admit(self) -> bool:
        return self._payload_bytes < MAX_STEP_PAYLOAD_BYTES and self._num_admitted_tokens < MAX_STEP_ADMITTED_TOKENS

    def admit(self, seat: Seat, num_hit_tokens: int = 0) -> None:
        sequence = seat.sequence
        if sequence.num_cached is None:
            sequence.num_cached = num_hit_tokens
            self.newcomers.append(sequence)
        self._payload_bytes += len(sequence.grammar) + sum(len(image.file) for image in sequence.images)
        self._num_admitted_tokens += seat.num_known * (2 + sequence.sampling.top_logprobs if seat.scores else 1)
        self.step.admissions.add(
            slot=seat.slot,
            tokens=sequence.tokens,
            prompt_length=sequence.prompt_length,
            num_cached=seat.num_fed,
            max_length=sequence.max_length,
            end_tokens=sequence.end_tokens,
            sampling=sequence.sampling,
            grammar=sequence.grammar,
            images=sequence.images,
            token_types=sequence.token_types,
        )

    def feed(self, seat: Seat, allowance: int, num_drafts: int = 0) -> None:
        score_prompt = False
        if seat.num_fed < seat.num_known:
            score_prompt, self.feeds_prompt = seat.scores is not None, True
        if seat.num_sent_pages < len(seat.pages):
            item = _encode_item(seat.slot, allowance, score_prompt, seat.pages[seat.num_sent_pages :])
            seat.num_sent_pages = len(seat.pages)
        else:
            item = _encode_item_cached(seat.slot, allowance, score_prompt)
        self._encoded_items.append(item)
        self.grants[seat.slot] = Grant(seat, seat.num_fed, seat.num_fed + allowance, num_drafts)
        seat.num_fed += allowance
        seat.num_drafts_in_flight += num_drafts

    def write_items(self) -> None:
        """Completes `step`. Parsing all items in one call is several times faster than adding each."""
        self.step.MergeFromString(b"".join(self._encoded_items))


def _encode_item(slot: int, allowance: int, score_prompt: bool, new_pages: list[int] | None = None) -> bytes:
    step = Step()
    step.items.add(slot=slot, allowance=allowance, score_prompt=score_prompt, new_pages=new_pages)
    return step.SerializeToString()


_encode_item_cached = lru_cache(1 << 14)(_encode_item)
