"""Measures the pause in open streams when a shard is killed. Further arguments go to the launcher."""

import argparse
import os
import signal
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from server import MODEL, events, serving

STREAM = {"max_tokens": 4000, "ignore_eos": True, "stream": True}
# Longer than any step, and shorter than any recovery.
PAUSE_S = 0.5


def pause_after_a_kill_s(server, num_streams):
    """From the kill until the last stream to resume has a new token."""
    pid = server.json("/info")["shards"][-1]["pid"]
    with ExitStack() as stack:
        bodies = [STREAM | {"prompt": f"Story {index}. Once upon a time"} for index in range(num_streams)]
        streams = [events(stack.enter_context(server.open("/v1/completions", body))) for body in bodies]
        for stream in streams:
            for _ in range(32):
                next(stream)
        os.kill(pid, signal.SIGKILL)
        killed_s = time.perf_counter()
        time.sleep(PAUSE_S)
        num_before = server.metric("shoal_generated_tokens_total")
        while server.metric("shoal_generated_tokens_total") == num_before or server.metric("tgi_queue_size"):
            time.sleep(0.05)
        return time.perf_counter() - killed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--kills", type=int, default=3)
    options, flags = parser.parse_known_args()
    with serving(*flags, model=options.model) as server:
        pauses_s = [pause_after_a_kill_s(server, options.streams) for _ in range(options.kills)]
    print(f"Streams resumed after {statistics.median(pauses_s):.2f} s (median), and {max(pauses_s):.2f} s at most.")


if __name__ == "__main__":
    main()
