import gzip
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from fake_shard import NOT_FINITE
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from server import wait_for

from shoal.batch import endpoint, pipeline, source
from shoal.batch.identity import describe_settings
from shoal_proto.fingerprint import fingerprint
from shoal_proto.settings import Settings

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}
# Prompts that start alike, so that the prefix cache serves whichever come later.
SHARED = "The tide comes in twice a day, and goes out as often. " * 3
ROWS = [
    {"id": "first", "prompt": SHARED},
    {"messages": HELLO, "temperature": 0, "label": "kept by the user"},
    {"id": 3, "prompt": "Zoë’s 🐟\u2028", "n": 2, "max_tokens": 3.0},  # noqa: RUF001
    {"id": "bad", "prompt": "Hello", "top_p": 7},
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "gpt", "messages": HELLO}},
    {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": SHARED, "stream": True}},
    {"custom_id": "c", "method": "POST", "url": "/v1/responses", "body": {"input": SHARED}},
]
END = 2
STORED = Path(__file__).with_name("stored")


def jsonl(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows)


class Job:
    def __init__(self, folder, command, url):
        self.input, self.output, self.record = (folder / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.job"))
        self.url, self._command = url, command
        self.input.write_text(jsonl(ROWS))

    def words(self, *flags):
        return ["batch", self.input, "--output", self.output, "--url", self.url, "--max-tokens", "6", *flags]

    def run(self, *flags):
        return self._command(*self.words(*flags))

    def afresh(self, *flags):
        self.output.unlink(missing_ok=True)
        result = self.run(*flags)
        assert result.status in (0, 3), result.err
        return self.output.read_bytes()

    def answers(self, rows, *flags):
        self.input.write_text(jsonl(rows))
        return [json.loads(line) for line in self.afresh(*flags).decode().splitlines()]

    def start(self, *flags):
        return subprocess.Popen([sys.executable, "-m", "shoal", *self.words(*flags)], stdout=subprocess.DEVNULL)

    def refuses(self, cause, *flags):
        before = self.output.read_bytes()
        result = self.run(*flags)
        assert (result.status, self.output.read_bytes()) == (1, before)
        assert cause in result.err


@pytest.fixture
def job(tmp_path, command, router):
    return Job(tmp_path, command, router.url)


def test_rows_get_the_answers_of_http_in_order(job, router):
    first, second, third, bad, *_ = job.answers([ROWS[0] | {"seed": 5}, *ROWS[1:]])
    expected = router.openai.completions.create(model="any", prompt=SHARED, max_tokens=6, seed=5)
    assert first == {
        "id": "first",
        "text": expected.choices[0].text,
        "finish_reason": "length",
        "prompt_tokens": expected.usage.prompt_tokens,
        "completion_tokens": 6,
    }
    expected = router.openai.chat.completions.create(model="any", messages=HELLO, max_tokens=6, temperature=0)
    assert (second["id"], second["text"]) == ("row-2", expected.choices[0].message.content)
    assert (third["id"], third["completion_tokens"], len({each["text"] for each in third["choices"]})) == (3, 6, 2)
    assert (bad["id"], bad["line"]) == ("bad", 4) and "`top_p`" in bad["error"]


def test_openais_rows_get_its_output_format(job):
    refused = {"custom_id": "d", "url": "/v1/completions", "body": {"prompt": [1] * 2000}}
    *good, long, broken, lost = job.answers([*ROWS[4:], refused, "{", {"custom_id": "e", "url": "/x", "body": {}}])
    for row, id, kind in zip(good, "abc", (ChatCompletion, Completion, Response), strict=True):
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == (id, None, 200)
        assert kind.model_validate(row["response"]["body"]).usage.total_tokens > 6
    assert (long["response"]["status_code"], long["error"]["code"]) == (400, "context_length_exceeded")
    assert [(row["response"], row["line"]) for row in (broken, lost)] == [(None, 5), (None, 6)]
    assert len({row["id"] for row in (*good, long, broken, lost)}) == 6


def test_seeds_are_those_that_the_format_defines(job, router):
    job.answers([{"prompt": "Hello"}, "", {"prompt": "Hello"}], "--seed", 7, "--concurrency", 1)
    expected = [int(hashlib.sha256(text).hexdigest()[:12], 16) for text in (b"7/1/seed", b"7/2/seed")]
    assert [each.sampling.seed for each in router.model.admissions[-2:]] == expected


def test_tool_calls_have_the_same_ids_in_every_run(job, router):
    body = {"messages": HELLO, "tools": [TOOL]}
    responses = {"input": "Hi", "tools": [{"type": "function"} | TOOL["function"]]}
    rows = [body, {"url": "/v1/chat/completions", "body": body}]
    rows.append({"url": "/v1/responses", "body": responses})
    with router.saying('<think>Hm</think><tool_call>{"name": "wait", "arguments": {}}</tool_call>', END):
        first, second = (job.answers(rows, "--max-tokens", 40) for _ in range(2))
    assert first == second
    assert first[0]["tool_calls"][0]["id"].startswith("call_") and first[0]["reasoning"] == "Hm"
    assert [item["type"] for item in first[2]["response"]["body"]["output"]] == ["reasoning", "function_call"]


def test_bad_rows_fail_alone_with_their_line(job, router, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_CHARS", 100_000)
    causes = {
        '{"prompt": "cut': "JSON",
        "[1]": "JSON object",
        '{"prompt": "a", "seed": NaN}': "no NaN",
        '{"prompt": "\\ud800"}': "JSON",
        '{"a": ' + "[" * 20_000: "JSON",
        '{"text": "Hello"}': "`prompt` or `messages`",
        '{"prompt": ["a", "b"]}': "one text",
        '{"prompt": "a", "max_new_tokens": 1}': "`max_tokens`",
        '{"prompt": "a", "Temperature": 1}': "`temperature`",
        '{"prompt": "a", "choice": ["yes", "no"]}': "`guided_choice`",
        json.dumps({"prompt": "a" * 70_000}): "--payload-limit",
        json.dumps({"prompt": "a" * 350_000}): "100,000 characters",
    }
    *bad, good = job.answers(["", *causes, {"prompt": "Hello"}])
    assert [row["line"] for row in bad] == list(range(2, 14))
    assert [cause in row["error"] for row, cause in zip(bad, causes.values(), strict=True)] == [True] * 12
    assert (good["id"], good["finish_reason"]) == ("row-13", "length")
    assert job.run().status == 3
    with router.saying(NOT_FINITE):
        assert "not finite" in job.answers([{"prompt": "Hello"}])[0]["error"]


def test_system_and_extra_body_are_applied(job, router):
    with_system = [{"role": "system", "content": "Be brief."}, *HELLO]
    options = {"seed": 1, "max_tokens": 3, "return_token_ids": True}
    nested = {"messages": HELLO, "system": "Be brief.", "max_tokens": 5, "extra_body": options}
    rows = [{"id": 1, "messages": with_system} | options, {"id": 1} | nested]
    expected, plain, wrapped = job.answers([*rows, {"url": "/v1/chat/completions", "body": nested}])
    assert plain == expected and len(plain["token_ids"]) == 3
    assert plain["prompt_token_ids"] == list(router.model.admissions[-1].tokens)
    assert wrapped["response"]["body"]["choices"][0]["token_ids"] == plain["token_ids"]


def test_a_row_far_over_the_payload_limit_fails_alone(job):
    huge, good = job.answers([{"prompt": "a" * 20_000_000}, {"prompt": "Hello"}], "--retry-for", 0)
    assert "--payload-limit" in huge["error"] and good["finish_reason"] == "length"


def test_a_clean_run_prints_its_totals(job):
    job.input.write_text(jsonl([{"prompt": "The tide"}] * 2))
    result = job.run()
    assert result.status == 0
    assert result.out.startswith("2 rows, 4 input tokens, 12 output tokens, ")


def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(job):
    whole = job.afresh()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == 10]
    for size in (0, 1, *ends[2:4], ends[4] - 1, *random.Random(0).sample(range(len(whole)), 5), len(whole)):
        job.output.write_bytes(whole[:size])
        result = job.run("--concurrency", 1 + size % 3)
        assert result.status == 3 and "began" not in result.err
        assert job.output.read_bytes() == whole


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)])
def test_a_stopped_run_resumes_and_a_second_run_is_refused(job, router, number, status):
    job.input.write_text(jsonl(ROWS * 10))
    whole = job.afresh()
    job.output.write_bytes(b"")
    with router.slowly(0.05), job.start("--concurrency", "2") as process:
        wait_for(job.output.read_bytes)
        assert "Another run" in job.run().err
        process.send_signal(number)
    assert process.returncode == status and len(job.output.read_bytes()) < len(whole)
    assert job.run().status == 3
    assert job.output.read_bytes() == whole


