"""Run one list of prompts of mixed lengths through `Engine`, `shoal batch`, HTTP and vLLM's offline engine.

    python benchmarks/offline.py [--model ID] [--prompts 500] [--only engine,batch,http,vllm]

All get the same conversations, greedy, for up to 32 tokens. Each entrant has a fresh process
and an empty prefix cache, and its loading is not timed. shoal's three must give the same texts.
"""

import argparse
import dataclasses
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from serving import serving

import shoal
from shoal.bench.workloads import FORMS, SUBJECTS, default_corpus, user

HERE = Path(__file__).resolve().parent
OPTIONS = {"max_tokens": 32, "temperature": 0}
# The words of the note before a task: most prompts are short, and a few are long.
MAX_NOTE_WORDS, MEAN_NOTE_WORDS = 500, 20
HTTP_CONNECTIONS = 256

Conversations = list[list[dict[str, str]]]


class Run(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    texts: list[str]


def make_conversations(count: int) -> Conversations:
    rng, words = random.Random(0), default_corpus().split()

    def task(number: int) -> str:
        length = min(MAX_NOTE_WORDS, int(rng.expovariate(1 / MEAN_NOTE_WORDS)))
        start = rng.randrange(len(words) - length)
        note = " ".join(words[start : start + length])
        return f"Note {number}.\n{note}\n\nSet that note aside. {rng.choice(FORMS).format(rng.choice(SUBJECTS))}"

    return [[user(task(number))] for number in range(count)]


def run_engine(model: str, conversations: Conversations, _: Path) -> Run:
    with shoal.Engine(model) as engine:
        started = time.perf_counter()
        results = engine.chat(conversations, **OPTIONS)
        seconds = time.perf_counter() - started
    return tally(seconds, [vars(result) | dataclasses.asdict(result.usage) for result in results])


def run_batch(model: str, conversations: Conversations, folder: Path) -> Run:
    command = [sys.executable, "-m", "shoal", "batch", save(conversations, folder), "--model-id", model]
    totals = subprocess.check_output([*command, "--output", folder / "batch.jsonl"], text=True)
    run = tally(0, load(folder / "batch.jsonl"))
    (rate,) = re.findall(r"([\d,.]+) output tokens/s", totals)
    return run._replace(seconds=run.output_tokens / float(rate.replace(",", "")))


def run_http(model: str, conversations: Conversations, _: Path) -> Run:
    def ask(messages: list[dict[str, str]]) -> dict[str, Any]:
        body = json.dumps({"messages": messages} | OPTIONS).encode()
        request = urllib.request.Request(
            f"{server.url}/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)
        return reply["usage"] | {"text": reply["choices"][0]["message"]["content"]}

    command = [sys.executable, "-m", "shoal_launcher", "--model-id", "MODEL", "--port", "PORT"]
    with serving("shoal", command, model, {}) as server, ThreadPoolExecutor(HTTP_CONNECTIONS) as pool:
        started = time.perf_counter()
        rows = list(pool.map(ask, conversations))
        return tally(time.perf_counter() - started, rows)


def run_vllm(model: str, conversations: Conversations, folder: Path) -> Run:
    script = [HERE / "offline_vllm.py", model, save(conversations, folder), folder / "vllm.json"]
    ended = subprocess.run([HERE / "peer.sh", "vllm", model, "python", *script], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"vLLM failed: {ended.stderr[-2000:]}")
    return tally(**json.loads((folder / "vllm.json").read_text()))


def save(conversations: Conversations, folder: Path) -> Path:
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps({"messages": messages} | OPTIONS) + "\n" for messages in conversations))
    return path


def load(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def tally(seconds: float, rows: list[dict[str, Any]]) -> Run:
    prompt_tokens, output_tokens = (sum(row[name] for row in rows) for name in ("prompt_tokens", "completion_tokens"))
    return Run(seconds, prompt_tokens, output_tokens, [row["text"] for row in rows])


ENTRANTS = {"engine": run_engine, "batch": run_batch, "http": run_http, "vllm": run_vllm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--only", default=",".join(ENTRANTS), help="comma-separated entrants")
    args = parser.parse_args()

    conversations, runs, rates = make_conversations(args.prompts), {}, {}
    print(f"{'':8}{'seconds':>9}{'prompt tokens':>15}{'output tokens':>15}{'output tokens/s':>17}")
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory() as folder:
            run = runs[name] = ENTRANTS[name](args.model, conversations, Path(folder))
        rates[name] = run.output_tokens / run.seconds
        print(f"{name:8}{run.seconds:9.1f}{run.prompt_tokens:15}{run.output_tokens:15}{rates[name]:17.1f}", flush=True)
    for name, other in product(("engine", "batch"), ("http", "vllm")):
        if name in rates and other in rates:
            print(f"{name} / {other}: {rates[name] / rates[other]:.2f}x")
    if len({tuple(run.texts) for name, run in runs.items() if name != "vllm"}) > 1:
        raise SystemExit("shoal's entrants gave different texts.")


if __name__ == "__main__":
    main()
