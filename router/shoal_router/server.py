"""The router's life: start, serve, drain."""

import asyncio
import gc
import logging
import signal
import sys
import time
from contextlib import suppress
from functools import partial

from shoal_proto.errors import UnavailableError
from shoal_proto.launch import Launch
from shoal_proto.model import describe_model
from shoal_proto.process import GIVE_UP_SIGNAL, announce_ready
from shoal_proto.shard_pb2 import ShardInfo
from shoal_proto.sizes import size_text
from shoal_router.capacity import Capacity, work_out_capacity
from shoal_router.engine import Engine
from shoal_router.intake import Intake
from shoal_router.listeners import listen
from shoal_router.observer import observing
from shoal_router.recovery import keep_running, step_timeout_s
from shoal_router.scheduling.pooling import PoolingScheduler
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.service import Service
from shoal_router.shards import Shards
from shoal_router.tasks import until_first_ends
from shoal_router.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

# While a thread runs Python, the event loop waits this long for the GIL after each system call. The default is 5 ms.
_GIL_SWITCH_INTERVAL_S = 0.0005


async def serve(launch: Launch) -> None:
    """Runs until SIGTERM, or until the launcher gives up on the shards."""
    task = asyncio.current_task()
    assert task
    # Until the ports open there is nothing to drain.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    shards = Shards(launch)
    try:
        with suppress(asyncio.CancelledError):
            await _serve(launch, shards)
    finally:
        await shards.close()


async def _serve(launch: Launch, shards: Shards) -> None:
    started_s, settings = time.monotonic(), launch.settings
    model = describe_model(launch.model_folder)
    tokenizer = load_tokenizer(launch.model_folder, settings)
    capacity = work_out_capacity(launch, model, await shards.describe())
    intake = Intake(launch, tokenizer, model, capacity)
    intake.start()
    start_shards = partial(shards.start, capacity.num_pages, intake.vocabulary)
    await start_shards()
    _log_memory(launch, capacity, shards.infos)

    scheduler = Scheduler(settings.prefix_caching) if model.task == "generate" else PoolingScheduler()
    engine = Engine(model.task, intake, scheduler, shards, capacity)
    step_s, first_start_s = partial(step_timeout_s, launch, capacity, shards.infos), time.monotonic() - started_s
    async with (
        observing(settings, engine) as observer,
        listen(Service(launch, model, shards.infos, capacity, tokenizer, intake, engine, observer)) as ports,
    ):
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, engine.stopping.set)
        loop.add_signal_handler(GIVE_UP_SIGNAL, engine.close, UnavailableError("The server's shards keep failing."))
        # What start-up made lives for good. Without this, each full collection walks it and stalls every stream.
        gc.freeze()
        announce_ready(port=ports[0], grpc_port=ports[1])
        try:
            await until_first_ends(
                keep_running(engine, shards, start_shards, step_s, first_start_s),
                engine.drain_when_stopping(settings.graceful_termination_timeout),
            )
        finally:
            engine.close(UnavailableError("The server stopped before the request finished."))


def _log_memory(launch: Launch, capacity: Capacity, shards: list[ShardInfo]) -> None:
    if not capacity.num_pages:
        weights = size_text(sum(shard.weight_bytes for shard in shards))
        log.info("The weights take %s. A text may have %s tokens.", weights, f"{capacity.max_input_tokens:,}")
        return
    log.info(
        "Memory budget %s: weights %s, drafting %s, KV cache up to %s (%s tokens). A request may have %s tokens.",
        size_text(launch.memory_budget_bytes),
        size_text(sum(shard.weight_bytes for shard in shards)),
        size_text(sum(shard.draft_bytes for shard in shards)),
        size_text(capacity.cache_bytes),
        f"{capacity.cache_tokens:,}",
        f"{capacity.max_total_tokens:,}",
    )
