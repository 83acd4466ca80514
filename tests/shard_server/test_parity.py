"""Logits against transformers' own, in float32."""

import json
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from stepper import logits_on_shards, mean_kl
from tiny_models import save_tiny_llama
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = torch.randint(301, (150,), generator=torch.Generator().manual_seed(0)).tolist()
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "stated head size": {"head_dim": 40, "rms_norm_eps": 0.01},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "llama3 rope": {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 8}},
    "yarn rope": {"rope_parameters": ROPE | {"rope_type": "yarn"}},
}


def assert_matches(model, folder, tolerance=2e-4, **settings):
    logits, _ = logits_on_shards(folder, TOKENS, **settings)
    torch.testing.assert_close(logits, model(torch.tensor([TOKENS])).logits[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_variants(tmp_path, backend, variant):
    assert_matches(save_tiny_llama(tmp_path, **VARIANTS[variant]), tmp_path, backend=backend)


@pytest.mark.parametrize(("backend", "num_shards"), [("cpu", 4), ("reference", 3)])
def test_shards_that_divide_nothing(tmp_path, backend, num_shards):
    model = save_tiny_llama(tmp_path, max_shard_size="100KB", **VARIANTS["biases"])
    assert_matches(model, tmp_path, backend=backend, num_shards=num_shards)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.3), (torch.float16, 0.02)])
def test_half_precision_checkpoints(tmp_path, dtype, tolerance):
    model = save_tiny_llama(tmp_path, dtype)
    assert_matches(model, tmp_path, tolerance)
    assert_matches(model, tmp_path, dtype="float32")


def test_rope_in_the_older_config_layout(tmp_path):
    model = save_tiny_llama(tmp_path, **VARIANTS["yarn rope"])
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(model, tmp_path)


def real_model(model_id, num_tokens):
    """Its folder, some prose, and transformers' logits on that."""
    folder = snapshot_download(model_id, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns=["*/*"])
    prose = " ".join(topics["objects"].split() + topics["naming"].split())
    tokens = AutoTokenizer.from_pretrained(folder).encode(prose)[:num_tokens]
    assert len(tokens) == num_tokens
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    return folder, tokens, logits


@pytest.fixture(scope="module")
def smollm():
    return real_model("HuggingFaceTB/SmolLM2-135M-Instruct", 1200)


@pytest.fixture(scope="module")
def granite_moe():
    return real_model("ibm-granite/granite-3.1-1b-a400m-instruct", 600)


@pytest.mark.parametrize("num_shards", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (2, 3))])
def test_real_weights(smollm, num_shards):
    folder, tokens, expected = smollm
    logits, _ = logits_on_shards(folder, tokens, num_shards)
    divergence = mean_kl(expected, logits)
    print(f"mean KL divergence on {num_shards} shards: {divergence:.5f}")
    assert divergence <= 0.002


# transformers' own bfloat16 is 0.013 from its float32.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 0.013),
        ({"num_shards": 2}, 0.013),
        ({"num_shards": 3}, 0.013),
        ({"num_shards": 3, "expert_parallel": True}, 0.013),
        ({"quantize": "int8"}, 0.013),
        ({"quantize": "int4"}, 0.15),
    ],
    ids=str,
)
def test_real_experts(granite_moe, settings, most):
    folder, tokens, expected = granite_moe
    logits, weight_bytes = logits_on_shards(folder, tokens, **settings)
    divergence = mean_kl(expected, logits)
    print(f"mean KL divergence with {settings}: {divergence:.5f}, in {sum(weight_bytes) / 1e6:.0f} MB")
    assert divergence <= most
