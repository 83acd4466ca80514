"""Random and corrupted batch rows: one at a time in this process, and as files sent to the real router."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import msgspec
import pytest
from fake_server import FakeServer, strict_json
from fuzzing import mutate_sequence, run_fuzzer

from shoal.batch.fields import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, ROUTE_FIELDS
from shoal.batch.rows import Defaults, encode, row_of
from shoal.batch.source import Line
from shoal.cli import main
from shoal_proto.errors import InvalidRequestError
from shoal_router.api.body import parse
from shoal_router.api.openai_bodies import ChatBody, CompletionBody
from shoal_router.api.responses_bodies import ResponsesBody

MESSAGES = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = [
    (COMPLETIONS, {"prompt": "The tide"}),
    (COMPLETIONS, {"prompt": [5, 6], "echo": True, "logprobs": 2, "n": 2, "return_token_ids": True}),
    (CHAT, {"messages": MESSAGES, "system": "Be brief.", "extra_body": {"top_k": 2, "logprobs": True}}),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 2}], "functions": [FUNCTION]}),
    (CHAT, {"messages": [*MESSAGES, {"role": "assistant", "tool_calls": [CALL]}], "tools": [{"function": FUNCTION}]}),
    (RESPONSES, {"input": MESSAGES, "tools": [{"type": "function"} | FUNCTION], "metadata": {"id": "a"}}),
    (EMBEDDINGS, {"input": "The tide"}),
]
BODY_TYPES = {CHAT: ChatBody, COMPLETIONS: CompletionBody, RESPONSES: ResponsesBody}
NAMES = sorted(
    {name for body_type in BODY_TYPES.values() for name in body_type.__struct_fields__}
    | {
        "id",
        "custom_id",
        "url",
        "method",
        "body",
        "system",
        "extra_body",
        "parameters",
        "options",
        "Top-P",
        "",
        "error",
    }
)
SCALARS = [None, True, False, 0, 1, 2, -1, 2.0, 0.5, 1e308, 2**63, 2**64, 10**40, "", "a", "auto", "user", "text"]
SCALARS += ["\u2028", "\x85", "\0", "\ud800", "\ufdd0", "🐟", '"}\n{"', "<|im_end|>", *ROUTE_FIELDS]
TEXT_FRAGMENTS = [*'{}[]",:\\ \t\r\n\ufeff\x0b\u2028é', "NaN", "1e999", "9" * 5000, "\\u", "\\ud800", "[" * 3000]
BYTE_FRAGMENTS = [b"\xff", b"\0", b"\xef\xbb\xbf", b"\r", b"\n\n", b"\xf0\x9f"]
NESTING_DEPTHS = [70, 200, 300, 5000, 40_000]
# The fake model's output. None is random tokens.
SCRIPTS = [[], ['<tool_call>{"name": "f", "arguments": {}}</tool_call>', 2], ["<think>a</think>\u2028🐟", 2], [2]]


def generate_value(rng, depth=0):
    match rng.randrange(8 if depth < 3 else 1):
        case 6:
            return [generate_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        case 7:
            return {rng.choice(NAMES): generate_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return rng.choice(SCALARS)


def mutate_value(rng, value):
    """Adds or replaces one value, at a random depth."""
    if isinstance(value, dict) and rng.random() < 0.95:
        name = rng.choice(list(value) if value and rng.random() < 0.6 else NAMES)
        return value | {name: mutate_value(rng, value.get(name))}
    if isinstance(value, list) and value and rng.random() < 0.8:
        index = rng.randrange(len(value))
        return [*value[:index], mutate_value(rng, value[index]), *value[index + 1 :]]
    return generate_value(rng)


def generate_line(rng):
    path, row = rng.choice(BODIES)
    if path in (RESPONSES, EMBEDDINGS) or rng.random() < 0.3:
        row = {"custom_id": "a", "method": "POST", "url": path, "body": row}
    for _ in range(rng.randrange(4)):
        row = mutate_value(rng, row)
    line = json.dumps(row, ensure_ascii=rng.random() < 0.5).replace("\ud800", "\\ud800")
    if rng.random() < 0.05:
        depth, name = rng.choice(NESTING_DEPTHS), rng.choice(["id", "custom_id", "system", "Temperature", "label"])
        line = f'{line[:-1]}, "{name}": {"[" * depth}{"]" * depth}}}'
    return mutate_sequence(rng, line, TEXT_FRAGMENTS) if rng.random() < 0.2 else line


def check_row(rng):
    line = Line(1, 1, generate_line(rng))
    row = row_of(line, Defaults(0, {"max_tokens": 4}, is_openai=rng.random() < 0.5))
    try:
        path, body = row.request()
        if path in BODY_TYPES:
            parse(msgspec.json.encode(body), BODY_TYPES[path]).request()
        message = "The row is valid."
    except (ValueError, InvalidRequestError) as error:
        message = str(error)
    (output_line,) = encode(row.failed(message)).decode().splitlines()
    assert row.ids.items() <= strict_json(output_line).items()


def test_a_row_translates_to_a_request_or_to_one_line_with_its_id():
    run_fuzzer(check_row, 1000)


def run_batch(monkeypatch, server, directory):
    """Returns the exit status, or the message of a refusal. With `--retry-for 0`, any 5xx ends the run."""
    arguments = ["batch", directory / "in.jsonl", "--output", directory / "out.jsonl", "--max-tokens", 16]
    arguments += ["--url", f"http://127.0.0.1:{server.port}", "--retry-for", 0, "--concurrency", 4]
    monkeypatch.setattr(sys, "argv", ["shoal", *map(str, arguments)])
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()), pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code or 0


def check_batch_file(rng, monkeypatch, server, directory):
    data = rng.choice(["\n", "\r\n"]).join(generate_line(rng) for _ in range(rng.randint(1, 20))).encode()
    data = mutate_sequence(rng, data, BYTE_FRAGMENTS) if rng.random() < 0.15 else data
    (directory / "in.jsonl").write_bytes(data)
    (output_path := directory / "out.jsonl").unlink(missing_ok=True)

    with server.saying(*rng.choice(SCRIPTS)):
        status = run_batch(monkeypatch, server, directory)
        assert "Traceback" not in server.log and "A request failed" not in server.log
        if status not in (0, 3):
            assert any(cause in status for cause in ("is not UTF-8", "is not JSON Lines", "has no rows")), status
            assert not output_path.exists()
            return
        output = output_path.read_bytes()
        rows = [strict_json(line) for line in output.decode().splitlines()]
        assert len(rows) == sum(bool(line.decode().removeprefix("\ufeff").strip()) for line in data.splitlines())
        assert (status == 3) == any(row.get("error") for row in rows)
        assert all(row.get("error") or "finish_reason" in row or row["response"]["status_code"] == 200 for row in rows)

        output_path.write_bytes(output[: rng.randint(0, len(output))])
        assert run_batch(monkeypatch, server, directory) == status
        assert output_path.read_bytes() == output
    server.model.admissions.clear()


def test_every_row_gets_one_output_row_and_an_interrupted_run_resumes(tmp_path, monkeypatch):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{# <think> #}{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    with FakeServer(chat_template=str(template), tool_parser="hermes", max_total_tokens=256) as server:
        run_fuzzer(lambda rng: check_batch_file(rng, monkeypatch, server, tmp_path), 8)