def test_output_in_version_1_resumes(job):
    for path in STORED.iterdir():
        shutil.copy(path, job.input.parent)
    stored = job.output.read_bytes()
    kept = stored[: stored.rindex(b"\n") + 1]
    result = job.run()
    assert result.status == 3 and "shoal 0.0.1 began" in result.err
    resumed = job.output.read_bytes()
    assert resumed.startswith(kept)
    assert resumed.splitlines()[kept.count(b"\n") :] == job.afresh().splitlines()[kept.count(b"\n") :]

    def ids(data):
        return [json.loads(line)["id"] for line in data.splitlines()]

    assert ids(resumed) == ids(job.output.read_bytes())


def test_output_from_anything_else_is_refused_and_kept(job):
    whole = job.afresh()
    job.output.write_bytes(whole[:-50])
    job.refuses("--seed was 0, and is 1", "--seed", 1)
    job.refuses("--temperature was unset, and is 0.5", "--temperature", 0.5)
    job.refuses("--part", "--part", "1/2")
    record = job.record.read_text()
    for old, new, cause in [('"bfloat16"', '"float32"', "dtype"), ('"version": 1', '"version": 2', "newer shoal")]:
        job.record.write_text(record.replace(old, new))
        job.refuses(cause)
    job.record.write_text(record)
    for changed in (whole.split(b"\n", 1)[1], whole + b"{}\n", b"My notes"):
        job.output.write_bytes(changed)
        job.refuses("has been changed")
    job.input.write_text(jsonl(ROWS[1:]))
    job.refuses("input")
    job.record.unlink()
    job.refuses("out.jsonl.job")
    job.output = job.input
    job.refuses("in.jsonl.job")


