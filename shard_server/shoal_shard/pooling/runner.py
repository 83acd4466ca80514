"""Runs the steps of a model that embeds or classifies. Each is one pass over whole texts, and nothing is kept."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shoal_kernels.backend import Backend, Reading
from shoal_proto import shard_pb2 as pb
from shoal_shard.fallback.stored import explained
from shoal_shard.pooling.text import Text

log = logging.getLogger(__name__)
# Gives a row of float32 for each text.
Forward = Callable[[Sequence[Text]], Tensor]


class RejectedError(Exception):
    """The model's own code will not take a text. The message does not quote it."""


@dataclass(frozen=True)
class StartedStep:
    number: int
    started_s: float
    slots: list[int]
    # A row for each slot, and None if there are none.
    results: Reading | None
    rejected_slots: list[int]

    def has_ended(self) -> bool:
        return self.results is None or self.results.has_arrived()


class PoolingRunner:
    def __init__(self, forward: Forward, backend: Backend, long_text: Text) -> None:
        self._forward, self._backend, self._long_text = forward, backend, long_text
        self.steps_ahead = backend.steps_ahead
        self._finished_s = 0.0

    @torch.inference_mode()
    def warm_up(self) -> None:
        with explained(f"The model fails on a text of {len(self._long_text.tokens)} tokens. Lower --max-input-tokens"):
            self._backend.read(self._forward([self._long_text])).wait()

    @torch.inference_mode()
    def start(self, step: pb.Step) -> StartedStep:
        started_s = time.perf_counter()
        texts = {admission.slot: Text.admitted(admission) for admission in step.admissions}
        try:
            slots, rows = list(texts), self._forward(list(texts.values()))
        except RejectedError:
            taken = self._each_alone(texts)
            slots, rows = list(taken), torch.cat([*taken.values()] or [torch.empty(0)])
        results = self._backend.read(rows) if slots else None
        return StartedStep(step.number, started_s, slots, results, sorted(texts.keys() - slots))

    def finish(self, step: StartedStep) -> pb.StepReply:
        reply = pb.StepReply(number=step.number)
        for slot in step.rejected_slots:
            reply.outputs.add(slot=slot, finish=pb.FINISH_REJECTED)
        for slot, result in zip(step.slots, step.results.wait()[0].cpu().numpy() if step.results else (), strict=True):
            if np.isfinite(result).all():
                reply.outputs.add(slot=slot, pooled=result.tobytes(), finish=pb.FINISH_LENGTH)
            else:
                reply.outputs.add(slot=slot, finish=pb.FINISH_NOT_FINITE)
        began_s, self._finished_s = max(step.started_s, self._finished_s), time.perf_counter()
        reply.seconds = self._finished_s - began_s
        return reply

    def _each_alone(self, texts: dict[int, Text]) -> dict[int, Tensor]:
        results = {}
        for slot, text in texts.items():
            try:
                results[slot] = self._forward([text])
            except RejectedError as error:
                log.warning("%s", error)
        return results
