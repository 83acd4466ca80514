"""A seeded fuzz runner, with limits on memory and on the time of each input.

By default a fuzzer runs a fixed number of inputs. With FUZZ_SECONDS set, as by `make fuzz`, it runs for that long.
Input i is generated from the seed FUZZ_SEED + i, so `FUZZ_SEED=N pytest ...` starts with the input that failed.
"""

import faulthandler
import itertools
import os
import random
import resource
import signal
import sys
import time
from contextlib import contextmanager

import psutil

# The wall-clock timeout, as a multiple of the CPU timeout. It leaves a margin for a busy machine.
_WALL_TIMEOUT_FACTOR = 60


class CpuTimeoutError(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


def run_fuzzer(check_input, quick_input_count, cpu_timeout_s=5, memory_limit_bytes=1 << 30):
    """Calls `check_input(rng)` once for each seed. It generates one input from `rng`, and asserts on the result."""
    first_seed, duration_s = int(os.environ.get("FUZZ_SEED", 0)), float(os.environ.get("FUZZ_SECONDS", 0))
    deadline_s = time.monotonic() + duration_s
    with _limit_memory(memory_limit_bytes):
        for input_count, seed in enumerate(itertools.count(first_seed), 1):
            try:
                with _limit_time(cpu_timeout_s):
                    check_input(random.Random(seed))
            except BaseException as error:
                error.add_note(f"Reproduce with FUZZ_SEED={seed}")
                raise
            if input_count >= quick_input_count and time.monotonic() >= deadline_s:
                break
    print(f"{input_count:,} inputs passed, from seed {first_seed}")


def mutate_sequence(rng, original, fragments, max_mutation_count=4):
    """Randomly inserts `fragments` into a str, bytes or list, and deletes, repeats and truncates slices of it."""
    for _ in range(rng.randint(0, max_mutation_count)):
        start = rng.randint(0, len(original))
        stop = min(len(original), start + rng.choice([1, 1, 4, 32]))
        before, selected, after = original[:start], original[start:stop], original[stop:]
        fragment = rng.choice(fragments)
        mutations = [
            before + fragment + selected + after,
            before + fragment + after,
            before + after,
            before + selected * rng.choice([2, 3, 20]) + after,
            before,
        ]
        (original,) = rng.choices(mutations, weights=[4, 2, 2, 1, 1])
    return original


@contextmanager
def _limit_memory(limit_bytes):
    """An allocation fails once the process has `limit_bytes` more private memory than it has now."""
    previous_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + limit_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, previous_limits)


@contextmanager
def _limit_time(cpu_timeout_s):
    def raise_timeout(signal_number, frame):
        raise CpuTimeoutError(f"One input took more than {cpu_timeout_s} s of CPU time.")

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, cpu_timeout_s)
    # A deadlock uses no CPU time, and a loop in native code runs no signal handler. Either ends the process.
    faulthandler.dump_traceback_later(cpu_timeout_s * _WALL_TIMEOUT_FACTOR, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)
