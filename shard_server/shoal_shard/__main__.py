"""`python -m shoal_shard LAUNCH_JSON RANK`, as the launcher starts it."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from shoal_proto.grammar import SHARD_STACK_BYTES
from shoal_proto.launch import Launch
from shoal_proto.process import run_child

RANK = int(sys.argv[2])


def main(launch: Launch) -> None:
    # Every thread that compiles or follows a grammar needs this stack, and `ulimit -s` fixes that of the main thread.
    # Loading moves to the same thread as the steps, since the current device and torch's modes are thread-local.
    threading.stack_size(SHARD_STACK_BYTES)
    ThreadPoolExecutor(1, "model").submit(load_and_serve, launch).result()


def load_and_serve(launch: Launch) -> None:
    # Imported late: torch takes seconds, and the process must already be tied to the launcher's life by then.
    # What it makes lives for good, and searching that for garbage would only lengthen every recovery.
    gc.disable()
    from shoal_shard.loading import load_shard
    from shoal_shard.server import serve

    gc.freeze()
    gc.enable()

    # Loading may import transformers. Young garbage is still collected, since it can hold whole matrices.
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 1_000_000)
    shard = load_shard(launch, RANK)
    gc.set_threshold(*usual)
    serve(shard, launch)


run_child(f"shard {RANK}", main)
