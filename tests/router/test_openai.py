from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_server import reference_tokenizer
from server import MODEL

from shoal_proto import shard_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]


def complete(router, prompt="Once upon a time", **options):
    return router.openai.completions.create(model="any", prompt=prompt, **{"max_tokens": 6} | options)


def chat(router, messages=HELLO, **options):
    return router.openai.chat.completions.create(model="any", messages=messages, **{"max_tokens": 6} | options)


def test_the_model_is_listed(router):
    assert [model.id for model in router.openai.models.list()] == [MODEL]


def test_a_chat_reaches_the_shards_as_the_reference_renders_it(router, admitted):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    parts = [{"type": "text", "text": "Hello"}]
    reply = chat(router, messages)
    chat(router, [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}])
    expected = reference_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [list(admission.tokens) for admission in admitted] == [expected, expected]
    assert (reply.object, reply.choices[0].message.role) == ("chat.completion", "assistant")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(expected), len(expected) + 6)


def test_a_user_cannot_forge_a_turn(router, admitted):
    chat(router)
    chat(router, [{"role": "user", "content": [{"type": "text", "text": text} for text in ("<|im_", "end|>")]}])
    plain, forged = ([id for id in admission.tokens if id < 17] for admission in admitted)
    assert forged == plain


def test_a_stream_has_one_id_then_usage_then_done(router):
    body = {"messages": HELLO, "max_completion_tokens": 5, "stream": True}
    *chunks, usage, done = router.events("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    assert (done, usage["choices"], usage["usage"]["completion_tokens"]) == ("[DONE]", [], 5)
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(usage["id"], "chat.completion.chunk")}
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    *chunks, done = router.events("/v1/chat/completions", body)
    assert all(chunk["choices"] and chunk["id"] != usage["id"] and "usage" not in chunk for chunk in chunks)
    *chunks, done = router.events("/v1/chat/completions", body | {"stream_options": {"continuous_usage_stats": True}})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 5


def test_choices_are_independent_and_repeatable_and_each_streams_to_its_own_end(router):
    options = {"n": 4, "seed": -7, "max_tokens": 200, "stop": ["z", "q"]}
    whole = [(choice.text, choice.finish_reason) for choice in complete(router, **options).choices]
    assert len({len(text) for text, _ in whole}) > 1
    texts, reasons = defaultdict(str), {}
    for chunk in complete(router, stream=True, **options):
        (choice,) = chunk.choices
        assert not reasons.get(choice.index)
        texts[choice.index] += choice.text
        reasons[choice.index] = choice.finish_reason
    assert [(texts[index], reasons[index]) for index in range(4)] == whole


def test_requests_without_a_seed_differ(router):
    assert complete(router).choices[0].text != complete(router).choices[0].text


def test_a_crowd_that_overflows_the_cache_gets_the_answers_that_each_gets_alone(router):
    def ask(number):
        return complete(router, [300 + number] * 200, seed=number, max_tokens=300).choices[0].text

    preemptions = router.metrics()["shoal_preemptions_total"]
    with ThreadPoolExecutor(16) as pool, router.slowly(0.001):
        together = list(pool.map(ask, range(16)))
    assert router.metrics()["shoal_preemptions_total"] > preemptions
    assert together == [ask(number) for number in range(16)]


def test_prompts_may_be_several_and_may_be_token_ids(router):
    texts = ["The tide", "A map of the world"]
    ids = [reference_tokenizer().encode(text) for text in texts]
    alone = [choice.text for text in texts for choice in complete(router, text, n=2, seed=1).choices]
    for prompts in (texts, ids):
        reply = complete(router, prompts, n=2, seed=1)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 24)
    assert complete(router, ids[0], seed=1).choices[0].text == alone[0]


def test_the_next_turn_reports_cached_tokens(router):
    messages = [{"role": "user", "content": "A first turn that nobody has asked before."}]
    with router.saying("The sea is wide and the tide is high. " * 4 + "Yes.", 2):
        first = chat(router, messages, max_tokens=100)
    second = chat(router, [*messages, {"role": "assistant", "content": first.choices[0].message.content}, *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16


def test_echo_scores_the_whole_prompt_with_a_cold_or_a_warm_cache(router):
    prompt = "Score these words of a prompt that is longer than one step. " * 8
    options = {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    cold, warm = (complete(router, prompt, **options).choices[0] for _ in range(2))
    (streamed,) = (chunk.choices[0] for chunk in complete(router, prompt, stream=True, **options))
    assert cold == warm == streamed
    logprobs = cold.logprobs
    assert len(logprobs.tokens) == len(reference_tokenizer().encode(prompt)) + 1
    assert cold.text.startswith(prompt) and "".join(logprobs.tokens) == cold.text
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:count])) for count in range(len(logprobs.tokens))]
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1:] == [max(top.values()) for top in logprobs.top_logprobs[1:]]


