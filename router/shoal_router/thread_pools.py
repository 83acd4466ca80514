"""Runs CPU-bound work off the event loop, in a thread pool for each size class, so small work never waits for large."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# More than this on the event loop would show as a gap in other requests' streams.
MAX_INLINE_MS = 1
# Characters to tokenize, or token ids to check and copy.
CHARS_PER_MS = 4096
# Few, because the threads take their cycles from the kernels.
THREADS_PER_CLASS = 2
_POOLS = {
    max_cost_ms: ThreadPoolExecutor(THREADS_PER_CLASS, f"up-to-{max_cost_ms}-ms")
    for max_cost_ms in (8, 32, 256, math.inf)
}


async def run_by_cost(cost_ms: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`cost_ms` estimates the call's CPU time. Cancelling drops a call that has not started."""
    if cost_ms <= MAX_INLINE_MS:
        return function(*arguments)
    pool = next(pool for max_cost_ms, pool in _POOLS.items() if cost_ms <= max_cost_ms)
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
