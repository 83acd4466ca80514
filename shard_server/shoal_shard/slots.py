"""What the router last said of each sequence, and how far it has got since. The tables live where the kernels run."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shoal_kernels.backend import PAGE_TOKENS, Backend
from shoal_kernels.sampling import SamplingTable, Setting, sequence_key
from shoal_proto import shard_pb2 as pb
from shoal_proto.limits import MAX_LOGIT_BIASES
from shoal_shard.constraint import Constraint, GrammarCache

# The drafts that a step can hold for sequences with a grammar. Each needs a mask as wide as the vocabulary.
_MASKED_DRAFTS = 256


@dataclass(frozen=True)
class Capacity:
    slots: int
    step_tokens: int
    length: int


@dataclass(eq=False)
class Sequence:
    slot: int
    prompt_length: int
    max_length: int
    end_tokens: frozenset[int]
    top_logprobs: int
    # The tokens that have reached the host, one character for each, which makes them quick to search.
    text: str
    # These two count the steps that have started. The tokens themselves may so far be only on the device.
    length: int
    num_fed: int
    constraint: Constraint | None = None
    images: tuple[pb.Image, ...] = ()
    num_pages: int = 0
    finish: pb.Finish = pb.FINISH_NONE
    # The runner's count of steps, at the one that finished this sequence.
    last_step: float = math.inf

    def append(self, token: int) -> None:
        self.text += chr(token)
        if self.constraint:
            self.constraint.advance(token)
        if token in self.end_tokens:
            self.finish = pb.FINISH_END_TOKEN
        elif len(self.text) == self.max_length:
            self.finish = pb.FINISH_LENGTH


class Slots:
    def __init__(
        self, backend: Backend, capacity: Capacity, num_pages: int, vocabulary: pb.Vocabulary | None = None
    ) -> None:
        """With no vocabulary, no sequence may have a grammar."""
        self._grammars = GrammarCache(vocabulary) if vocabulary else None
        self._backend, num_slots, max_length = backend, capacity.slots + 1, capacity.length
        # Rows that only pad a step have the last slot and the last page to themselves.
        self.spare, self.num_pages = capacity.slots, num_pages + 1
        self.tokens = backend.zeros((num_slots, max_length), torch.int32)
        self.pages = backend.zeros((num_slots, math.ceil(max_length / PAGE_TOKENS)), torch.int32)
        mask_shape = (num_slots + _MASKED_DRAFTS, math.ceil(vocabulary.size / 32)) if vocabulary else (1, 1)
        self.sampling = SamplingTable(
            settings=backend.zeros((num_slots, len(Setting)), torch.float32),
            keys=backend.zeros((num_slots,), torch.int64),
            bias_tokens=backend.zeros((num_slots, MAX_LOGIT_BIASES), torch.int32),
            bias_values=backend.zeros((num_slots, MAX_LOGIT_BIASES), torch.float32),
            mask_offsets=backend.zeros((num_slots,), torch.int32),
            masks=backend.zeros(mask_shape, torch.int32),
        )
        self._sequences: dict[int, Sequence] = {}
        fill(backend, self.pages[self.spare], [num_pages])

    @property
    def grammars(self) -> GrammarCache:
        assert self._grammars
        return self._grammars

    def admit(self, admission: pb.Admission) -> None:
        slot, sampling, table = admission.slot, admission.sampling, self.sampling
        sequence = self._sequences[slot] = Sequence(
            slot=slot,
            prompt_length=admission.prompt_length,
            max_length=admission.max_length,
            end_tokens=frozenset(admission.end_tokens),
            top_logprobs=sampling.top_logprobs,
            text="".join(map(chr, admission.tokens)),
            length=len(admission.tokens),
            num_fed=admission.num_cached,
            images=tuple(map(self._hold, admission.images)),
        )
        if admission.grammar:
            generated = admission.tokens[admission.prompt_length :]
            matcher = self.grammars.create_matcher(admission.grammar)
            sequence.constraint = Constraint(matcher, generated, table.masks[0].nbytes)
            sequence.end_tokens |= self.grammars.end_tokens
        counts = {
            Setting.PROMPT_LENGTH: admission.prompt_length,
            Setting.NUM_BIASES: len(sampling.logit_bias),
            Setting.MASKED: bool(admission.grammar),
        }
        settings = [counts[each] if each in counts else getattr(sampling, each.name.lower()) for each in Setting]
        fill(self._backend, self.tokens[slot], list(admission.tokens))
        fill(self._backend, table.settings[slot], settings)
        fill(self._backend, table.keys[slot:], [sequence_key(sampling.seed, sampling.choice)])
        if sampling.logit_bias:
            fill(self._backend, table.bias_tokens[slot], list(sampling.logit_bias.keys()))
            fill(self._backend, table.bias_values[slot], list(sampling.logit_bias.values()))

    def _hold(self, image: pb.Image) -> pb.Image:
        """One copy serves all the choices of a request, and does not keep its whole step in memory."""
        held = (other for sequence in self._sequences.values() for other in sequence.images)
        same = (other for other in held if (other.digest, other.start) == (image.digest, image.start))
        return next(same, None) or copy.copy(image)

    def grant(self, item: pb.Item) -> Sequence:
        """Gives the item's sequence its new pages."""
        sequence = self._sequences[item.slot]
        if item.new_pages:
            fill(self._backend, self.pages[item.slot, sequence.num_pages :], list(item.new_pages))
            sequence.num_pages += len(item.new_pages)
        return sequence

    def write_drafts(self, sequence: Sequence, tokens: list[int]) -> None:
        fill(self._backend, self.tokens[sequence.slot, sequence.length :], tokens)

    def write_masks(self, drafts: dict[Sequence, list[int]]) -> None:
        """Lets the sampler choose after these sequences and their drafts. Drafts that a grammar forbids are cut off."""
        constraints = {sequence: sequence.constraint for sequence in drafts if sequence.constraint}
        if not constraints:
            return
        offsets, masks = np.zeros(self.sampling.mask_offsets.shape, np.int32), list[bytes]()
        spare = _MASKED_DRAFTS
        for sequence, constraint in constraints.items():
            own = constraint.masks(drafts[sequence][:spare])
            del drafts[sequence][len(own) - 1 :]
            spare -= len(own) - 1
            offsets[sequence.slot] = len(masks) - (sequence.length - 1)
            masks += own
        fill(self._backend, self.sampling.mask_offsets, offsets)
        words = np.frombuffer(bytearray().join(masks), np.int32)
        fill(self._backend, self.sampling.masks, words.reshape(len(masks), -1))


def fill(backend: Backend, target: Tensor, values: ArrayLike) -> None:
    """Writes values at the start of a buffer on the device."""
    source = torch.from_numpy(np.asarray(values))
    backend.write(target[: len(source)], source)
