import json
from contextlib import closing

import pytest
from fake_server import parse_events

VOCAB_SIZE = 49152
PATHS = ["/", "/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/invocations", "/vertex"]
PATHS += ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]
GOOD = {
    "inputs": "Hi",
    "parameters": {"max_new_tokens": 1},
    "prompt": "Hi",
    "messages": [{"role": "user", "content": "Hi"}],
    "max_tokens": 1,
}


def say(content, role="user", **more):
    return [{"role": role, "content": content, **more}]


SHARED = [
    *(("temperature", value) for value in (-1, 1e39, "hot")),
    *(("repetition_penalty", value) for value in (0, 1e-60, 1e39)),
    *(("top_p", value) for value in (-0.1, 1.5)),
    *(("top_k", value) for value in (-2, 2**40, 1.5)),
    *(("seed", value) for value in (2**64, -(2**70), 0.5)),
    *(("stop", value) for value in ([""], ["a"] * 65, ["a" * 1025], [1])),
    ("typical_p", 2),
    ("frequency_penalty", 2.5),
    ("grammar", {"type": "regex", "value": "(a"}),
    ("adapter_id", "mine"),
    ("watermark", True),
]
TGI = [
    *(("max_new_tokens", value) for value in (0, -1, True)),
    *(("truncate", value) for value in (0, 1024)),
    *(("best_of", value) for value in (0, 2, 10**9)),
    ("temperature", 0),
    ("top_p", 1.0),
    ("top_n_tokens", 21),
    *(("inputs", value) for value in ("", "word " * 2000, "a" * 500_000, None, [1])),
]
OPENAI = [
    *(("n", value) for value in (0, 129, 10**30)),
    *(("max_tokens", value) for value in (0, -1, "9")),
    *(("logit_bias", value) for value in ({-1: 1}, {VOCAB_SIZE: 1}, {1: 101}, {"a": 1}, dict.fromkeys(range(1025), 1))),
    *(("stop_token_ids", value) for value in ([-1], [VOCAB_SIZE])),
    ("min_p", 1.1),
    ("presence_penalty", -3),
    ("response_format", {"type": "yaml"}),
    *((field, 5) for field in ("min_tokens", "length_penalty", "prompt_logprobs", "mirostat")),
    ("bad_words", ["a"]),
    ("skip_special_tokens", False),
    ("tools", [{"type": "web_search"}]),
]
COMPLETIONS = [
    *(("prompt", value) for value in ("", [], [[]], ["a", ""], [1, "a"], [-1], [VOCAB_SIZE], [2**70], None)),
    *(("prompt", value) for value in ([5] * 1024, "word " * 2000, ["a"] * 1025)),
    *(("logprobs", value) for value in (-1, 21)),
    ("suffix", "end"),
    *(("best_of", value) for value in (0, 129)),
]
CHAT = [
    *(("messages", value) for value in ([], say(None), say("word " * 2000), say("") * 2000, say("a", "<|im_end|>"))),
    ("messages", say([{"type": "image_url", "image_url": {"url": "data:,"}}])),
    ("max_completion_tokens", 0),
    ("top_logprobs", 2),
    ("tool_choice", "required"),
    ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
    ("messages", say([{"type": "input_audio", "input_audio": {}}])),
    ("modalities", ["text", "audio"]),
    ("web_search_options", {}),
    ("best_of", 2),
    ("reasoning_effort", "off"),
    ("add_generation_prompt", False),
    ("continue_final_message", True),
]


def short(value):
    return str(value)[:24]


