from statistics import mean

import pytest
from fake_server import reference_tokenizer
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from shoal_proto import shard_pb2 as pb

PROMPT = "Once upon a time"
HELLO = [{"role": "user", "content": "Hello"}]


def body(**parameters):
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": 5} | parameters}


def test_a_plain_reply_has_only_text_and_tells_its_cost_in_headers(router):
    assert router.json("/generate", body()).keys() == {"generated_text"}
    response = router.fetch("/generate", body())
    counts = [response.getheader(f"x-{name}") for name in ("prompt-tokens", "generated-tokens", "compute-characters")]
    assert counts == ["4", "5", "16"]
    assert 0 <= int(response.getheader("x-inference-time")) <= int(response.getheader("x-total-time"))


def test_a_stream_has_one_event_for_each_token_and_agrees_with_the_whole_reply(router):
    request = body(details=True, top_n_tokens=2, do_sample=True, seed=5, return_full_text=True)
    whole, events = router.json("/generate", request), router.events("/generate_stream", request)
    assert [event["index"] for event in events] == [1, 2, 3, 4, 5]
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert [event["top_tokens"] for event in events] == whole["details"]["top_tokens"]
    assert [event["generated_text"] for event in events] == [None] * 4 + [whole["generated_text"]]
    summary = {"finish_reason": "length", "generated_tokens": 5, "seed": 5, "input_length": 4}
    assert [event["details"] for event in events] == [None] * 4 + [summary]
    assert whole["generated_text"].startswith(PROMPT) and whole["details"]["prefill"] == []


@pytest.mark.parametrize(
    ("parameters", "reason", "count"),
    [({}, "eos_token", 3), ({"max_new_tokens": 3}, "length", 3), ({"stop": ["tw"]}, "stop_sequence", 2)],
)
def test_finish_reasons(router, parameters, reason, count):
    with router.saying("One two", 2):
        details = router.json("/generate", body(details=True, **parameters))["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == (reason, count, None)
    assert [token["special"] for token in details["tokens"]] == [False, False, True][:count]


def test_decoder_input_details_score_the_prompt(router):
    prefill = router.json("/generate", body(decoder_input_details=True))["details"]["prefill"]
    assert [token["id"] for token in prefill] == reference_tokenizer().encode(PROMPT)
    assert "".join(token["text"] for token in prefill) == PROMPT
    assert [token["logprob"] is None for token in prefill] == [True, False, False, False]


def test_truncate_keeps_the_end_of_any_prompt(router, admitted):
    text = "word " * 100_000 + PROMPT
    reply = router.json("/generate", body(truncate=3, return_full_text=True) | {"inputs": text})
    assert list(admitted[0].tokens) == reference_tokenizer().encode(PROMPT)[-3:]
    assert reply["generated_text"].startswith(text)


def test_best_of_picks_the_likeliest_and_reports_a_seed_that_repeats_it(router):
    best = router.json("/generate", body(best_of=3, do_sample=True, details=True))
    candidates = [best["details"], *best["details"]["best_of_sequences"]]
    scores = [mean(token["logprob"] for token in candidate["tokens"]) for candidate in candidates]
    assert len(scores) == 3 and scores[0] == max(scores)
    again = router.json("/generate", body(do_sample=True, seed=best["details"]["seed"]))
    assert again["generated_text"] == best["generated_text"]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"temperature": 1.0, "top_k": None, "stop": None, "watermark": False, "grammar": None}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"do_sample": False, "top_k": 4}, {"temperature": 1, "top_k": 4}),
        ({"temperature": 0.5}, {"temperature": 0.5}),
        ({"frequency_penalty": 0.5}, {"share_penalty": 0.5}),
        ({"details": True}, {"logprobs": pb.LOGPROBS_PROCESSED}),
    ],
)
def test_sampling_follows_tgis_rules(router, admitted, parameters, expected):
    router.json("/generate", body(seed=0, **parameters))
    assert admitted[0].sampling == pb.Sampling(**expected)


