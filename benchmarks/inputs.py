"""Send inputs past each limit, and large ones within the limits, to a router under a cap on memory and CPU time.

    python benchmarks/inputs.py [launcher flags]

For each: the status, the seconds until the reply, the router's CPU seconds and peak growth in memory, and the longest
wait for /health meanwhile, which is the longest that it stalled other streams. Fails if an input gets the wrong status,
or a refusal takes a second. Linux only.
"""

import gzip
import http.client
import json
import re
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from server import serving

MORE_BYTES = 1 << 30
MORE_CPU_S = 60
MB = 1_000_000
PROSE = " ".join(topics.values())
CHAT = "/v1/chat/completions"

# A name, a path, a body, and the status that it must get.
Case = tuple[str, str, Any, int]


def prose(num_chars: int) -> str:
    return (PROSE * (num_chars // len(PROSE) + 1))[:num_chars]


def chat(content: Any = "Hi", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def fill(unit: bytes, count: int) -> bytes:
    return b'{"prompt": [%b%b]}' % ((unit + b",") * (count - 1), unit)


def schema(num_fields: int) -> dict[str, Any]:
    fields = {f"field_{index}": {"type": "string"} for index in range(num_fields)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def tools(count: int) -> list[Any]:
    return [{"type": "function", "function": {"name": f"tool_{i}", "parameters": schema(2)}} for i in range(count)]


def refused() -> Iterator[Case]:
    yield "body of 40 MB", CHAT, chat(prose(40 * MB)), 413
    yield "300 MB, gzipped", CHAT, gzip.compress(b" " * 300 * MB, 1), 413
    yield "30 MB of nesting", CHAT, b"[" * 30 * MB, 400
    yield "30 MB of empty lists", "/v1/completions", fill(b"[]", 10 * MB), 400
    yield "30 MB of token ids", "/v1/completions", fill(b"5", 15 * MB), 400
    yield "1.9 million token ids", "/v1/completions", fill(b"5000", 1_900_000), 400
    yield "1.9 million prompts", "/v1/completions", fill(b'"a prompt"', 1_900_000), 400
    yield "30 MB of prompt", "/v1/completions", {"prompt": prose(30 * MB)}, 400
    yield "30 MB of escapes", "/generate", {"inputs": 'é"\\' * 3 * MB}, 422
    yield "30 MB of message", "/v1/messages", chat(prose(30 * MB)), 400
    yield "30 MB to tokenise", "/tokenize", {"inputs": prose(30 * MB)}, 422
    yield "60,000 messages", CHAT, chat() | {"messages": chat()["messages"] * 60_000}, 400
    yield "60,000 items", "/v1/responses", {"input": [{"role": "assistant", "content": "Hi"}] * 60_000}, 400
    yield "60,000 parts", "/v1/messages", chat([{"type": "text", "text": "Hi "}] * 60_000), 400
    yield "schema of 60,000 fields", CHAT, chat(guided_json=schema(60_000)), 400
    yield "regex of 30 MB", CHAT, chat(guided_regex="a" * 30 * MB), 400
    yield "a million strings to pick from", CHAT, chat(guided_choice=list(map(str, range(MB)))), 400
    yield "5,000 tools", CHAT, chat(tools=tools(5000)), 400
    yield "a million stop strings", CHAT, chat(stop=["stop"] * MB), 400
    yield "a stop string of 30 MB", CHAT, chat(stop="a" * 30 * MB), 400
    yield "150,000 logit biases", CHAT, chat(logit_bias=dict.fromkeys(range(150_000), 1)), 400
    yield "a billion choices", CHAT, chat(n=10**9), 400
    yield "30,000 images", CHAT, chat([{"type": "image_url", "image_url": {"url": "data:,"}}] * 30_000), 400


def growing() -> Iterator[Case]:
    """Each at a usual size, and at ten times that."""
    for scale in (1, 10):
        yield (
            f"prompt of {200 * scale:,} tokens",
            "/v1/completions",
            {"prompt": [5] * 200 * scale, "max_tokens": 1},
            200,
        )
    for scale in (1, 10):
        yield f"{20 * scale} messages", CHAT, chat() | {"messages": chat()["messages"] * 20 * scale}, 200
    for scale in (1, 10):
        yield f"schema of {30 * scale} fields", CHAT, chat(guided_json=schema(30 * scale)), 200
    for scale in (1, 10):
        yield f"{8 * scale} choices", CHAT, chat(n=8 * scale, max_tokens=8, logprobs=True, top_logprobs=20), 200
    for scale in (1, 10):
        yield f"{100 * scale:,} kB to tokenise", "/tokenize", {"inputs": prose(100_000 * scale)}, 200
    for scale in (1, 10):
        truncated = {"inputs": prose(3 * MB * scale), "parameters": {"truncate": 50, "max_new_tokens": 1}}
        yield f"{3 * scale} MB, truncated", "/generate", truncated, 200


def send(address: str, path: str, data: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds that it took."""
    headers = {"Content-Type": "application/json"}
    if data and data.startswith(b"\x1f\x8b"):
        headers["Content-Encoding"] = "gzip"
    started = time.perf_counter()
    with closing(http.client.HTTPConnection(address, timeout=MORE_CPU_S)) as connection:
        connection.request("POST" if data else "GET", path, data, headers)
        reply = connection.getresponse()
        reply.read()
    return reply.status, time.perf_counter() - started


def measure(address: str, router: Any, path: str, body: Any) -> dict[str, float]:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # Resets the peak.
    rss, cpu_s, waits_s = router.memory_info().rss, sum(router.cpu_times()[:2]), []
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send, address, path, data)
        while not waits_s or not sending.done():
            waits_s.append(send(address, "/health")[1])
            time.sleep(0.02)
    status, seconds = sending.result()
    (peak_kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{router.pid}/status").read_text())
    return {
        "status": status,
        "seconds": round(seconds, 2),
        "cpu_s": round(sum(router.cpu_times()[:2]) - cpu_s, 2),
        "more_mb": round((1024 * int(peak_kib) - rss) / MB),
        "stall_ms": round(1000 * max(waits_s)),
    }


def main() -> None:
    failures = []
    with serving("--tool-parser", "hermes", *sys.argv[1:]) as server:
        router = server.child("router")
        router.rlimit(resource.RLIMIT_DATA, (router.memory_info().data + MORE_BYTES,) * 2)
        router.rlimit(resource.RLIMIT_CPU, (int(sum(router.cpu_times()[:2])) + MORE_CPU_S,) * 2)
        for cases in (refused(), growing()):
            for name, path, body, status in cases:
                row = measure(server.url.removeprefix("http://"), router, path, body)
                print(json.dumps({"input": name} | row), flush=True)
                if row["status"] != status or (status != 200 and row["seconds"] >= 1):
                    failures.append(name)
    if failures:
        raise SystemExit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
