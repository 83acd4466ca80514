"""What a new user meets, on a server of two shards."""

import asyncio
import ipaddress
import json
import math
import subprocess
import urllib.error
from pathlib import Path

import psutil
import pytest
from huggingface_hub import try_to_load_from_cache
from pathological_grammars import build_lark_chain, build_optional_chain, build_optional_properties, build_ref_chain
from safetensors import safe_open
from server import MODEL, events, serving

import shoal

MESSAGES = [{"role": "user", "content": "Name three kinds of fish."}]


@pytest.fixture(scope="module")
def server():
    # The stack that grammars need must not depend on this limit.
    with serving("--num-shards", 2, wrapper=["sh", "-c", 'ulimit -s 1024; exec "$@"', "sh"]) as server:
        yield server


@pytest.fixture(scope="module")
def answer_over_http(server):
    reply = server.json("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 16, "temperature": 0})
    return reply["choices"][0]["message"]["content"]


def test_the_printed_curl_line_streams_an_answer(server):
    output = subprocess.run(["sh", "-c", server.curl_line], capture_output=True, check=True, timeout=120).stdout
    pieces = [event["choices"][0]["delta"].get("content") for event in events(output.splitlines())]
    assert len([piece for piece in pieces if piece]) > 1
    assert output.rstrip().endswith(b"data: [DONE]")


def test_the_memory_budget_is_logged_once(server):
    assert server.log().count("Memory budget") == 1


def test_each_shard_holds_its_share_of_the_weights(server):
    with safe_open(Path(try_to_load_from_cache(MODEL, "model.safetensors")), "numpy") as file:
        whole_bytes = 2 * sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
    shards = server.json("/info")["shards"]
    assert [shard["rank"] for shard in shards] == [0, 1]
    assert {shard["pid"] for shard in shards} < {child.pid for child in server.children()}
    sizes = [shard["weight_bytes"] for shard in shards]
    # Some processors hold each weight in 12 bits.
    assert 0.75 * whole_bytes <= sum(sizes) <= 1.05 * whole_bytes
    assert max(sizes) <= 0.55 * sum(sizes)


def test_the_client_gives_the_same_answer_as_http(server, answer_over_http):
    with shoal.Client(server.grpc_address) as client:
        assert client.info().model_id == MODEL
        assert client.chat(MESSAGES, max_tokens=16, temperature=0).text == answer_over_http
        pieces = [piece.text for piece in client.stream(MESSAGES, max_tokens=16, temperature=0)]
    assert len(pieces) > 1
    assert "".join(pieces) == answer_over_http


def test_the_async_client_gives_the_same_answer_as_http(server, answer_over_http):
    async def ask():
        async with shoal.AsyncClient(server.grpc_address) as client:
            return await client.chat(MESSAGES, max_tokens=16, temperature=0)

    assert asyncio.run(ask()).text == answer_over_http


@pytest.mark.parametrize("prompt", ["", [10**6], "fish " * 9000], ids=["empty", "unknown token", "overlong"])
def test_a_bad_request_disturbs_no_other(server, answer_over_http, prompt):
    body = {"messages": MESSAGES, "max_tokens": 16, "temperature": 0, "stream": True}
    with server.open("/v1/chat/completions", body) as stream:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.json("/v1/completions", {"prompt": prompt})
        text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events(stream))
    assert 400 <= refusal.value.code < 500
    assert text == answer_over_http


def test_a_large_grammar_is_followed_or_refused_and_no_process_dies(server):
    def generate(format):
        field = "json_schema" if format.kind == "json" else format.kind
        return client.generate("JSON:", max_tokens=30, temperature=0, **{field: format.value}).text

    with shoal.Client(server.grpc_address) as client:
        for format in (build_ref_chain(1000), build_lark_chain(10_000), build_optional_chain(25_000)):
            with pytest.raises(shoal.InvalidRequestError, match="too complex"):
                generate(format)
        assert set(generate(build_lark_chain(1500))) == {"a"}
        assert isinstance(json.loads(generate(build_optional_properties(500))), dict)
    assert server.metric("shoal_shard_restarts_total") == 0


def test_every_listener_is_on_loopback(server):
    connections = [each for child in server.children() for each in child.net_connections("inet")]
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(addresses) >= 2
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
