"""Checkpoints that loaders commonly get wrong without any error."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from stepper import Stepper
from tiny_models import TINY_LLAMA, save_tiny_llama

from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError

TOKENS = list(range(1, 60))


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def test_no_parameter_can_go_missing_unnoticed(tmp_path):
    tensors = save_tiny_llama(tmp_path, num_hidden_layers=1, attention_bias=True, mlp_bias=True).state_dict()
    assert tensors.keys() == load_file(tmp_path / "model.safetensors").keys()
    for missing in tensors:
        save_file({name: tensor for name, tensor in tensors.items() if name != missing}, tmp_path / "model.safetensors")
        with pytest.raises(StartupError, match=missing):
            Stepper(tmp_path, backend="reference")


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 4.0}])
def test_the_older_layouts_rope_base_is_read_with_and_without_scaling(tmp_path, scaling):
    rope = {"rope_type": "linear", "factor": 4.0} if scaling else {"rope_type": "default"}
    model = save_tiny_llama(tmp_path, rope_parameters=rope | {"rope_theta": 50.0})
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=50.0)
    logits = Stepper(tmp_path, backend="reference").logits(TOKENS)
    torch.testing.assert_close(logits, model(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)


def test_an_unknown_rope_in_the_older_layout_is_refused(tmp_path):
    save_tiny_llama(tmp_path)
    edit_config(tmp_path, rope_parameters=None, rope_scaling={"type": "spiral", "factor": 4.0})
    with pytest.raises(StartupError, match="spiral"):
        Stepper(tmp_path, backend="reference")


def test_a_stated_head_size_sizes_the_cache(tmp_path):
    save_tiny_llama(tmp_path, head_dim=64)
    info = Stepper(tmp_path, backend="reference").shard.info
    values_per_token = 2 * TINY_LLAMA["num_hidden_layers"] * TINY_LLAMA["num_key_value_heads"] * 64
    assert info.page_bytes == info.page_tokens * values_per_token * torch.float32.itemsize


def test_a_config_that_understates_the_precision_does_not_narrow_it(tmp_path):
    save_tiny_llama(tmp_path)
    edit_config(tmp_path, dtype="bfloat16", torch_dtype="bfloat16")
    assert Stepper(tmp_path, backend="reference").shard.info.dtype == "float32"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_padding_is_not_sampled_even_where_every_real_logit_is_below_zero(tmp_path, backend):
    model = save_tiny_llama(tmp_path)
    model.model.embed_tokens.weight[:, 0] = 1000
    model.lm_head.weight[:, 0] = -3
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert model(torch.tensor([TOKENS])).logits.max() < -10

    tokens = Stepper(tmp_path, backend=backend).generate(TOKENS, 30, temperature=1, seed=1).tokens
    assert len(tokens) == 30
    assert max(token.id for token in tokens) < TINY_LLAMA["vocab_size"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_nan_in_the_weights_fails_the_request_that_meets_it_and_no_later_one(tmp_path, backend):
    model = save_tiny_llama(tmp_path)
    expected = Stepper(tmp_path, backend=backend).generate([1, 2, 3], 4).tokens
    poisoned = next(token for token in range(100, 200) if token not in [each.id for each in expected])
    model.model.embed_tokens.weight[poisoned] = torch.nan
    save_file(model.state_dict(), tmp_path / "model.safetensors")

    stepper = Stepper(tmp_path, backend=backend)
    failed = stepper.generate([*range(1, 12), poisoned], 4)
    assert (failed.finish, list(failed.tokens)) == (pb.FINISH_NOT_FINITE, [])
    assert stepper.generate([1, 2, 3], 4).tokens == expected


def test_an_index_left_over_from_an_earlier_save_is_passed_over(tmp_path):
    save_tiny_llama(tmp_path, max_shard_size="200KB")
    index = (tmp_path / "model.safetensors.index.json").read_text()
    expected = Stepper(tmp_path, backend="reference").logits(TOKENS)
    save_tiny_llama(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert torch.equal(Stepper(tmp_path, backend="reference").logits(TOKENS), expected)


def test_a_decoder_that_its_config_makes_bidirectional_is_refused(tmp_path):
    save_tiny_llama(tmp_path)
    edit_config(tmp_path, is_causal=False)
    with pytest.raises(StartupError, match="not causal"):
        Stepper(tmp_path, backend="reference")
