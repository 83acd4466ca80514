"""Schedules compilations on grammar workers, and caches their results."""

import asyncio
import logging
import socket
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from weakref import WeakValueDictionary

from shoal_proto.errors import GenerationError, InvalidRequestError, OverloadedError, ToolError, UnavailableError
from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.grammar_workers.fork_server import ForkServer
from shoal_router.grammar_workers.protocol import (
    FAST_LIMITS,
    MAX_LIMITS,
    RESULT_HEADER,
    STARTED,
    CompiledGrammar,
    Job,
    LimitExceeded,
    Limits,
    Refusal,
    Result,
    decode_message,
    encode_message,
)
from shoal_router.request import Dialect
from shoal_router.tools.layout import Layout
from shoal_router.tools.markup import Markup

log = logging.getLogger(__name__)

# With MAX_LIMITS, and with FAST_LIMITS for each of small and large jobs.
_WORKER_COUNT = 2
_SMALL_JOB_BYTES = 16 << 10
_MAX_CACHE_ENTRIES = 4096
_MAX_CACHE_BYTES = 64 << 20
_START_ATTEMPTS = 2
# A worker that dies cannot report the cause.
_CRASHED = LimitExceeded("exceeds the compiler's stack or memory, as too long a chain of rules or `$ref`s does")


class GrammarWorkerPool:
    def __init__(self, vocabulary: Vocabulary, markup: Markup) -> None:
        self._vocabulary, self._markup = vocabulary, markup
        self._fork_server: ForkServer | None = None
        self._unrestricted_workers = asyncio.Semaphore(_WORKER_COUNT)
        self._small_job_workers = asyncio.Semaphore(_WORKER_COUNT)
        self._large_job_workers = asyncio.Semaphore(_WORKER_COUNT)
        self._connections: set[asyncio.StreamWriter] = set()
        self._is_closed = False
        # Encoded results by the digest of their job, least recently used first.
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cache_bytes = 0
        self._job_locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    def start(self) -> ForkServer:
        """Starts the fork server, unless it is running. Otherwise the first compilation does."""
        self._fork_server = self._fork_server or ForkServer(self._vocabulary, self._markup)
        return self._fork_server

    def close(self) -> None:
        """Ends every worker. Their requests raise UnavailableError."""
        self._is_closed = True
        for writer in self._connections:
            writer.transport.abort()
        self._stop_fork_server()

    async def compile(self, layout: Layout, dialect: Dialect) -> tuple[Layout, CompiledGrammar]:
        """Returns the layout that can be enforced, and its grammar. Cancelling the call ends its worker."""
        job = encode_message(Job(layout, dialect))
        key = sha256(job).digest()
        # Concurrent requests with one grammar compile it once.
        async with self._job_locks.setdefault(key, asyncio.Lock()):
            if key in self._cache:
                self._cache.move_to_end(key)
                result: Result = decode_message(self._cache[key], Result, self._markup)
            elif (result := await self._run_job(job)) is not _CRASHED:  # The OOM killer can end any worker.
                self._add_to_cache(key, result)
        match result:
            case CompiledGrammar():
                return result.layout or layout, result
            case Refusal():
                raise (ToolError if result.is_tool_error else InvalidRequestError)(result.message, result.field)
            case LimitExceeded():
                raise _build_limit_error(layout, dialect, result)
        log.error("A grammar worker failed with %s", result.traceback)
        raise GenerationError("The request failed with an internal error.")

    async def _run_job(self, job: bytes) -> Result:
        # While slow jobs occupy the unrestricted workers, a fast job must not wait for them.
        if self._unrestricted_workers.locked():
            async with self._small_job_workers if len(job) <= _SMALL_JOB_BYTES else self._large_job_workers:
                if not isinstance(result := await self._run_worker(job, FAST_LIMITS), LimitExceeded):
                    return result
        async with self._unrestricted_workers:
            return await self._run_worker(job, MAX_LIMITS)

    async def _run_worker(self, job: bytes, limits: Limits) -> Result:
        message, failure_count = encode_message(limits) + job, 0
        while failure_count < _START_ATTEMPTS:
            self._check_open()
            fork_server, was_idle = None, False
            with suppress(OSError, asyncio.IncompleteReadError):
                fork_server = self.start()
                was_idle = bool(fork_server.idle_workers)
                with fork_server.idle_workers.pop() if was_idle else fork_server.fork_worker() as worker:
                    result, is_reusable = await self._exchange_messages(worker, message)
                    if is_reusable and fork_server is self._fork_server:
                        fork_server.idle_workers.append(worker.dup())
                    return result
            self._check_open()
            if not was_idle:
                failure_count += 1
                if fork_server and fork_server is self._fork_server:
                    log.warning("Restarting the grammar fork server, which did not start a worker.")
                    self._stop_fork_server()
        raise OverloadedError("The server cannot start a process to compile the grammar.")

    async def _exchange_messages(self, worker: socket.socket, message: bytes) -> tuple[Result, bool]:
        """Also returns whether the worker is reusable. Raises OSError or IncompleteReadError if it does not start."""
        reader, writer = await asyncio.open_unix_connection(sock=worker.dup())
        self._connections.add(writer)
        try:
            self._check_open()
            writer.write(message)
            await reader.readexactly(len(STARTED))
            with suppress(OSError, asyncio.IncompleteReadError):
                length, is_reusable = RESULT_HEADER.unpack(await reader.readexactly(RESULT_HEADER.size))
                return decode_message(await reader.readexactly(length), Result, self._markup), is_reusable
        finally:
            self._connections.remove(writer)
            writer.transport.abort()
        self._check_open()
        return _CRASHED, False

    def _stop_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.close()
        self._fork_server = None

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnavailableError("The server stopped before the request finished.")

    def _add_to_cache(self, key: bytes, result: Result) -> None:
        self._cache[key] = data = encode_message(result)
        self._cache_bytes += len(data)
        while self._cache_bytes > _MAX_CACHE_BYTES or len(self._cache) > _MAX_CACHE_ENTRIES:
            self._cache_bytes -= len(self._cache.popitem(last=False)[1])


def _build_limit_error(layout: Layout, dialect: Dialect, exceeded: LimitExceeded) -> InvalidRequestError:
    fields = [dialect.name_of(field) for field in ("format", "tools") if getattr(layout, field)] or ["messages"]
    error_type = InvalidRequestError if layout.format else ToolError
    names = " with ".join(f"`{field}`" for field in fields)
    return error_type(f"{names} is too complex. Compiling its grammar {exceeded.reason}.", fields[0])
