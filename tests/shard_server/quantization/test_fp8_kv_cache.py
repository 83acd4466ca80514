"""--kv-cache-dtype fp8 on a whole shard. tests/kernels/test_attention.py covers the kernels."""

import pytest
import torch
from pooling_models import load, save_tiny
from stepper import Stepper
from tiny_models import save_tiny_llama
from transformers import AutoModelForCausalLM, DynamicCache

from shoal_proto.errors import StartupError
from shoal_proto.fingerprint import fingerprint
from shoal_proto.settings import Settings

TOKENS = list(range(5, 300, 7))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_tiny_llama(directory)
    return directory


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *args, **kwargs)


@pytest.mark.parametrize(
    ("backend", "model_impl"), [("reference", "native"), ("cpu", "native"), ("cpu", "transformers")]
)
def test_logits_match_transformers_with_a_rounded_cache(model_directory, backend, model_impl):
    model = AutoModelForCausalLM.from_pretrained(model_directory).requires_grad_(False)
    expected = model(torch.tensor([TOKENS]), past_key_values=Fp8Cache()).logits[0]

    stepper = Stepper(model_directory, backend=backend, model_impl=model_impl, kv_cache_dtype="fp8")

    # A float32 rounding difference can change an fp8 code, and with it the logits of all later tokens.
    assert (stepper.logits(TOKENS) - expected).abs().amax(1).quantile(0.25) < 2e-4
    layer_count, kv_head_count, head_size, info = 2, 2, 16, stepper.shard.info
    assert info.page_bytes == info.page_tokens * layer_count * 2 * kv_head_count * head_size


def test_drafts_do_not_change_the_output(model_directory):
    def generate(**settings):
        stepper = Stepper(model_directory, kv_cache_dtype="fp8_e4m3", **settings)
        return stepper.generate(TOKENS, 20, temperature=1, seed=3).tokens, stepper.shard.info.page_bytes

    expected_tokens, page_bytes = generate()
    assert generate(speculate=3, draft_model=str(model_directory)) == (expected_tokens, 2 * page_bytes)


def test_a_model_without_a_kv_cache_is_refused(tmp_path):
    save_tiny(tmp_path, "bert")
    with pytest.raises(StartupError, match="task is embed, which has no KV cache"):
        load(tmp_path, kv_cache_dtype="fp8")


def test_fp8_settings_change_the_fingerprint_only_when_set():
    def compute_fingerprint(**settings):
        return fingerprint(Settings(model_id="owner/model", **settings))

    # Existing batch job records hold this value.
    assert compute_fingerprint() == "dd1ba7ad1dbc2141"
    with_fp8_cache = compute_fingerprint(kv_cache_dtype="fp8")
    assert compute_fingerprint(kv_cache_dtype="fp8_e4m3") == with_fp8_cache
    assert len({compute_fingerprint(), with_fp8_cache, compute_fingerprint(activation_dtype="fp8")}) == 3
