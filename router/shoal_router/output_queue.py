"""Holds the outputs of steps until the event loop has time to detokenize and send them."""

import asyncio
from collections import deque
from collections.abc import Callable

from shoal_router.jobs import Job
from shoal_router.scheduling.progress import Progress

# Jobs are flushed in batches, and a step waits behind the writes of one batch at most. Larger batches cost less, so
# the size doubles for as long as no reply arrives.
MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 64
# A long queue starts with larger batches, which bounds the number of steps for which a job stays queued.
_MAX_BATCH_COUNT = 32
# A batch starts when the writes of the last one are done, since gRPC would queue steps behind all that had started.
# A slow client delays it by this much at most.
_WRITE_TIMEOUT_S = 0.002


class OutputQueue:
    """A FIFO of jobs. Outputs that arrive while a job is queued are merged, and so cost one event and one write."""

    def __init__(self, flush_job: Callable[[Job], bool]) -> None:
        """`flush_job` returns whether it started a write, whose end is then reported to `note_write_done`."""
        self._flush_job = flush_job
        self._jobs: deque[Job] = deque()
        self._writing_jobs: set[Job] = set()
        self._batch_size = MIN_BATCH_SIZE
        self._flush_handle: asyncio.Handle | None = None

    def add_progress(self, job: Job, progress: Progress) -> None:
        if job.queued_progresses is None:
            job.queued_progresses = {progress.sequence: progress}
            self._jobs.append(job)
        elif (earlier := job.queued_progresses.setdefault(progress.sequence, progress)) is not progress:
            earlier.merge(progress)

    def start_flush(self) -> None:
        """To be called after each reply."""
        self._batch_size = max(MIN_BATCH_SIZE, len(self._jobs) // _MAX_BATCH_COUNT)
        self._schedule_batch()

    def note_write_done(self, job: Job) -> None:
        if job in self._writing_jobs:
            self._writing_jobs.remove(job)
            if self._flush_handle and not self._writing_jobs:
                self._flush_handle.cancel()
                self._flush_handle = None
                self._schedule_batch()

    def _schedule_batch(self) -> None:
        if self._jobs and not self._flush_handle:
            delay_s = _WRITE_TIMEOUT_S if self._writing_jobs else 0
            self._flush_handle = asyncio.get_running_loop().call_later(delay_s, self._flush_batch)

    def _flush_batch(self) -> None:
        self._flush_handle = None
        self._writing_jobs.clear()
        for _ in range(min(self._batch_size, len(self._jobs))):
            if self._flush_job(job := self._jobs.popleft()):
                self._writing_jobs.add(job)
            job.queued_progresses = None
        if self._batch_size < _MAX_BATCH_SIZE:
            self._batch_size *= 2
        self._schedule_batch()
