"""Keeps the engine running from one set of shards to the next, and tells the launcher when they hang."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from shoal_proto.launch import Launch
from shoal_proto.process import Hung, Working, report
from shoal_proto.shard_pb2 import ShardInfo
from shoal_router.capacity import Capacity
from shoal_router.engine import Engine
from shoal_router.shards import ShardLostError, Shards
from shoal_router.tasks import until_first_ends

log = logging.getLogger(__name__)

_Start = Callable[[], Coroutine[Any, Any, None]]

# Covers what does not grow with the weights: compiling, or a machine that is busy with something else.
LEAST_TIMEOUT_S = 300
# For each token of a step, a thread gets through this much of the weights and of a full context's KV cache in a second,
# at the very least. The reference back end on an old processor is ten times as quick.
_SLOWEST_BYTES_PER_S = 1e9
# For a large vision encoder on a CPU.
_IMAGE_S = 300
# A recovery may take this many times as long as the first start.
_RECOVERY_FACTOR = 5
# Idle shards that last this long are not in a crash loop.
_STABLE_S = 60


def step_timeout_s(launch: Launch, capacity: Capacity, shards: list[ShardInfo], num_images: int) -> float:
    """For a step whose sequences have this many images."""
    if launch.settings.step_timeout:
        return launch.settings.step_timeout
    if shards[0].device != "cpu":
        return LEAST_TIMEOUT_S
    context_pages = capacity.max_total_tokens / max(1, shards[0].page_tokens)
    num_bytes = max(shard.weight_bytes + shard.draft_bytes + shard.page_bytes * context_pages for shard in shards)
    tokens_s = shards[0].max_step_tokens * num_bytes / (launch.threads_per_shard * _SLOWEST_BYTES_PER_S)
    return LEAST_TIMEOUT_S + tokens_s + num_images * _IMAGE_S


async def keep_running(
    engine: Engine, shards: Shards, restart: _Start, step_s: Callable[[int], float], first_start_s: float
) -> None:
    """Never returns. Only the launcher ends a process, so a hang is reported, and then met as a broken stream."""
    recovery_s = max(LEAST_TIMEOUT_S, _RECOVERY_FACTOR * first_start_s)
    while True:
        try:
            await until_first_ends(
                engine.run(), _watch_steps(shards, lambda: step_s(engine.num_images)), _vouch(engine, shards)
            )
        except ShardLostError as error:
            log.warning("%s Requests wait until the shards are back.", error)
        lost_s = time.monotonic()
        await until_first_ends(restart(), _watch_recovery(recovery_s))
        engine.metrics.num_restarts += 1
        log.info("The shards are back, after %.1f s.", time.monotonic() - lost_s)


async def _watch_steps(shards: Shards, timeout_s: Callable[[], float]) -> None:
    # In ticks, and not by the clock, so that a machine that was suspended does not blame its shards.
    tick_s, waited_s = min(1, timeout_s() / 8), 0.0
    while True:
        step = shards.awaited_step
        await asyncio.sleep(tick_s)
        waited_s = waited_s + tick_s if step is not None and step == shards.awaited_step else 0
        if waited_s and waited_s >= timeout_s():
            report(Hung(f"A step took more than {timeout_s():g} s (--step-timeout)."))
            await asyncio.Future()


async def _watch_recovery(timeout_s: float) -> None:
    while True:
        await asyncio.sleep(timeout_s)
        report(Hung(f"The shards were not back after {timeout_s:.0f} s."))


async def _vouch(engine: Engine, shards: Shards) -> None:
    while not engine.shards_work.is_set():
        with suppress(TimeoutError):
            await asyncio.wait_for(engine.shards_work.wait(), _STABLE_S)
        # Shards that owe a reply may have lasted only because they hang.
        if shards.awaited_step is None:
            break
    report(Working())
    await asyncio.Future()
