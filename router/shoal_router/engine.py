"""Runs requests: joins the APIs to the scheduler, and the scheduler to the shards."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from shoal_proto.errors import GenerationError, InvalidRequestError, OverloadedError, ShoalError, UnavailableError
from shoal_proto.model import Task
from shoal_proto.shard_pb2 import StepReply
from shoal_router.capacity import Capacity
from shoal_router.generation import Generation
from shoal_router.intake import Intake
from shoal_router.jobs import Job, PoolingJob, current_record
from shoal_router.metrics import Metrics
from shoal_router.output_queue import OutputQueue
from shoal_router.request import Request
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.scheduling.sequence import Sequence
from shoal_router.shard_grammars import ShardGrammars
from shoal_router.shards import Shards
from shoal_router.tools import loops

log = logging.getLogger(__name__)

# One that runs and one that waits behind it, so that a shard never waits for the router.
_STEPS_IN_FLIGHT = 2
# Texts to embed or classify are many and short, so they take places in the queue by their size, and not one each.
POOLED_TOKENS_PER_PLACE = 8192


class Engine:
    """It has no loop of its own: a request or a reply is what plans the next step, so an idle engine does nothing."""

    def __init__(self, task: Task, intake: Intake, scheduler: Scheduler, shards: Shards, capacity: Capacity) -> None:
        self.scheduler = scheduler
        self.metrics = Metrics(scheduler, capacity)
        # Setting it refuses new requests.
        self.stopping = asyncio.Event()
        # Set once the present shards have shown that they work.
        self.shards_work = asyncio.Event()
        self._task = task
        self._intake = intake
        self._shards = shards
        self._grammars = ShardGrammars(shards, scheduler, self._send_steps, self._fail_grammar)
        self._max_places = capacity.max_sequences
        self._jobs: dict[Sequence, Job] = {}
        self._outputs = OutputQueue(self._flush_job)
        # Spent on turning tokens into text since the last reply.
        self._detokenizing_s = 0.0
        # A request holds its places from before it is tokenised until its reply is sent.
        self._num_places = 0
        self._all_closed = asyncio.Event()
        self._final_error: ShoalError | None = None

    @property
    def is_accepting(self) -> bool:
        return not self.stopping.is_set()

    @property
    def num_images(self) -> int:
        """Of the sequences that the steps in flight feed."""
        return sum(len(sequence.images) for plan in self.scheduler.in_flight for sequence in plan.sequences)

    def require(self, task: Task, action: str) -> None:
        if self._task != task:
            raise InvalidRequestError(
                f"{action} needs a model whose task is `{task}`, but this one's is `{self._task}`."
            )

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Starts a request, or refuses it. Leaving the block cancels whatever has not finished."""
        arrived_s = time.perf_counter()
        self.require("generate", "Generating text")
        self._intake.check(request)
        with self._holding_places(len(request.prompts) * request.n):
            if trial := loops.trial_of(request):
                with self._running(job := await self._prepare(trial, arrived_s)):
                    request = loops.after_trial(request, *await job.collect())
            with self._running(job := await self._prepare(request, arrived_s)):
                yield job

    async def pool(self, inputs: list[tuple[list[int], list[int]]]) -> list[bytes]:
        """The output of a model that embeds or classifies, for each pair of tokens and their types."""
        info = self._shards.infos[0]
        job = PoolingJob(inputs, (_STEPS_IN_FLIGHT + 1) * info.max_step_tokens, info.output_width, self.metrics)
        num_places = math.ceil(job.num_prompt_tokens / POOLED_TOKENS_PER_PLACE)
        with self._holding_places(min(num_places, self._max_places)), self._running(job):
            return await job.collect()

    async def run(self) -> None:
        """Serves on the shards that have just started, until it is cancelled or raises ShardLostError."""
        self.scheduler.start(self._shards.infos[0], self._shards.num_pages)
        self.shards_work.clear()
        self._grammars.start()
        self._send_steps()
        try:
            await self._shards.run(self._receive)
        finally:
            self.metrics.observe_loss()
            self.scheduler.crash()
            self._grammars.crash()

    async def drain_when_stopping(self, timeout_s: float) -> None:
        """Returns once `stopping` is set and the open requests have ended, or have had their time."""
        await self.stopping.wait()
        if self._num_places:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_closed.wait(), timeout_s)

    def close(self, error: ShoalError) -> None:
        """Fails every request that is still open."""
        self.stopping.set()
        self._final_error = error
        self._intake.close()
        for job in set(self._jobs.values()):
            self._fail(job, error)

    async def _prepare(self, request: Request, arrived_s: float) -> Generation:
        return Generation(request, await self._intake.make_choices(request), arrived_s, self.metrics, self._schedule)

    @contextmanager
    def _holding_places(self, count: int) -> Iterator[None]:
        if not self.is_accepting:
            raise UnavailableError("The server is stopping.")
        if self._num_places + count > self._max_places:
            raise OverloadedError("Model is overloaded")
        self._num_places += count
        self._all_closed.clear()
        try:
            yield
        finally:
            self._num_places -= count
            if not self._num_places:
                self._all_closed.set()

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        if self._final_error:
            raise self._final_error
        if record := current_record.get():
            record.job, job.request_id = job, record.id
        reserving = self._intake.response_memory.reserve(job.estimate_response_bytes())
        with reserving as job.reservation, self._grammars.pin(job.sequences):
            self._jobs |= dict.fromkeys(job.sequences, job)
            try:
                self._schedule(job)
                yield
            finally:
                self._forget(job)

    def _schedule(self, job: Job) -> None:
        self._queue_due(job)
        self._send_steps()

    def _queue_due(self, job: Job) -> None:
        for sequence in job.take_due():
            if sequence in self._jobs:
                self.scheduler.add(sequence)

    def _send_steps(self) -> None:
        while self.scheduler.has_shards and len(self.scheduler.in_flight) < _STEPS_IN_FLIGHT:
            started_s = time.perf_counter()
            if plan := self.scheduler.plan():
                self._shards.send(plan.step, plan.feeds_prompt)
                self.metrics.observe_plan(plan, time.perf_counter() - started_s)
                for sequence in plan.newcomers:
                    if job := self._jobs.get(sequence):
                        job.start(sequence, started_s)
            elif stuck := self.scheduler.find_stuck():
                # The server's condition, and not the request's fault: another server, or a later one, can answer it.
                complaint = "The request outgrew the KV cache, which is smaller since the shards restarted."
                self._fail(self._jobs[stuck], UnavailableError(complaint))
            else:
                return

    def _receive(self, reply: StepReply) -> None:
        received_s = time.perf_counter()
        plan = self.scheduler.in_flight[0]
        progresses = self.scheduler.update(reply)
        recording_s = time.perf_counter() - received_s
        for progress in progresses:
            # It has no job if another sequence of its request failed in this step.
            if job := self._jobs.get(progress.sequence):
                self._outputs.add_progress(job, progress)
                if job.affects_next_step:
                    self._apply_outputs(job)
                    self._pause_if_backed_up(job)
        if reply.grammar_seconds:
            self._add_grammar_times(plan, reply)
        if culprit := self.scheduler.suspects.convicted:
            job = self._jobs[culprit]
            _log_failure(job, "it made the shards crash twice while it ran alone.")
            self._fail(job, GenerationError("This request keeps crashing the model's shards."))
        if self.scheduler.shards_work:
            self.shards_work.set()
        self.metrics.observe_step(plan, reply, recording_s, self._detokenizing_s)
        self._detokenizing_s = 0.0
        self._send_steps()
        self._outputs.start_flush()

    def _flush_job(self, job: Job) -> bool:
        self._apply_outputs(job)
        is_writing = job.notify_reader(self._outputs.note_write_done)
        self._pause_if_backed_up(job)
        return is_writing

    def _pause_if_backed_up(self, job: Job) -> None:
        if job.is_backed_up:
            for sequence in job.sequences:
                self.scheduler.remove(sequence)

    def _apply_outputs(self, job: Job) -> None:
        if not (progresses := job.queued_progresses):
            return
        job.queued_progresses, started_s = {}, time.perf_counter()
        try:
            for progress in progresses.values():
                # The job may have been cancelled while the output was queued.
                if progress.sequence in self._jobs and job.advance(progress, started_s):
                    del self._jobs[progress.sequence]
                    self.scheduler.remove(progress.sequence)
                    self._queue_due(job)
        except ShoalError as error:
            self._fail(job, error)
        except Exception as error:
            # Without the error's own message, which could quote the output.
            _log_failure(job, f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}")
            self._fail(job, GenerationError("The request failed with an internal error."))
        self._detokenizing_s += time.perf_counter() - started_s

    def _add_grammar_times(self, plan: Plan, reply: StepReply) -> None:
        for slot, cpu_s in reply.grammar_seconds.items():
            if job := self._jobs.get(plan.grants[slot].seat.sequence):
                try:
                    job.add_grammar_time(cpu_s)
                except InvalidRequestError as error:
                    self._fail(job, error)

    def _fail_grammar(self, grammar: str, error: ShoalError) -> None:
        for job in {job for sequence, job in self._jobs.items() if sequence.grammar == grammar}:
            _log_failure(job, str(error))
            self._fail(job, error)

    def _fail(self, job: Job, error: ShoalError) -> None:
        self._apply_outputs(job)  # A stream gets its tokens before the error.
        job.fail(error)
        self._forget(job)

    def _forget(self, job: Job) -> None:
        self._outputs.note_write_done(job)
        for sequence in job.sequences:
            if self._jobs.pop(sequence, None):
                self.scheduler.remove(sequence)


def _log_failure(job: Job, cause: str) -> None:
    log.error("Failing request %s: %s", job.request_id, cause, extra={"fields": {"request_id": job.request_id}})
