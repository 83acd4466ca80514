"""Times small requests and /health while other requests are expensive: pathological grammars and large tokenizations.

Further arguments go to the launcher.
"""

import argparse
import http.client
import itertools
import json
import multiprocessing
import statistics
import sys
import time
import urllib.parse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from pathological_grammars import build_gbnf_chain, build_lark_chain, build_optional_chain, build_ref_chain
from server import MODEL, serving

TIMEOUT_S = 60
IDLE_DURATION_S = 3
COMPLETIONS = "/v1/completions"


def build_completion(**structured_outputs):
    return COMPLETIONS, {"prompt": "The answer is", "max_tokens": 2, "structured_outputs": structured_outputs}


def build_loads():
    pathological = [build_gbnf_chain(10_000 + index) for index in range(5)]
    pathological += [build_ref_chain(1000), build_lark_chain(10_000), build_optional_chain(20_000)]
    chat = {"messages": [{"role": "user", "content": "<|im_end|>" * 3_000_000}], "max_tokens": 1}
    return {
        "Idle": [],
        "8 pathological grammars": [build_completion(**{format.kind: format.value}) for format in pathological],
        "10 /tokenize of 200 KB": [("/tokenize", {"inputs": "a," * 100_000})] * 10,
        "/tokenize of 2 MB": [("/tokenize", {"inputs": "The quick brown fox. " * 99_000})],
        "30 MB of control tokens": [("/v1/chat/completions", chat | {"truncate_prompt_tokens": 16})],
    }


def send_request(url, path, body=None):
    """Returns the status."""
    with closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=TIMEOUT_S)) as connection:
        data = body and json.dumps(body)
        connection.request("POST" if body else "GET", path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        response.read()
        return response.status


def send_load(url, name):
    if not (requests := build_loads()[name]):
        return time.sleep(IDLE_DURATION_S)
    with ThreadPoolExecutor(len(requests)) as threads:
        futures = [threads.submit(send_request, url, *request) for request in requests]
    return dict(Counter(repr(future.exception() or future.result()) for future in futures))


def measure_latencies(url, requests, load):
    latencies_ms = []
    while not (latencies_ms and load.done()):
        started_s = time.perf_counter()
        assert send_request(url, *next(requests)) == 200
        latencies_ms.append(1000 * (time.perf_counter() - started_s))
        time.sleep(0.1)
    return f"{statistics.median(latencies_ms):.0f} / {max(latencies_ms):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--loads", nargs="+", default=list(build_loads()), choices=list(build_loads()))
    options, flags = parser.parse_known_args()
    probes = {
        "/health": itertools.repeat(("/health",)),
        "Cached grammar": itertools.repeat(build_completion(regex=" (yes|no)")),
        "New grammar": (build_completion(regex=f" (yes|no|x{index})") for index in itertools.count()),
    }
    # The load comes from another process, so that making it does not slow the timing.
    load_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with serving(*flags, model=options.model) as server, load_process, ThreadPoolExecutor(len(probes)) as threads:
        load_process.submit(send_load, server.url, "Idle").result()
        assert send_request(server.url, *next(probes["Cached grammar"])) == 200
        print("Median / maximum latency in ms\n")
        print(f"| Load | {' | '.join(probes)} | The load's statuses |\n|{'---|' * (len(probes) + 2)}")
        for name in options.loads:
            load = load_process.submit(send_load, server.url, name)
            cells = [threads.submit(measure_latencies, server.url, requests, load) for requests in probes.values()]
            print(f"| {name} | {' | '.join(cell.result() for cell in cells)} | {load.result() or ''} |", flush=True)


if __name__ == "__main__":
    main()
