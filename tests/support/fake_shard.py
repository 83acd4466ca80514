"""A shard that follows shard.proto, with a hash in place of a model.

Each token is a hash of what its sequence's pages really hold, so a wrong page, a page that was freed too early or a
wrong prefix hit changes the answer. It also asserts the router's side of the contract.
"""

import os
import random
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import blake2b

import grpc

from shoal_proto import shard_pb2 as pb
from shoal_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server

NOT_FINITE = -1
GRAMMAR_FAILED = -2
POISON = 99
JUNK = 0xDEAD


def digest(data):
    # Not a CRC: it is linear, so the errors in a wrong page's cells cancel out.
    return int.from_bytes(blake2b(data, digest_size=4).digest())


def mix(*numbers):
    return digest(array("Q", numbers))


def pooled(tokens, token_types=()):
    """What a shard without pages answers for a text."""
    return array("f", [len(tokens), mix(*tokens, *token_types) % 1000]).tobytes()


class PoisonedError(Exception):
    """The step would have killed a real shard."""


def shard_info(**changes):
    defaults = {
        "pid": os.getpid(),
        "device": "cpu",
        "backend": "fake",
        "dtype": "bfloat16",
        "weight_bytes": 1 << 20,
        "page_tokens": 16,
        "page_bytes": 1024,
        "max_pages": 256,
        "max_slots": 16,
        "max_step_tokens": 64,
        "max_drafts": 3,
        "mixed_prompt_tokens": 24,
    }
    return pb.ShardInfo(**defaults | changes)


@dataclass
class Slot:
    admission: pb.Admission
    tokens: list
    num_fed: int
    script: list | None
    pages: list = field(default_factory=list)
    num_encodings: int = 0
    finished: bool = False


