"""Response memory is reserved before work starts, and large work does not delay small work."""

import asyncio
import json
import threading

import msgspec
import pytest
from chat_models import FAMILIES, ChatModel

import shoal
from shoal_proto.errors import InvalidRequestError, OverloadedError
from shoal_router.api.offload import encode_json_in_slices
from shoal_router.jobs import PoolingJob
from shoal_router.request import Chat, Message, Request
from shoal_router.response_memory import (
    EXEMPT_BYTES,
    MAX_REQUEST_BYTES,
    MAX_TOTAL_BYTES,
    RESERVED_OUTPUT_TOKENS,
    ResponseMemoryBudget,
    estimate_generation_size,
    limit_output_lengths,
)
from shoal_router.text import controls, tokenizer
from shoal_router.thread_pools import THREADS_PER_CLASS, run_by_cost

LONG_CONTEXT = 131_072
PROMPT_IDS = [7] * 1000


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": PROMPT_IDS, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}, 400),
        ("/v1/completions", {"prompt": [PROMPT_IDS] * 128, "echo": True, "logprobs": 20, "stream": True}, 400),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20, "n": 128},
            400,
        ),
        (
            "/generate",
            {
                "inputs": "Hi",
                "parameters": {"do_sample": True, "best_of": 128, "top_n_tokens": 20, "max_new_tokens": 900},
            },
            422,
        ),
    ],
)
def test_a_response_past_the_limit_is_refused_before_any_step(router, admitted, path, body, status):
    assert "the limit for one request is 512 MiB" in json.dumps(router.json(path, body, status))
    assert not admitted


def test_grpc_has_the_same_limit(router):
    with shoal.Client(router.address) as client, pytest.raises(InvalidRequestError, match=r"512 MiB.*`n`"):
        client.generate("Hi", n=128, top_logprobs=20, max_tokens=900)


def test_a_refusal_names_prompt_scoring_as_each_api_does(router):
    with shoal.Client(router.address) as client, pytest.raises(InvalidRequestError, match="`prompt_logprobs`"):
        client.generate(PROMPT_IDS, n=128, top_logprobs=20, prompt_logprobs=True, max_tokens=1)
    parameters = {"do_sample": True, "best_of": 128, "top_n_tokens": 20, "decoder_input_details": True}
    error = router.json("/generate", {"inputs": "a " * 900, "parameters": parameters}, 422)["error"]
    assert "`decoder_input_details`" in error


@pytest.mark.parametrize("is_chat", [False, True])
def test_ten_texts_of_200_kb_are_tokenized_at_once(tmp_path, is_chat):
    async def tokenize_concurrently():
        prompt = Chat([Message("user", text)]) if is_chat else text
        return await asyncio.gather(*(model.intake.tokenize(prompt) for _ in range(10)))

    model, text = ChatModel(tmp_path, FAMILIES["plain"]), "é" + "get_weather " * 17_000
    assert all(text in tokenized.text for tokenized in asyncio.run(tokenize_concurrently()))


def test_a_text_with_too_many_tokens_is_not_tokenized(agent):
    assert "about 1,400,000 tokens" in agent.json("/tokenize", {"inputs": "a," * 700_000}, 422)["error"]


def test_embeddings_past_the_limit_are_refused():
    def estimate_bytes(output_width):
        return PoolingJob([([1], [])] * 2048, 1, output_width, metrics=None).estimate_response_bytes()

    assert estimate_bytes(4096) <= MAX_REQUEST_BYTES
    with pytest.raises(InvalidRequestError, match="at most 1,092 texts"):
        estimate_bytes(8192)


@pytest.mark.parametrize("options", [{}, {"n": 16}, {"logprobs": True, "top_logprobs": 5}], ids=str)
def test_an_ordinary_request_may_fill_a_long_context_and_is_never_refused_for_memory(options):
    request = Request(prompts=["a"], **options)
    assert limit_output_lengths(request, [100], LONG_CONTEXT) == [LONG_CONTEXT - 100]
    size = estimate_generation_size(request, 100)
    assert size.prompt_bytes + request.n * RESERVED_OUTPUT_TOKENS * size.token_bytes <= EXEMPT_BYTES


def test_without_max_tokens_the_output_is_limited_to_what_fits():
    options = {"prompts": ["a"], "logprobs": True, "top_logprobs": 20}
    (length,) = limit_output_lengths(Request(**options), [100], LONG_CONTEXT)
    assert limit_output_lengths(Request(**options, max_tokens=length), [100], LONG_CONTEXT) == [length]
    with pytest.raises(InvalidRequestError, match=f"{length:,} output tokens fit"):
        limit_output_lengths(Request(**options, max_tokens=length + 1), [100], LONG_CONTEXT)


def test_a_reservation_lasts_until_its_task_ends_and_large_ones_leave_space_for_small_ones():
    async def respond(byte_count):
        with budget.reserve(byte_count):
            pass
        await is_sent.wait()

    async def main():
        tasks = [asyncio.create_task(respond(MAX_REQUEST_BYTES)) for _ in range(4)]
        tasks += [asyncio.create_task(respond(EXEMPT_BYTES)) for _ in range(1000)]
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await respond(MAX_REQUEST_BYTES // 4)
        is_sent.set()
        await asyncio.gather(*tasks)

    budget, is_sent = ResponseMemoryBudget(), asyncio.Event()
    asyncio.run(main())
    assert budget.free_bytes == MAX_TOTAL_BYTES


def test_small_work_does_not_wait_for_large_work():
    async def main():
        costs_ms = [cost_ms for cost_ms in (50, 5000) for _ in range(2 * THREADS_PER_CLASS)]
        large_tasks = [asyncio.create_task(run_by_cost(cost_ms, is_released.wait)) for cost_ms in costs_ms]
        try:
            await asyncio.sleep(0)
            assert await asyncio.wait_for(run_by_cost(2, str, 1), 60) == "1"
        finally:
            is_released.set()
        await asyncio.gather(*large_tasks)

    is_released = threading.Event()
    asyncio.run(main())


@pytest.mark.parametrize("length", [0, 1, 256, 257, 512, 700])
def test_encoding_in_slices_gives_the_same_json(length):
    body = {"choices": [{"é": {"tokens": list(range(length)), "top": [{}, {"a": [None]}] * length}}], "empty": {}}
    assert encode_json_in_slices(body) == msgspec.json.encode(body)


def test_control_tokens_are_escaped_across_chunks(monkeypatch):
    escaper, text = controls.Controls(["<|end|>", "<|e", "|>"]), "a<|end|><|e<|end|" * 5
    expected = escaper.in_text(text)
    for chunk_chars in range(1, 10):
        monkeypatch.setattr(controls, "_CHUNK_CHARS", chunk_chars)
        assert escaper.in_text(text) == expected


def test_counting_in_chunks_does_not_change_a_truncated_prompt(tmp_path, monkeypatch):
    model, text = ChatModel(tmp_path, FAMILIES["plain"]), "get_weather é🐟 Oslo, " * 4000
    monkeypatch.setattr(tokenizer, "_MAX_UNCOUNTED_CHARS", 1000)
    monkeypatch.setattr(tokenizer, "_COUNTED_CHUNK_CHARS", 777)
    assert model.start(Request(prompts=[text], truncate=4000)).sequence.tokens == model.encode(text)[-4000:]