def test_a_local_models_files_count_but_its_speed_settings_do_not(tmp_path):
    def describe(**settings):
        return describe_settings(Settings(model_id=str(tmp_path), **settings))

    (tmp_path / "model.safetensors").write_bytes(b"trained")
    before = describe()
    assert describe(speculate=0, max_batch_size=3) == before != describe(quantize="int8")
    (tmp_path / "model.safetensors").write_bytes(b"Trained")
    assert describe() != before


def test_a_servers_fingerprint_follows_its_weights_and_template_but_not_its_speed(tmp_path):
    weights, template = tmp_path / "model.safetensors", tmp_path / "template.txt"

    def take(**settings):
        return fingerprint(Settings(model_id=str(tmp_path), chat_template=str(template), **settings))

    weights.write_bytes(bytes(8 << 20))
    template.write_text("{{ messages }}")
    seen = [take(), take(rope_factor=2)]
    assert take(speculate=0, port=80) == seen[0]
    template.write_text("{{ Messages }}")
    seen.append(take())
    weights.write_bytes(bytes(5 << 20) + b"t" * (1 << 16) + bytes((3 << 20) - (1 << 16)))
    assert len({*seen, take()}) == 4


def test_a_server_with_another_fingerprint_cannot_resume(job):
    job.output.write_bytes(job.afresh()[:-50])
    with proxy(job.url, lambda *_: lambda data: data.replace(b'"fingerprint":"', b'"fingerprint":"0')) as job.url:
        job.refuses("the fingerprint of the weights, template and settings was")


def test_a_rows_own_limit_wins_under_either_name(job):
    bodies = [{"input": "Hi", "max_tokens": 8}, {"input": "Hi", "max_output_tokens": 8}, {"input": "Hi"}]
    rows = job.answers([{"url": "/v1/responses", "body": body} for body in bodies])
    assert [row["response"]["body"]["usage"]["output_tokens"] for row in rows] == [8, 8, 6]


def test_parts_join_to_the_whole(job):
    assert b"".join(job.afresh("--part", f"{part}/9") for part in range(1, 10)) == job.afresh()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip("\n"),
        lambda text: "\n" + text.replace("\n", "\n \t\n"),
        lambda text: text.replace("\n{", "\n\ufeff{"),
    ],
    ids=["bom", "crlf", "no final newline", "blank lines", "joined"],
)
def test_files_as_people_save_them_give_the_same_result(job, save):
    text = jsonl(ROWS[:3])
    job.input.write_text(text)
    clean = job.afresh()
    job.input.write_bytes(save(text).encode())
    assert job.afresh() == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (jsonl(ROWS).encode("utf-16"), "UTF-16"),
        (jsonl(ROWS[:1]).encode("utf-16-le"), "UTF-16"),
        (jsonl([ROWS[0], {"prompt": "Zoë"}]).encode("cp1252"), "not UTF-8 text: line 2"),
        (gzip.compress(jsonl(ROWS).encode(), mtime=0), "compressed"),
        (json.dumps(ROWS).encode(), "JSON array"),
        (json.dumps(ROWS, indent=1).encode(), "JSON array"),
        (json.dumps(ROWS[0], indent=1).encode(), "spread over lines"),
        (b"id,prompt\n1,Hello\n", "not JSON Lines"),
        (b"\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named_and_nothing_is_written(job, data, cause):
    job.input.write_bytes(data)
    result = job.run()
    assert (result.status, job.output.exists()) == (1, False)
    assert cause in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--top-p", 7], "`top_p`"), (["--part", "0/2"], "--part"), (["--model-id", "a/b"], "--url")],
)
def test_a_bad_flag_stores_nothing(job, flags, cause):
    result = job.run(*flags)
    assert result.status in (1, 2) and cause in result.err
    assert job.run().status == 3