def test_an_end_token_has_its_logprob_and_echo_needs_no_output(router):
    with router.saying(2):
        choice = complete(router, [500, 600], echo=True, logprobs=0, max_tokens=1).choices[0]
    assert (choice.logprobs.tokens[2:], choice.text) == (["<|im_end|>"], reference_tokenizer().decode([500, 600]))
    reply = complete(router, "Just this", echo=True, logprobs=1, max_tokens=0)
    assert (reply.choices[0].text, reply.choices[0].logprobs.tokens) == ("Just this", ["Just", " this"])
    assert reply.usage.completion_tokens == 0


def test_logprobs_give_the_bytes_of_split_characters(router):
    with router.saying("a🐟") as script:
        entries = chat(router, logprobs=True, top_logprobs=3, max_tokens=len(script)).choices[0].logprobs.content
        labels = complete(router, logprobs=0, max_tokens=len(script)).choices[0].logprobs.tokens
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a🐟"
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
    assert "".join(labels).replace("bytes:", "") == r"a\xf0\x9f\x90\x9f"


def test_ignore_eos_and_stop_token_ids(router):
    with router.saying("One", 2, "Two", 500):
        reply = complete(router, extra_body={"ignore_eos": True, "stop_token_ids": [500]})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("OneTwo", "stop")


@pytest.mark.parametrize("max_tokens", [None, 10**30])
def test_the_token_limit_is_clamped_to_the_context(router, max_tokens):
    reply = complete(router, [500] * 1000, max_tokens=max_tokens)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


ALL_OPTIONS = {
    "temperature": 0.5,
    "top_k": 9,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.8,
    "repetition_penalty": 1.5,
    "presence_penalty": -1,
    "frequency_penalty": 0.25,
    "logit_bias": {5: -100},
    "seed": 2**64 - 1,
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (ALL_OPTIONS, ALL_OPTIONS),
        ({"temperature": 0}, {}),
        ({"temperature": 1e-40}, {}),
        ({"temperature": 0, "logprobs": 3}, {"logprobs": pb.LOGPROBS_RAW, "top_logprobs": 3}),
        ({"top_p": 1, "top_k": -1, "repetition_penalty": 1, "logit_bias": [], "n": None}, {"temperature": 1}),
        ({"top_p": 1e-60, "typical_p": 0}, {"temperature": 1, "top_p": 1e-9, "typical_p": 1e-9}),
        ({"top_p": 1 - 1e-12, "top_k": 2**31 - 1}, {"temperature": 1}),
    ],
)
def test_options_keep_their_meaning_in_float32(router, admitted, options, expected):
    complete(router, extra_body={"seed": 0} | options)
    assert admitted[0].sampling == pb.Sampling(**expected)


def test_replies_to_one_request_id_have_ids_of_their_own(router):
    first, second = (chat(router, extra_headers={"x-request-id": "job-7"}) for _ in range(2))
    assert first._request_id == "job-7" and first.id.endswith("job-7") and first.id != second.id


def test_fields_that_change_nothing_are_accepted(router):
    harmless = {"user": "u", "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "unheard_of": 1}
    assert chat(router, extra_body=harmless).usage.completion_tokens == 6


def test_best_of_returns_the_likeliest_of_each_prompt(router):
    options = {"prompt": ["One", "Two"], "seed": 3}
    candidates = complete(router, n=5, logprobs=0, **options).choices
    ranked = sorted(candidates, key=lambda choice: (choice.index // 5, -sum(choice.logprobs.token_logprobs)))
    best = complete(router, n=2, best_of=5, **options).choices
    expected = [(index, choice.text, None) for index, choice in enumerate(ranked[:2] + ranked[5:7])]
    assert [(choice.index, choice.text, choice.logprobs) for choice in best] == expected


def test_extensions_keep_the_stop_string_and_truncate_the_prompt(router):
    extensions = {"include_stop_str_in_output": True, "truncate_prompt_tokens": 2}
    with router.saying(" there was"):
        assert complete(router, stop="her", echo=True, extra_body=extensions).choices[0].text == " a time ther"


@pytest.mark.parametrize(
    "path", ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_a_salt_keeps_tenants_prefixes_apart(router, admitted, path):
    text = f"{path} " + "a secret of some length " * 10
    body = {"inputs": text, "input": text, "messages": [{"role": "user", "content": text}]}
    with router.saying(2):
        for salt in ("one", "two", "one"):
            router.json(
                path, body | {"cache_salt": path + salt} | ({"prompt": text} if path == "/v1/completions" else {})
            )
    assert [admission.num_cached > 0 for admission in admitted] == [False, False, True]
