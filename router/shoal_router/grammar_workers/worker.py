"""A grammar worker: compiles each Layout on a thread, while the main thread enforces the limits."""

import math
import os
import random
import resource
import select
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil
from llguidance import LLMatcher

from shoal_proto.errors import InvalidRequestError, ToolError
from shoal_proto.grammar import WORKER_STACK_BYTES
from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.grammar import Grammars
from shoal_router.grammar_workers.protocol import (
    FAST_LIMITS,
    RESULT_HEADER,
    STARTED,
    CompiledGrammar,
    InternalError,
    Job,
    LimitExceeded,
    Limits,
    Refusal,
    Result,
    decode_message,
    encode_message,
)
from shoal_router.request import Dialect
from shoal_router.scheduling.sequence import GrammarCost
from shoal_router.tools.constraints import Constraints
from shoal_router.tools.layout import Layout
from shoal_router.tools.markup import Markup

_POLL_INTERVAL_S = 0.01
# Address space that is mapped but mostly not resident: the thread's stack and malloc arena, and spare vector capacity.
_ADDRESS_SPACE_MARGIN_BYTES = 512 << 20
_SLOW_NICENESS = 5
# A new process takes about 10 ms of page faults, so a worker is reused until it has grown by this much.
_MAX_REUSED_GROWTH_BYTES = 16 << 20
# A grammar that compiles in less CPU time is too small to have an expensive mask or a large matcher.
_MIN_PROFILED_S = 0.01
# What any compilation adds to a worker's memory, and a compiled grammar does not keep.
_SCRATCH_BYTES = 4 << 20
_MAX_WALK_TOKENS = 64
_MAX_WALK_S = 0.25
_MEASURED_COPY_COUNT = 4


class Worker:
    """Created in the fork server. `serve` runs in a forked process, which must exit when it ends."""

    def __init__(self, vocabulary: Vocabulary, markup: Markup) -> None:
        self._markup = markup
        self._grammars = Grammars(vocabulary)
        self._constraints = Constraints(self._grammars)
        self._address_space_bytes = psutil.Process().memory_info().vms
        self._forked_memory_bytes = self._initial_memory_bytes = _get_private_memory_bytes()
        threading.stack_size(WORKER_STACK_BYTES)

    def serve(self, connection: socket.socket) -> None:
        """Returns after a job that was not small. Returns or raises when the router closes `connection`."""
        # A Rust panic prints its message, which could quote the request.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        _set_soft_limit(resource.RLIMIT_CORE, 0)
        connection.setblocking(True)
        stream, is_reusable = connection.makefile("rb"), True
        while is_reusable and (line := stream.readline()):
            limits = decode_message(line, Limits, self._markup)
            job = decode_message(stream.readline(), Job, self._markup)
            connection.sendall(STARTED)
            result = self._run_job(connection, limits, job)
            data = encode_message(result)
            self._initial_memory_bytes = _get_private_memory_bytes()
            is_small = self._initial_memory_bytes - self._forked_memory_bytes <= _MAX_REUSED_GROWTH_BYTES
            is_reusable = is_small and isinstance(result, CompiledGrammar | Refusal)
            connection.sendall(RESULT_HEADER.pack(len(data), is_reusable) + data)

    def _run_job(self, connection: socket.socket, limits: Limits, job: Job) -> Result:
        started_s, results = time.process_time(), list[Result]()
        # The kernel's limits also apply while native code holds the GIL, and to a single huge allocation.
        _set_soft_limit(resource.RLIMIT_CPU, math.ceil(started_s + limits.cpu_s) + 1)
        _set_soft_limit(
            resource.RLIMIT_AS, self._address_space_bytes + limits.memory_bytes + _ADDRESS_SPACE_MARGIN_BYTES
        )
        thread = threading.Thread(target=lambda: results.append(self._try_compile(job)))
        thread.start()
        while True:
            thread.join(_POLL_INTERVAL_S)
            cpu_s = time.process_time() - started_s
            if _get_private_memory_bytes() - self._initial_memory_bytes > limits.memory_bytes:
                return LimitExceeded(f"takes more than {limits.memory_bytes >> 20} MiB of memory")
            if results:
                return results[0]
            if cpu_s > limits.cpu_s:
                return LimitExceeded(f"takes more than {limits.cpu_s:g} s of CPU time")
            if select.select([connection], [], [], 0)[0]:
                raise EOFError
            # On Linux each thread has its own priority.
            if cpu_s > FAST_LIMITS.cpu_s and thread.native_id and sys.platform == "linux":
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread.native_id, _SLOW_NICENESS)

    def _try_compile(self, job: Job) -> Result:
        try:
            return self._compile(job.layout, job.dialect)
        except InvalidRequestError as error:
            return Refusal(str(error), error.field, isinstance(error, ToolError))
        except RecursionError:
            return LimitExceeded("overflows the compiler's stack: its rules or `$ref`s form too long a chain")
        except MemoryError:
            return LimitExceeded("takes more memory than the compiler may use")
        except BaseException as error:  # A Rust panic is not an Exception.
            return InternalError(f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}")

    def _compile(self, layout: Layout, dialect: Dialect) -> CompiledGrammar:
        started_s = time.thread_time()
        enforced_layout, text = self._constraints.compile(layout, dialect)
        compile_s = time.thread_time() - started_s
        cost = GrammarCost(compile_s, memory_bytes=len(text), matcher_bytes=0)
        if compile_s >= _MIN_PROFILED_S:
            matcher = self._grammars.check(text, dialect.name_of("format"))
            memory_bytes = _get_private_memory_bytes() - self._initial_memory_bytes - _SCRATCH_BYTES
            cost = GrammarCost(compile_s, max(len(text), memory_bytes), _measure_matcher_bytes(matcher))
            _walk_grammar(matcher, time.thread_time() + min(compile_s / 2, _MAX_WALK_S))
        return CompiledGrammar(text, cost, None if enforced_layout is layout else enforced_layout)


def _measure_matcher_bytes(matcher: LLMatcher) -> int:
    initial_bytes = _get_private_memory_bytes()
    copies = [matcher.deep_copy() for _ in range(_MEASURED_COPY_COUNT)]
    return max(0, _get_private_memory_bytes() - initial_bytes) // len(copies)


def _walk_grammar(matcher: LLMatcher, deadline_s: float) -> None:
    """Generates random tokens. The lexer is built lazily, so a later mask can cost far more than the compilation."""
    rng = random.Random(0)
    for _ in range(_MAX_WALK_TOKENS):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if not mask or matcher.is_stopped() or time.thread_time() > deadline_s:
            return
        offset = rng.randrange(mask.bit_length())
        mask >>= offset
        matcher.consume_token(offset + (mask & -mask).bit_length() - 1)


def _set_soft_limit(kind: int, value: int) -> None:
    # It fails if the hard limit is lower.
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _get_private_memory_bytes() -> int:
    """Without pages of shared libraries, which a forked process maps again as it runs."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)
