import asyncio
import base64
import inspect
import io
import json
import socket
import subprocess
import sys

import numpy as np
import pydantic
import pytest
from fake_server import FakeServer, reference_tokenizer
from fake_shard import NOT_FINITE
from PIL import Image
from pooling_models import save_tiny, save_tokenizer
from server import MODEL

import shoal
from shoal._requests import generate_requests
from shoal_kernels.sampling import Setting
from shoal_proto import public_pb2
from shoal_proto.sampling import BOUNDS
from shoal_router.api.rpc_messages import request_of
from shoal_router.request import Request

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_tiny(folder, "bert", hidden_size=2, num_attention_heads=1)
    save_tokenizer(folder)
    shards = [{"page_bytes": 0, "max_pages": 0, "max_step_tokens": 256}]
    with FakeServer(shards, folder, max_client_batch_size=3, payload_limit=4096) as server:
        yield server


class Blocking:
    """An AsyncClient with Client's interface, so that each test runs on both."""

    def __init__(self, address, **keywords):
        self._client = shoal.AsyncClient(address, **keywords)
        self._runner = asyncio.Runner()

    def __enter__(self):
        self._runner.run(self._client.__aenter__())
        return self

    def __exit__(self, *details):
        self._runner.run(self._client.__aexit__(*details))
        self._runner.close()

    def __getattr__(self, name):
        return lambda *args, **options: self._runner.run(getattr(self._client, name)(*args, **options))

    def stream(self, *args, **options):
        pieces, run = self._client.stream(*args, **options), self._runner.get_loop().run_until_complete
        try:
            while piece := run(anext(pieces, None)):
                yield piece
        finally:
            run(pieces.aclose())


@pytest.fixture(params=[shoal.Client, Blocking], ids=["Client", "AsyncClient"])
def connect(request):
    return request.param


@pytest.fixture
def client(connect, router):
    with connect(router.address) as client:
        yield client


def test_answers_are_those_of_http(client, router):
    options = {"max_tokens": 8, "seed": 3, "n": 2}
    result = client.generate("The tide", **options)
    expected = router.openai.completions.create(model="any", prompt="The tide", **options)
    assert [choice.text for choice in result.choices] == [choice.text for choice in expected.choices]
    assert (result.text, result.finish_reason, result.seed) == (expected.choices[0].text, "length", 3)
    assert result.usage == shoal.Usage(prompt_tokens=2, cached_tokens=0, completion_tokens=8)
    assert client.generate(reference_tokenizer().encode("The tide"), **options) == result
    expected = router.openai.chat.completions.create(model="any", messages=HELLO, **options)
    assert client.chat(HELLO, **options).text == expected.choices[0].message.content


def test_a_list_longer_than_the_servers_queue_gives_results_in_order(client):
    prompts = [f"Prompt {number}" for number in range(30)]
    options = {"max_tokens": 20, "temperature": 0, "stop": "th"}
    together = [result.tokens for result in client.generate(prompts, **options)]
    assert together == [client.generate(prompt, **options).tokens for prompt in prompts]
    assert [result.seed for result in client.chat([HELLO, HELLO], **options)] == [None, None]
    assert client.generate([]) == []


@pytest.mark.parametrize("prompt", ["Hello", HELLO])
def test_a_stream_joins_to_the_whole_answer(client, router, prompt):
    with router.saying("One 🐟 two three four"):
        pieces = list(client.stream(prompt, stop="three"))
    assert "".join(piece.text for piece in pieces) == "One 🐟 two "
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert pieces[-1].usage.completion_tokens == sum(len(piece.tokens) for piece in pieces)


def test_logprobs(client):
    result = client.generate("The tide is high", max_tokens=2, top_logprobs=3, prompt_logprobs=True)
    assert [token.logprob is None for token in result.prompt_tokens] == [True, False, False, False]
    assert [(len(token.top), token.top[0].logprob == token.logprob) for token in result.tokens] == [(3, True)] * 2
    assert client.generate("The tide", max_tokens=1).tokens[0].logprob is None


def test_info(client, router):
    info = client.info()
    assert (info.model_id, info.max_total_tokens, info.max_concurrent_requests) == (MODEL, 1024, 8)
    assert (info.task, info.served_model_name) == ("generate", MODEL)
    assert [vars(shard) for shard in info.shards] == router.json("/info")["shards"]