class FakeModel:
    """Runs steps. `script`, if set, is the output of sequences admitted from then on.

    NOT_FINITE or GRAMMAR_FAILED in it fails them. With `page_bytes` of 0, it is a model that embeds.
    """

    def __init__(self, info, vocabulary=range(300, 20000), seed=0):
        self.info = info
        self.vocabulary = vocabulary
        self.script = None
        # A prompt that is being scored fails where it has this token.
        self.unscorable_token = None
        # A step raises PoisonedError when it feeds this token.
        self.poison = None
        self.admissions = []
        self.cells = {}
        self.slots = {}
        self.num_steps = 0
        self.rng = random.Random(seed)

    def run(self, step):
        assert step.number == self.num_steps
        self.num_steps += 1
        assert step.items and sum(item.allowance for item in step.items) <= self.info.max_step_tokens
        assert len({item.slot for item in step.items}) == len(step.items)
        for admission in step.admissions:
            assert admission.slot < self.info.max_slots
            assert admission.num_cached < len(admission.tokens) < admission.max_length
            self.admissions.append(admission)
            self.slots[admission.slot] = Slot(admission, list(admission.tokens), admission.num_cached, self.script)

        if not self.info.page_bytes:
            return pb.StepReply(number=step.number, outputs=self._pool(step))
        assert all(copy.source in self.cells for copy in step.copies)
        self.cells |= {copy.target: self.cells[copy.source][:] for copy in step.copies}
        items = [(item, self.slots[item.slot]) for item in step.items if not self.slots[item.slot].finished]
        outputs = [self._encode(item, slot) for item, slot in items if not item.allowance]
        assert len(outputs) <= 1
        items = [(item, slot) for item, slot in items if item.allowance]
        # All keys and values are stored before any is read.
        starts = [self._store(item, slot) for item, slot in items]
        outputs += [self._output(item, slot, start) for (item, slot), start in zip(items, starts, strict=True)]
        return pb.StepReply(number=step.number, outputs=[o for o in outputs if o != pb.Output(slot=o.slot)])

    def _pool(self, step):
        for admission, item in zip(step.admissions, step.items, strict=True):
            assert (item.slot, item.allowance, item.new_pages) == (admission.slot, len(admission.tokens), [])
            if self.poison in admission.tokens:
                raise PoisonedError
            yield pb.Output(
                slot=item.slot, finish=pb.FINISH_LENGTH, pooled=pooled(admission.tokens, admission.token_types)
            )

    def _encode(self, item, slot):
        """An image takes two steps."""
        slot.pages += item.new_pages
        slot.num_encodings += 1
        images = [image for image in slot.admission.images if image.end > slot.admission.num_cached]
        later = (image.start for image in images[slot.num_encodings // 2 :])
        return pb.Output(slot=item.slot, num_encoded=next(later, len(slot.admission.tokens)))

    def _store(self, item, slot):
        slot.pages += item.new_pages
        start, num_unfed = slot.num_fed, len(slot.tokens) - slot.num_fed
        assert all(page < self.info.max_pages for page in item.new_pages)
        assert start + item.allowance <= len(slot.pages) * self.info.page_tokens
        assert start + item.allowance < slot.admission.max_length
        is_running = len(slot.tokens) > len(slot.admission.tokens)
        assert 0 < item.allowance <= (1 + self.info.max_drafts if is_running else num_unfed)
        if self.poison in slot.tokens[start : start + item.allowance]:
            raise PoisonedError
        for position in range(start, start + item.allowance):
            # Past the known tokens lie drafts, which leave junk behind unless they are accepted.
            self._write(slot, position, slot.tokens[position] if position < len(slot.tokens) else JUNK)
        slot.num_fed += min(item.allowance, num_unfed)
        return start

    def _output(self, item, slot, start):
        output = pb.Output(slot=item.slot)
        if item.score_prompt:
            for position in range(start + 1, min(slot.num_fed + 1, slot.admission.prompt_length)):
                if slot.tokens[position] == self.unscorable_token:
                    slot.finished, output.finish = True, pb.FINISH_NOT_FINITE
                    return output
                output.prompt_tokens.append(self._scored(slot, slot.tokens[position], self._read(slot, position)))
        if slot.num_fed == len(slot.tokens):
            num_accepted = self.rng.randint(0, start + item.allowance - slot.num_fed)
            self._generate(slot, output)
            while num_accepted and not slot.finished:
                self._write(slot, slot.num_fed, slot.tokens[-1])
                slot.num_fed += 1
                num_accepted -= 1
                self._generate(slot, output)
        return output

    def _generate(self, slot, output):
        admission, sampling = slot.admission, slot.admission.sampling
        state = self._read(slot, slot.num_fed)
        draw = mix(state, sampling.seed, sampling.choice) if sampling.temperature else state
        token = self.vocabulary[draw % len(self.vocabulary)]
        if slot.script:
            token = slot.script[(len(slot.tokens) - admission.prompt_length) % len(slot.script)]
        if token == NOT_FINITE:
            output.finish = pb.FINISH_NOT_FINITE
        elif token == GRAMMAR_FAILED:
            output.finish = pb.FINISH_GRAMMAR_FAILED
        else:
            slot.tokens.append(token)
            output.tokens.append(self._scored(slot, token, state) if sampling.logprobs else pb.Token(id=token))
            if token in admission.end_tokens:
                output.finish = pb.FINISH_END_TOKEN
            elif len(slot.tokens) == admission.max_length:
                output.finish = pb.FINISH_LENGTH
        slot.finished = bool(output.finish)

    def _scored(self, slot, token, state):
        logprob = -(mix(state, token) % 1000 + 1) / 128
        ranks = range(slot.admission.sampling.top_logprobs)
        top_ids = [self.vocabulary[(state + rank) % len(self.vocabulary)] if rank else token for rank in ranks]
        return pb.Token(id=token, logprob=logprob, top_ids=top_ids, top_logprobs=[logprob - rank for rank in ranks])

    def _page(self, slot, index):
        return self.cells.setdefault(slot.pages[index], array("I", [JUNK] * self.info.page_tokens))

    def _write(self, slot, position, token):
        # Like real keys and values, a cell depends on every token and image before it.
        index, offset = divmod(position, self.info.page_tokens)
        images = [digest(image.digest) for image in slot.admission.images if image.start <= position]
        self._page(slot, index)[offset] = mix(*slot.tokens[:position], token, *images)

    def _read(self, slot, num_tokens):
        pages = (self._page(slot, index).tobytes() for index in range(-(-num_tokens // self.info.page_tokens)))
        return digest(b"".join(pages)[: 4 * num_tokens])


class FakeShard(ShardServicer):
    """Serves a FakeModel on a socket, from threads of this process. Ranks above 0 only take their steps in order."""

    def __init__(self, address, info):
        self.model = FakeModel(info)
        self.step_delay_s = 0
        self.num_pages = self.vocabulary = None
        self.prepared = []
        self.released = []
        # Called with each grammar, before its Prepare returns.
        self.compile_grammar = lambda grammar: None
        self.num_steps = 0
        self._turn = threading.Condition()
        self._server = grpc.server(ThreadPoolExecutor(4))
        add_ShardServicer_to_server(self, self._server)
        self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def Info(self, request, context):
        return self.model.info

    def Warmup(self, request, context):
        self.num_pages = request.num_pages
        self.vocabulary = request.vocabulary if request.HasField("vocabulary") else None
        return pb.WarmupReply()

    def Prepare(self, request, context):
        self.released += request.released_grammars
        self.compile_grammar(request.grammar)
        self.prepared.append(request.grammar)
        return pb.PrepareReply()

    def Prefill(self, steps, context):
        for step in steps:
            with self._turn:
                assert self._turn.wait_for(lambda step=step: step.number == self.num_steps, timeout=10)
                time.sleep(self.step_delay_s)
                reply = None if self.model.info.rank else self.model.run(step)
                self.num_steps += 1
                self._turn.notify_all()
            if reply:
                yield reply

    def Decode(self, steps, context):
        def checked():
            for step in steps:
                assert not step.admissions
                yield step

        return self.Prefill(checked(), context)
