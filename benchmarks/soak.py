"""Mixed requests on two shards that are killed and frozen at random, with disconnects and too small a KV cache.

Every finished answer must equal the one that its request got alone, before any fault. No request may fail, no page may
be lost, and memory must stay flat. Further arguments go to the launcher.
"""

import argparse
import itertools
import json
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from server import MODEL, events, serving, wait_for

NUM_CLIENTS = 12
CACHE_TOKENS = 256
FLAGS = "--num-shards", 2, "--step-timeout", 3, "--max-batch-total-tokens", CACHE_TOKENS, "--speculate", 3
# Of the launcher and the router together, from a third of the way through to the end.
MAX_GROWTH_BYTES = 16 << 20
WORDS = topics["exceptions"].split() + topics["specialnames"].split()
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "legs": {"type": "integer"}, "swims": {"type": "boolean"}},
    "required": ["name", "legs", "swims"],
    "additionalProperties": False,
}


def make_requests(rng, count):
    """Pairs of a route and a body, of each kind in turn."""

    def text(most_words):
        start = 50 * rng.randrange(12)  # So that some share a prefix.
        return " ".join(WORDS[start : start + rng.randint(4, most_words)])

    def sampled():
        return {"temperature": rng.choice([0.7, 1.1]), "top_p": 0.95, "seed": rng.randrange(1 << 30)}

    def chat(question):
        return {"messages": [{"role": "user", "content": question}], "logprobs": True}

    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "animal", "schema": SCHEMA}}}
    kinds = [
        lambda: {"prompt": text(80), "temperature": 0, "logprobs": 2},
        lambda: {"prompt": text(10), "n": 2, "frequency_penalty": 0.4, "logprobs": 1} | sampled(),
        lambda: chat(f"Describe an animal in JSON. {text(6)}") | schema | sampled(),
        # Text that repeats, so that drafts are accepted.
        lambda: {"prompt": f"{text(12)}\n" * 3, "temperature": 0, "logprobs": 0},
        lambda: {"prompt": text(40), "echo": True, "logprobs": 1, "stop": ["\n\n", "that"]} | sampled(),
        lambda: chat(f"Explain this: {text(30)}") | sampled(),
    ]
    bodies = [{"max_tokens": rng.randint(24, 72)} | kind() for kind in itertools.islice(itertools.cycle(kinds), count)]
    return [("/v1/chat/completions" if "messages" in body else "/v1/completions", body) for body in bodies]


def sum_up(replies):
    """Each choice's text, logprobs and finish, however they were cut into chunks."""
    texts, logprobs, finishes = defaultdict(str), defaultdict(list), {}
    for reply in replies:
        assert "error" not in reply, reply
        for choice in reply["choices"]:
            index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
            texts[index] += choice.get("text") or message.get("content") or ""
            scores = choice.get("logprobs") or {}
            logprobs[index] += scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content") or ()]
            finishes[index] = choice.get("finish_reason") or finishes.get(index)
    return texts, logprobs, finishes


def run_client(server, rng, twins, is_over):
    counts = Counter()
    while not is_over.is_set():
        (route, body), twin = rng.choice(twins)
        manner = rng.choices(["whole", "streamed", "abandoned"], [3, 5, 2])[0]
        with server.open(route, body | {"stream": manner != "whole"}) as reply:
            if manner == "abandoned":
                texts, _, _ = sum_up(itertools.islice(events(reply), rng.randrange(12)))
                assert all(twin[0][index].startswith(text) for index, text in texts.items()), body
            else:
                answer = sum_up([json.load(reply)] if manner == "whole" else events(reply))
                assert answer == twin, f"{body}\ngave {answer}\nand alone {twin}"
        counts[manner] += 1
    return counts


def cause_faults(server, rng, count, seconds):
    """Yields after each. Every fourth lands in the recovery from the one before."""
    started_s = time.monotonic()
    numbers = itertools.cycle(rng.sample([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP], 3))
    for index, number in zip(range(count), numbers, strict=False):
        if index % 4 == 2:
            time.sleep(rng.uniform(0, 2.5))
        else:
            wait_until_generating(server)
            time.sleep(max(0, started_s + seconds * (index + rng.random()) / count - time.monotonic()))
        victim = server.child(f"shard {rng.randrange(2)}")
        victim.send_signal(number)
        wait_for(lambda victim=victim: not victim.is_running())
        yield number
    wait_until_generating(server)
    time.sleep(max(0, started_s + seconds - time.monotonic()))


def wait_until_generating(server):
    time.sleep(0.2)  # Replies from before a fault may still be on their way.
    before = server.metric("shoal_generated_tokens_total")
    wait_for(lambda: server.metric("shoal_generated_tokens_total") > before + 50, pause_s=0.2)


def lasting_bytes(server):
    return sum(each.memory_info().rss for each in (psutil.Process(server.process.pid), server.child("router")))


def shard_bytes(server):
    return sum(server.child(f"shard {rank}").memory_info().rss for rank in range(2))


def soak(server, options):
    rng = random.Random(options.seed)
    twins = [(request, sum_up([server.json(*request)])) for request in make_requests(rng, options.requests)]
    first_shard_bytes, router = shard_bytes(server), server.child("router")
    is_over, faults, sizes = threading.Event(), Counter(), []
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        clients = [
            pool.submit(run_client, server, random.Random(rng.random()), twins, is_over) for _ in range(NUM_CLIENTS)
        ]
        try:
            for number in cause_faults(server, rng, options.faults, options.seconds):
                faults[number.name] += 1
                sizes.append(lasting_bytes(server))
                for client in clients:
                    assert not client.done(), client.result()
            # A short run may not have filled the cache yet.
            wait_for(lambda: server.metric("shoal_preemptions_total"), pause_s=0.2)
        finally:
            is_over.set()
        requests = sum((client.result() for client in clients), Counter())

    assert router.is_running() and len(psutil.Process(server.process.pid).children()) == 3
    wait_for(lambda: server.metric("shoal_kv_pages_used") == server.metric("tgi_queue_size") == 0)
    # This could not finish if a page were missing.
    filling = {"prompt": [7] * (CACHE_TOKENS - 2), "max_tokens": 2, "ignore_eos": True}
    assert server.json("/v1/completions", filling)["usage"]["total_tokens"] == CACHE_TOKENS
    names = "shard_restarts", "preemptions", "drafts_accepted", "drafts_proposed", "prefix_hit_tokens"
    totals = {name: int(server.metric(f"shoal_{name}_total")) for name in names}
    assert all(totals.values()), totals
    growth_bytes = lasting_bytes(server) - sizes[len(sizes) // 3]
    shards_growth_bytes = shard_bytes(server) - first_shard_bytes
    assert growth_bytes < MAX_GROWTH_BYTES, f"the launcher and the router grew by {growth_bytes:,} bytes"
    assert shards_growth_bytes < first_shard_bytes / 5, f"the shards grew by {shards_growth_bytes:,} bytes"
    assert "Traceback" not in server.log()
    return (
        f"Passed. Faults: {dict(faults)}. Requests: {dict(requests)}. {totals}.\n"
        f"Memory: launcher and router {growth_bytes / 2**20:+.1f} MiB, shards {shards_growth_bytes / 2**20:+.1f} MiB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--faults", type=int, default=36)
    parser.add_argument("--requests", type=int, default=96, help="different ones, each sent many times")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options, flags = parser.parse_known_args()
    print(f"Seed {options.seed}.", flush=True)
    with serving(*FLAGS, *flags, model=options.model) as server:
        summary = soak(server, options)
    print(summary)


if __name__ == "__main__":
    main()