def test_closing_a_stream_cancels_it(client, router):
    dropped = router.metrics()["tgi_request_failure:dropped"]
    with router.slowly(0.1):
        stream = client.stream("Hello")
        next(stream)
        stream.close()
        router.wait_for_metrics(shoal_kv_pages_used=0, **{"tgi_request_failure:dropped": dropped + 1})


@pytest.mark.parametrize("prompt", ["Hello", ["Hello", "there"], ["a " * 30_000] * 400], ids=["one", "list", "unsent"])
def test_a_timeout_cancels_the_work(connect, router, prompt):
    with router.slowly(0.05), connect(router.address, timeout=0.3) as client:
        with pytest.raises(TimeoutError):
            client.generate(prompt, truncate=2)
        router.wait_for_metrics(shoal_kv_pages_used=0)


def test_a_conversation_is_tokenised_as_transformers_does_it(client, router):
    expected = reference_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert client.tokenize(HELLO).ids == expected
    assert client.chat(HELLO, max_tokens=1).usage.prompt_tokens == len(expected)
    tokenized = client.tokenize("A 🐟 swims")
    assert tokenized.ids == reference_tokenizer().encode("A 🐟 swims")
    assert tokenized.text.encode()[slice(*tokenized.offsets[-1])] in b" swims"


def test_a_salt_keeps_cached_prefixes_apart(client):
    prompt, salts = f"{type(client).__name__} " + "The tide is high. " * 10, ["a", "b", "a"]
    cached = [client.generate(prompt, max_tokens=1, cache_salt=salt).usage.cached_tokens for salt in salts]
    assert cached[:2] == [0, 0] and cached[2] > 0


def test_a_tool_loop_with_reasoning(client, router):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": Pet.model_json_schema()}}]
    call = '<tool_call>\n{"name": "tide", "arguments": {"name": "Bo", "age": 3}}\n</tool_call>'
    with router.saying(f"<think>Ask.</think>{call}", reference_tokenizer().eos_token_id):
        result, pieces = client.chat(HELLO, tools=tools), list(client.stream(HELLO, tools=tools))
    (call,) = result.tool_calls
    assert (result.reasoning, result.text, result.finish_reason) == ("Ask.", "", "tool_calls")
    assert (call.name, json.loads(call.arguments)) == ("tide", {"name": "Bo", "age": 3})
    assert "".join(piece.reasoning for piece in pieces) == "Ask."
    assert "".join(part.arguments for piece in pieces for part in piece.tool_calls) == call.arguments

    messages = [*HELLO, result.message, {"role": "tool", "tool_call_id": call.id, "content": "High at noon"}]
    fields = {"tools": tools, "chat_template_kwargs": {"greeting": "Ahoy"}}
    tokenized = client.tokenize(messages, **fields)
    assert tokenized.text.startswith("Ahoy") and "High at noon" in tokenized.text
    router.json("/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields)
    assert tokenized.ids == router.model.admissions[-1].tokens


def test_an_image_reaches_the_router_however_it_is_given(tmp_path):
    picture = Image.new("RGB", (2, 2), "red")
    picture.save(path := tmp_path / "red.png")
    encoded = base64.b64encode(path.read_bytes()).decode()
    parts = [{"type": "image", "image": each} for each in (picture, path, path.read_bytes())]
    parts += [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}]
    (message,) = generate_requests([[{"role": "user", "content": [*parts, {"type": "text", "text": "Same?"}]}]], {})
    *images, text = request_of(message).prompts[0].messages[0].content
    assert ([image.url.partition(";base64,")[2] for image in images], text) == ([encoded] * 4, "Same?")


def test_a_low_image_detail_is_refused_as_over_http():
    part = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    with pytest.raises(shoal.InvalidRequestError, match="`detail`"):
        generate_requests([[{"role": "user", "content": [part]}]], {})


def test_a_long_list_of_texts_is_embedded_as_over_http(connect, embedder):
    texts = [f"w{number} " * (1 + number) for number in range(7)]
    expected = [embedder.json("/v1/embeddings", {"input": text})["data"][0]["embedding"] for text in texts]
    with connect(embedder.address) as client:
        assert client.embed(texts) == pytest.approx(np.array(expected))
        assert client.embed(texts[1], dimensions=1).shape == (1,)
        with pytest.raises(shoal.ContextLengthError, match="index 6"):
            client.embed([*texts, "w1 " * 200])
        assert client.embed("w1 " * 200, truncate=True).shape == (2,)
        assert client.embed(["w1 " * 600] * 3, truncate=True).shape == (3, 2)