@contextmanager
def proxy(url, decide):
    """`decide(path, body)` gives a status to answer with, "drop", "cut", a function of the reply, or None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            fault = decide(self.path, body)
            if fault == "drop":
                return
            status, data = fault, b"<html>"
            if not isinstance(fault, int):
                try:
                    reply = urllib.request.urlopen(urllib.request.Request(url + self.path, body, dict(self.headers)))
                except urllib.error.HTTPError as error:
                    reply = error
                with reply:
                    status, data = reply.status, fault(reply.read()) if callable(fault) else reply.read()
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data[:-5] if fault == "cut" else data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(endpoint, "_MAX_DELAY_S", 0.01)
    monkeypatch.setattr(endpoint, "_FIRST_DELAY_S", 0.01)


def test_overload_and_lost_connections_are_retried_and_never_stored(job, impatient):
    whole = job.afresh()
    faults = [429, 500, 502, 503, "drop", "cut", None, None] * 4
    with proxy(job.url, lambda *_: faults.pop(0) if faults else None) as job.url:
        assert job.afresh() == whole
    assert not faults


@pytest.mark.parametrize(("fault", "cause"), [("drop", "No answer"), (401, "401"), (404, "404")])
def test_a_server_that_stays_away_ends_the_run_which_then_resumes(job, router, impatient, fault, cause):
    whole = job.afresh()
    job.output.unlink()
    with proxy(job.url, lambda path, _: fault if "chat" in path else None) as job.url:
        result = job.run("--retry-for", 0.05, "--concurrency", 1)
    assert result.status == 1 and cause in result.err
    assert job.output.read_bytes() == whole.splitlines(keepends=True)[0]
    job.url = router.url
    assert (job.run().status, job.output.read_bytes()) == (3, whole)


def test_a_server_that_comes_back_changed_is_refused(job, impatient):
    restarts = []

    def decide(path, _):
        if "chat" in path and not restarts:
            restarts.append(path)
            return "drop"
        return (lambda data: data.replace(b"bfloat16", b"float32")) if restarts else None

    with proxy(job.url, decide) as job.url:
        assert "came back with other settings: dtype" in job.run().err


def test_rows_behind_a_slow_one_wait_in_bounded_memory(job, impatient, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_WAITING_BYTES", 1000)
    seen = []

    def decide(_, body):
        seen.append(json.loads(body or "{}").get("prompt"))
        return 429 if seen[-1] == "slow" and seen.count("slow") < 30 else None

    with proxy(job.url, decide) as job.url:
        rows = job.answers([{"prompt": "slow"}] + [{"prompt": "quick"}] * 40, "--concurrency", 2)
    assert [row["id"] for row in rows] == [f"row-{number}" for number in range(1, 42)]
    assert seen[::-1].index("slow") > 30


@pytest.mark.slow
def test_a_million_rows_take_no_more_memory_than_a_few(job):
    def peak_mb(num_rows):
        with job.input.open("w") as file:
            file.writelines(jsonl([{"text" if row % 1000 else "prompt": SHARED}]) for row in range(num_rows))
        job.output.unlink(missing_ok=True)
        peaks = []
        for _ in ("the whole", "resuming"):
            with job.start() as process:
                while process.poll() is None:
                    with suppress(psutil.Error):
                        peaks.append(psutil.Process(process.pid).memory_info().rss / 1e6)
                    time.sleep(0.05)
            with job.output.open() as file:
                assert (process.returncode, sum(1 for _ in file)) == (3, num_rows)
            os.truncate(job.output, job.output.stat().st_size - 1000)
        return max(peaks)

    assert peak_mb(1_000_000) < peak_mb(1000) + 2 * pipeline.MAX_WAITING_BYTES / 1e6