def test_a_request_with_no_parameters_samples_to_the_end_of_the_context(router, admitted):
    with router.saying(2):
        router.json("/generate", {"inputs": PROMPT})
    assert (admitted[0].sampling.temperature, admitted[0].max_length) == (1, 1024)


def test_the_root_gives_a_list_that_starts_with_the_prompt(router):
    text = router.json("/generate", body())["generated_text"]
    for path in ("/", "/invocations"):
        assert router.json(path, body()) == [{"generated_text": PROMPT + text}]
        assert router.json(path, body(return_full_text=False)) == [{"generated_text": text}]
        assert router.events(path, body() | {"stream": True})[-1]["generated_text"] == PROMPT + text
        assert router.events(path, body(top_p=1) | {"stream": True})[0]["error_type"] == "validation"
    assert [router.fetch(path).status for path in ("/", "/ping", "/health")] == [200] * 3


def test_sagemaker_and_vertex_take_the_other_bodies_too(router):
    chat = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
    answer = router.json("/v1/chat/completions", chat)["choices"]
    assert router.json("/invocations", chat)["choices"] == answer
    assert router.json("/invocations", {"prompt": PROMPT, "max_tokens": 1})["object"] == "text_completion"
    assert "inputs" in router.json("/invocations", {}, 422)["error"]
    predictions = [router.json("/generate", body())["generated_text"], answer[0]["message"]["content"]]
    assert router.json("/vertex", {"instances": [body(), chat]}) == {"predictions": predictions}
    router.json("/vertex", {"instances": []}, 422)
    with router.slowly():
        router.json("/vertex", {"instances": [{"inputs": PROMPT}, {"inputs": ""}]}, 422)
        router.wait_for_metrics(tgi_batch_current_size=0)


def test_tokens_have_byte_offsets_and_no_limit(router):
    text = "naïve " * 1500
    tokens = router.json("/tokenize", body(truncate=2) | {"inputs": text})
    assert [token["id"] for token in tokens] == reference_tokenizer().encode(text)
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)
    assert tokens[-1]["stop"] == len(text.encode())

    reply = router.json("/chat_tokenize", {"messages": HELLO})
    templated = reference_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    assert "".join(token["text"] for token in reply["tokenize_response"]) == reply["templated_text"] == templated


def test_headers_of_best_of_tell_of_one_candidate(router):
    response = router.fetch("/generate", body(best_of=3, do_sample=True))
    counts = [response.getheader(f"x-{name}") for name in ("prompt-tokens", "generated-tokens", "compute-characters")]
    assert (counts, response.getheader("x-compute-type")) == (["4", "5", "16"], "2-cpu")


def test_inference_client(router, admitted):
    client = InferenceClient(f"http://127.0.0.1:{router.port}", provider="hf-inference", token="none")
    with router.saying(" in Oslo", 2):
        assert client.text_generation(PROMPT) == PROMPT + " in Oslo"
        whole = client.text_generation(PROMPT, details=True, decoder_input_details=True, return_full_text=False)
        assert (whole.generated_text, whole.details.finish_reason) == (" in Oslo", "eos_token")
        *_, last = client.text_generation(PROMPT, stream=True, details=True, grammar={"type": "regex", "value": ".+"})
        assert last.details.input_length == len(whole.details.prefill) == 4 and admitted[-1].grammar

        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["Oslo"]}}}
        assert client.chat_completion(HELLO, response_format=schema).choices[0].message.content == " in Oslo"
        assert "Oslo" in admitted[-1].grammar
        assert (
            "".join(chunk.choices[0].delta.content for chunk in client.chat_completion(HELLO, stream=True))
            == " in Oslo"
        )
    for stream in (False, True):
        with pytest.raises(ValidationError, match="top_p"):
            list(client.text_generation(PROMPT, top_p=1.0, stream=stream))
    assert client.health_check()
    assert client.get_endpoint_info()["router"] == "text-generation-router"