class Pet(pydantic.BaseModel):
    name: str
    age: int


@pytest.mark.parametrize(
    ("option", "field"),
    [
        ({"json_schema": Pet}, {"structured_outputs": {"json": Pet.model_json_schema()}}),
        ({"regex": "[a-z]+"}, {"structured_outputs": {"regex": "[a-z]+"}}),
        ({"choice": ["yes", "no"]}, {"structured_outputs": {"choice": ["yes", "no"]}}),
        ({"grammar": 'start: "a"'}, {"structured_outputs": {"grammar": 'start: "a"'}}),
    ],
)
def test_a_format_reaches_the_shards_as_it_does_over_http(client, router, option, field):
    client.chat(HELLO, max_tokens=1, **option)
    router.json("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1} | field)
    ours, theirs = router.model.admissions[-2:]
    assert ours.grammar and ours.grammar == theirs.grammar


def test_a_client_finds_the_server_by_its_http_address(connect, router):
    with connect(f"{router.url}/v1") as client:
        assert client.info().model_id == MODEL
    with pytest.raises(shoal.UnavailableError, match="closed"):
        with shoal.Client(router.address) as client:
            pass
        client.info()


def test_an_https_address_never_gets_the_key_in_the_clear(connect):
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        connect(f"https://127.0.0.1:{proxy.getsockname()[1]}/v1", api_key="sesame", timeout=0.2) as client,
    ):
        with pytest.raises(TimeoutError):
            client.info()
        with proxy.accept()[0] as connection:
            assert connection.recv(2) == b"\x16\x03"  # A TLS handshake.


def test_a_call_that_a_close_cuts_short_fails_without_cancelling_its_task(router):
    async def run():
        async with shoal.AsyncClient(router.address) as client:
            stream, whole = client.stream("Hello"), asyncio.create_task(client.generate("Hello"))
            await anext(stream)
        with pytest.raises(shoal.UnavailableError, match="closed"):
            await whole
        with pytest.raises(shoal.UnavailableError, match="closed"):
            _ = [piece async for piece in stream]

    with router.slowly(0.05):
        asyncio.run(run())
    router.wait_for_metrics(shoal_kv_pages_used=0)


def test_the_blocking_client_works_inside_a_running_loop(router):
    async def cell():
        with shoal.Client(router.address) as client:
            pieces = list(client.stream("Hello", max_tokens=3, seed=1))
            return "".join(piece.text for piece in pieces), client.generate(["Hello"], max_tokens=3, seed=1)[0].text

    streamed, whole = asyncio.run(cell())
    assert streamed == whole


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ([-1], {}, "prompt"),
        ([49152], {}, "prompt"),
        ([{"role": "wizard", "content": "Hello"}], {}, "messages"),
        ([{"role": "user", "text": "Hello"}], {}, "messages"),
        ("Hello", {"temperature": float("nan")}, "temperature"),
        ("Hello", {"logit_bias": {1: 1, 2: float("nan")}}, "logit_bias"),
        ("Hello", {"max_tokens": 0}, "max_tokens"),
        ("Hello", {"n": 9}, "n"),
        ("Hello", {"seed": -1}, "seed"),
        ("Hello", {"regex": "("}, "regex"),
        ("Hello", {"regex": "a", "choice": ["a"]}, "regex"),
        ("Hello", {"choice": []}, "choice"),
        ("Hello", {"json_schema": "[1"}, "json_schema"),
        ("Hello", {"thinks": False}, "prompt"),
        (HELLO, {"tools": [{"description": 3}]}, "tools"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "messages"),
        ("a" * 70_000, {}, None),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_raises_an_error_that_names_the_field(client, prompt, options, field):
    for call in (lambda: client.generate(prompt, **options), lambda: list(client.stream(prompt, **options))):
        with pytest.raises(shoal.InvalidRequestError) as raised:
            call()
        assert raised.value.field == field


