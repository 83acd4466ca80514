"""Measure how light shoal is: its time to ready, its memory beyond the weights, and its CPU use when idle.

    python benchmarks/startup.py [--model ID] [-- further flags for the launcher]

It starts the server twice on a kernel cache of its own: empty the first time, filled the second. Memory is the
proportional set size, which only Linux reports. It is taken after one short request, whose KV pages count in it.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import urllib.request

import psutil
from huggingface_hub import constants
from serving import Server, serving

from shoal.bench.target import Target
from shoal.bench.workloads import Load
from shoal_launcher.download import resolve_model
from shoal_proto.settings import Settings

IDLE_S = 10


def measure(server: Server) -> dict[str, float]:
    first_reply = Load(Target(server.url), corpus="", seed=0).ask(random.Random(0), 0, 32, 0.7)
    with urllib.request.urlopen(f"{server.url}/info") as reply:
        weight_bytes = sum(shard["weight_bytes"] for shard in json.load(reply)["shards"])
    launcher = psutil.Process(server.pid)
    children = launcher.children(recursive=True)
    return {
        "ready_s": round(server.ready_s, 1),
        "first_request_first_token_ms": round(1000 * first_reply.first_token_s),
        "weights_mb": round(weight_bytes / 1e6),
        "router_and_shards_beyond_weights_mb": round((memory_bytes(children) - weight_bytes) / 1e6),
        "launcher_mb": round(memory_bytes([launcher]) / 1e6),
        "idle_percent_of_a_core": round(100 * idle_share([launcher, *children]), 2),
    }


def memory_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)


def idle_share(processes: list[psutil.Process]) -> float:
    def cpu_s() -> float:
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    before = cpu_s()
    time.sleep(IDLE_S)
    return (cpu_s() - before) / IDLE_S


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()

    resolve_model(Settings(model_id=args.model))
    command = [sys.executable, "-m", "shoal_launcher", "--model-id", "MODEL", "--port", "PORT", *args.flags]
    with tempfile.TemporaryDirectory() as cache:
        # The Hub's cache would otherwise move along with the kernels'.
        env = {"XDG_CACHE_HOME": cache, "HF_HOME": constants.HF_HOME}
        for kernel_cache in ("cold", "warm"):
            with serving("shoal", command, args.model, env) as server:
                print(json.dumps({"kernel_cache": kernel_cache} | measure(server)), flush=True)


if __name__ == "__main__":
    main()
