"""Same request, same answer, with quantized weights: through the real launcher, on a real model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import pytest
from server import serving, unbroken_stream

WORDS = topics["exceptions"].split()
PROBES = [
    {"prompt": " ".join(WORDS[:60]), "temperature": 0.9, "seed": 7},
    {"prompt": "The capital of France is", "temperature": 0, "echo": True},
]
OTHERS = [{"prompt": " ".join(WORDS[9 * i : 11 * i + 1]), "seed": i, "max_tokens": 4 + i} for i in range(12)]
# Of SmolLM2-135M in bfloat16.
DENSE_BYTES = 269_030_016
# Its layers, keys and values, KV heads, and head size.
KV_ELEMENTS_PER_TOKEN = 30 * 2 * 3 * 64


def answer(server, request):
    """Text, tokens and logprobs. JSON carries a float exactly, so equal answers are equal to the bit."""
    return server.json("/v1/completions", {"max_tokens": 12, "logprobs": 3} | request)["choices"][0]


@pytest.mark.parametrize(
    ("bits", "share", "num_shards"),
    [
        (8, 0.55, 1),
        (4, 0.38, 2),
        pytest.param(8, 0.55, 2, marks=pytest.mark.slow),
        pytest.param(4, 0.38, 1, marks=pytest.mark.slow),
    ],
)
def test_a_crowd_and_a_warm_cache_change_nothing(bits, share, num_shards):
    # In a crowd, steps of this size cut the prompts at other places.
    with serving("--quantize", f"int{bits}", "--num-shards", num_shards, "--max-batch-prefill-tokens", 37) as server:
        alone = [answer(server, probe) for probe in PROBES]
        with ThreadPoolExecutor(len(OTHERS) + len(PROBES)) as pool:
            crowded = list(pool.map(partial(answer, server), OTHERS[:6] + PROBES + OTHERS[6:]))
        info = server.json("/info")
    assert crowded[6:-6] == alone
    assert "Paris" in alone[1]["text"]
    assert info["runtime"].endswith(f"_TP{num_shards}_PP1_EP1_W{bits}A16")
    assert sum(shard["weight_bytes"] for shard in info["shards"]) < share * DENSE_BYTES


def test_an_fp8_kv_cache_gives_the_same_output_in_a_batch_from_the_prefix_cache_and_after_recovery():
    flags = "--kv-cache-dtype", "fp8_e4m3", "--kv-cache-memory", "64MiB", "--max-batch-prefill-tokens", 37
    with serving(*flags) as server:
        expected = [answer(server, probe) for probe in PROBES]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(partial(answer, server), OTHERS[:4] + PROBES))[4:] == expected
        body = PROBES[0] | {"max_tokens": 40}
        text = answer(server, body)["text"]
        with unbroken_stream(server, body, text):
            server.child("shard 0").kill()
        info = server.json("/info")
    assert "Paris" in expected[1]["text"]
    assert (info["kv_cache_dtype"], info["runtime"].rpartition("_")[2]) == ("fp8", "KV8")
    assert "activation_dtype" not in info
    assert info["kv_cache_bytes"] == info["kv_cache_tokens"] * KV_ELEMENTS_PER_TOKEN