@pytest.mark.parametrize("messages", ["Hello", ["Hello"], [1, 2], HELLO[0], [HELLO, "Hello"], [[]]], ids=str)
def test_chat_takes_only_conversations(client, messages):
    with pytest.raises(shoal.InvalidRequestError, match="role") as raised:
        client.chat(messages, max_tokens=1)
    assert raised.value.field == "messages"


def test_one_bad_prompt_cancels_the_rest_of_its_list(client, router):
    with router.slowly(0.1):
        with pytest.raises(shoal.ContextLengthError, match="index 1"):
            client.generate(["Hello", [1] * 2000])
        router.wait_for_metrics(shoal_kv_pages_used=0)


def test_a_prompt_over_the_payload_limit_is_named_in_its_list(client):
    with pytest.raises(shoal.InvalidRequestError, match=r"(?s)--payload-limit.*index 1"):
        client.generate(["Hello", "a" * 70_000, *["Hello"] * 50], max_tokens=1)


def test_other_failures_have_their_own_errors(client, connect, router):
    with pytest.raises(TypeError, match="max_new_tokens"):
        client.generate("Hello", max_new_tokens=3)
    with pytest.raises(shoal.ContextLengthError):
        client.generate([1] * 2000)
    with pytest.raises(shoal.ToolError):
        client.chat(HELLO, tools=[{"name": "a"}], tool_choice="b")
    with pytest.raises(shoal.InvalidRequestError, match="`generate`"):
        client.embed("Hello")
    with router.saying(NOT_FINITE), pytest.raises(shoal.GenerationError, match="not finite"):
        client.generate("Hello")
    with router.slowly():
        stream = client.stream("Hello", n=8)
        next(stream)
        with pytest.raises(shoal.OverloadedError):
            client.generate("Hello")
        stream.close()
    router.wait_for_metrics(shoal_kv_pages_used=0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with connect(f"127.0.0.1:{deaf.getsockname()[1]}") as lost, pytest.raises(shoal.UnavailableError):
            lost.info()


def test_a_list_waits_out_a_full_queue(client, router):
    with router.slowly(0.01), shoal.Client(router.address) as other:
        stream = other.stream("Hello", n=8, max_tokens=20)
        next(stream)
        assert [result.usage.completion_tokens for result in client.generate(["a", "b"], max_tokens=2)] == [2, 2]
        assert sum(piece.finish_reason == "length" for piece in stream) == 8


@pytest.mark.parametrize("kind", [shoal.AsyncClient, shoal.Engine, shoal.AsyncEngine])
def test_all_four_have_the_same_methods(kind):
    def methods(owner):
        members = inspect.getmembers(owner, inspect.isfunction)
        return {name: (inspect.signature(each).parameters, each.__doc__) for name, each in members if name[0] != "_"}

    assert methods(kind) == methods(shoal.Client)


def test_the_client_the_service_and_the_router_have_the_same_options():
    options = {field.name for field in public_pb2.Options.DESCRIPTOR.fields}
    assert options == shoal.Options.__annotations__.keys()
    assert options - set(Request.__struct_fields__) == {"prompt_logprobs", "json_schema", "regex", "choice", "grammar"}


@pytest.mark.parametrize("name", BOUNDS)
def test_each_sampling_option_goes_by_its_name_from_every_api_to_the_sampler(router, command, monkeypatch, name):
    """It fails for a new option until each message on its way has the field."""
    option = {name: 3 if name == "top_k" else 0.5}
    body = option | {"messages": HELLO, "input": "Hi", "prompt": None, "max_tokens": 1}
    router.model.admissions.clear()
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        router.json(path, body)
    router.json("/v1/completions", body | {"prompt": "Hi"})
    with shoal.Client(router.address) as client:
        client.generate("Hi", max_tokens=1, **option)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    command("chat", "--url", router.url, "--max-tokens", 1, f"--{name.replace('_', '-')}", option[name])
    router.json("/generate", {"inputs": "Hi", "parameters": option | {"max_new_tokens": 1}})
    *others, tgi = (admission.sampling for admission in router.model.admissions)
    assert [getattr(sampling, name) for sampling in others] == [option[name]] * 6
    assert getattr(tgi, name.replace("frequency", "share")) == option[name]
    assert name.upper() in Setting.__members__


def test_importing_shoal_loads_no_heavy_library():
    heavy = {"torch", "transformers", "numpy", "numba", "aiohttp", "typer", "huggingface_hub", "shoal_launcher"}
    code = f"import sys, shoal; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
