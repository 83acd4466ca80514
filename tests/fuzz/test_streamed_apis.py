"""Any mix of reasoning, tool calls and stop strings gives a 200 on every chat API, streamed or not."""

import pytest
from chat_models import FAMILIES
from fake_server import FakeServer, reference_tokenizer
from fuzzed_replies import MARKUP_FRAGMENTS
from fuzzing import mutate_sequence, run_fuzzer

OUTPUT = f"<think>\nSo é.\n</think>\n\nI will look 🐟.\n{FAMILIES['qwen3'].says}"
NAMES = ["get_weather", "get"]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(FAMILIES["tags as text"].template)
    with FakeServer(chat_template=str(template)) as server:
        yield server
        assert "Traceback" not in server.log


def check_chat(server, max_tokens, stops):
    tools = [{"type": "function", "function": {"name": name}} for name in NAMES]
    body = {"messages": MESSAGES, "tools": tools, "max_tokens": max_tokens, "stop": stops}
    (choice,) = server.json("/v1/chat/completions", body)["choices"]
    chunks = [event["choices"][0] for event in server.events("/v1/chat/completions", body | {"stream": True})[:-1]]
    for field in ("content", "reasoning_content"):
        assert "".join(chunk["delta"].get(field) or "" for chunk in chunks) == (choice["message"].get(field) or "")
    deltas = [delta for chunk in chunks for delta in chunk["delta"].get("tool_calls") or []]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or []]
    assert [delta["function"]["name"] for delta in deltas if delta.get("id")] == [call["name"] for call in calls]
    for index, call in enumerate(calls):
        assert "".join(each["function"]["arguments"] for each in deltas if each["index"] == index) == call["arguments"]
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]


def check_messages(server, max_tokens, stops):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in NAMES]
    body = {"messages": MESSAGES, "tools": tools, "max_tokens": max_tokens, "stop_sequences": stops}
    body["thinking"] = {"type": "adaptive"}
    message, events = server.json("/v1/messages", body), server.events("/v1/messages", body | {"stream": True})
    starts = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    assert [(block["type"], block.get("name")) for block in starts] == [
        (block["type"], block.get("name")) for block in message["content"]
    ]
    for index, block in enumerate(message["content"]):
        deltas = [event["delta"] for event in events if "delta" in event and event.get("index") == index]
        assert "".join(delta.get(block["type"], "") for delta in deltas) == block.get(block["type"], "")
    assert events[-2]["delta"]["stop_reason"] == message["stop_reason"]


def check_responses(server, max_tokens, stops):
    def remove_ids(response):
        return [item | {"id": None, "call_id": None} for item in response["output"]], response["status"]

    body = {"input": "Hi", "tools": [{"type": "function", "name": name} for name in NAMES]}
    body["max_output_tokens"] = max_tokens
    events = server.events("/v1/responses", body | {"stream": True})
    assert remove_ids(events[-1]["response"]) == remove_ids(server.json("/v1/responses", body))


def test_streamed_and_whole_responses_are_equal(server):
    def check_output(rng):
        tokenizer = reference_tokenizer()
        tokens = tokenizer.encode(mutate_sequence(rng, OUTPUT, MARKUP_FRAGMENTS))[:400]
        # Random tokens make invalid UTF-8.
        tokens = mutate_sequence(rng, tokens, [[rng.randrange(300)]], max_mutation_count=1)
        max_tokens = rng.choice([len(tokens) + 1, rng.randint(1, len(tokens) + 1)])
        stops = rng.sample(["look", "🐟", "\n", "<tool", "Oslo", "\ufffd"], rng.choice([0, 0, 1, 2]))
        with server.saying(*tokens, tokenizer.eos_token_id):
            rng.choice([check_chat, check_messages, check_responses])(server, max_tokens, stops)

    run_fuzzer(check_output, 20)