@pytest.mark.parametrize(("field", "value"), SHARED + TGI, ids=short)
def test_tgi_names_the_field(router, admitted, field, value):
    body = GOOD | ({field: value} if field == "inputs" else {"parameters": {field: value}})
    # Only a field of the wrong type gets its status on the streaming route too.
    streamed = router.fetch("/generate_stream", body)
    (event,) = parse_events(streamed.text) if streamed.status == 200 else [json.loads(streamed.text)]
    assert streamed.status == (422 if "Expected `" in event["error"] else 200)
    for error in (router.json("/generate", body, 422), event):
        assert error["error_type"] == "validation"
        assert error["error"].startswith("Input validation error: ") and field in error["error"]
    assert not admitted


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [("/v1/completions", *case) for case in SHARED + OPENAI + COMPLETIONS]
    + [("/v1/chat/completions", *case) for case in SHARED + OPENAI + CHAT],
    ids=short,
)
def test_openai_names_the_field_before_any_stream_opens(router, admitted, path, field, value):
    for stream in (False, True):
        error = router.json(path, GOOD | {field: value, "stream": stream}, 400)["error"]
        assert error["type"] == "invalid_request_error"
        assert field in error["message"] and error["param"].startswith(field)
    assert not admitted


@pytest.mark.parametrize(("field", "value"), [*SHARED, *OPENAI, ("n", 2)], ids=short)
def test_responses_and_anthropic_name_the_field_before_any_stream_opens(router, admitted, field, value):
    for path, renamed in [
        ("/v1/responses", {"max_tokens": "max_output_tokens"}),
        ("/v1/messages", {"stop": "stop_sequences"}),
    ]:
        name = renamed.get(field, field)
        body = {"input": "Hi", "messages": say("Hi"), "stream": True, name: value}
        assert name in router.json(path, body, 400)["error"]["message"]
    assert not admitted


def test_an_overlong_prompt_is_told_the_limit(router):
    error = router.json("/v1/completions", {"prompt": [5] * 1500}, 400)["error"]
    assert error["message"] == "`prompt` must have at most 1023 tokens, but has 1500 tokens."
    assert error["code"] == "context_length_exceeded"
    assert "but has over 2046." in router.json("/generate", {"inputs": "word " * 9000}, 422)["error"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"inputs": "Hi"',
        b'{"inputs": "\xff", "prompt": "\xff"}',
        json.dumps(GOOD | {"inputs": "\ud800", "prompt": "\ud800", "messages": say("\ud800")}).encode(),
        json.dumps(GOOD | {"stop": ["a\udc00"], "parameters": {"stop": ["a\udc00"]}}).encode(),
        json.dumps(GOOD | {"top_p": float("nan")}).encode(),
        b'{"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=["empty", "cut", "not UTF-8", "lone surrogate", "lone surrogate in stop", "NaN", "nested"],
)
def test_a_body_that_is_not_json_gets_400(router, path, body):
    assert "The body" in str(router.json(path, body, 400)["error"])


def test_a_body_with_a_byte_order_mark_is_read(router):
    assert router.json("/generate", json.dumps(GOOD).encode("utf-8-sig")) == router.json("/generate", GOOD)


def test_a_body_past_the_limit_gets_413_with_or_without_a_length(router):
    body = json.dumps(GOOD | {"inputs": "a" * 2**20}).encode()
    for sent in (body, iter([body])):
        assert "1048576 bytes" in router.json("/generate", sent, 413)["error"]


def test_a_huge_input_is_not_repeated_for_every_candidate(router):
    options = {"truncate": 4, "max_new_tokens": 1, "do_sample": True, "details": True, "return_full_text": True}
    body = {"inputs": "a b " * 200_000, "parameters": options | {"best_of": 128}}
    assert "`return_full_text`" in router.json("/generate", body, 422)["error"]
    reply = router.json("/generate", body | {"parameters": options | {"best_of": 2}})
    assert reply["details"]["best_of_sequences"][0]["generated_text"].startswith(body["inputs"])


def test_bad_requests_disturb_no_other(router):
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 40}}
    with router.slowly(0.005), closing(router.send("/generate_stream", body)) as connection:
        for field, value in COMPLETIONS:
            router.json("/v1/completions", GOOD | {field: value}, 400)
        events = parse_events(connection.getresponse().read().decode())
    assert events == router.events("/generate_stream", body)
