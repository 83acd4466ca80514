"""Each tensor of a checkpoint is applied, is harmless, or stops start-up by name."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pooling_models
import pytest
import torch
from safetensors.torch import load_file, save_file
from stepper import Stepper, logits_on_shards
from tiny_models import save_tiny_llama, save_tiny_model
from tiny_transformers import save_tiny, save_tiny_llava
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from shoal_proto.errors import StartupError

TOKENS = list(range(3, 23))
QUANTIZED_CHECKPOINTS = Path(__file__).parent / "quantization/checkpoints"
IMPLEMENTATIONS = ["native", "transformers"]
LAYER = "model.layers.0."


def add_tensors(directory, tensors, file_name="model.safetensors"):
    """`tensors` is a dict, or names for tensors of ones."""
    added = tensors if isinstance(tensors, dict) else {name: torch.ones(4) for name in tensors}
    stored = {name: tensor.clone() for name, tensor in load_file(directory / file_name).items()}
    save_file(stored | added, directory / file_name)


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_model(directory, **settings):
    return Stepper(directory, backend="reference", **settings)


def expect_refusal(name):
    return pytest.raises(StartupError, match=f"does not use: {re.escape(name)}")


def load_ranks(directory, private_directory, num_shards, **settings):
    """A future of each rank's loaded shard."""
    with ThreadPoolExecutor(num_shards) as pool:
        options = {"private_folder": str(private_directory), "num_shards": num_shards, **settings}
        return [pool.submit(Stepper, directory, rank, **options) for rank in range(num_shards)]


@pytest.mark.parametrize("model_impl", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "name",
    [
        LAYER + "self_attn.q_proj.bias",
        LAYER + "self_attn.o_proj.bias",
        LAYER + "self_attn.q_norm.weight",
        LAYER + "self_attn.q_proj.lora_A.weight",
        LAYER + "mlp.down_proj.weight_scale",
        LAYER + "mlp.act_fn.scales",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "temperature",
    ],
)
def test_an_unused_tensor_is_refused_by_name(tmp_path, model_impl, name):
    save_tiny_llama(tmp_path)
    add_tensors(tmp_path, [name])
    with expect_refusal(name):
        load_model(tmp_path, model_impl=model_impl)


@pytest.mark.parametrize("model_impl", IMPLEMENTATIONS)
def test_harmless_tensors_change_nothing(tmp_path, model_impl):
    save_tiny_llama(tmp_path)
    expected = load_model(tmp_path, model_impl=model_impl).logits(TOKENS)
    in_layer = ["self_attn.rotary_emb.inv_freq", "self_attn.k_scale", "self_attn.v_scale", "mlp.up_proj.input_scale"]
    add_tensors(tmp_path, [LAYER + name for name in in_layer])
    add_tensors(tmp_path, ["model.vision_tower.encoder.weight", "visual.merger.weight", "v_head.summary.weight"])
    add_tensors(tmp_path, ["mtp.fc.weight", "model.mtp_block.0.mlp.weight", "model.layers.2.eh_proj.weight"])
    add_tensors(tmp_path, {LAYER + "self_attn.q_proj.bias": torch.zeros(96)})
    update_config(tmp_path, num_nextn_predict_layers=1)
    assert torch.equal(load_model(tmp_path, model_impl=model_impl).logits(TOKENS), expected)


def test_a_tensor_that_the_index_omits_is_accounted_for(tmp_path):
    save_tiny_llama(tmp_path, max_shard_size="200KB")
    add_tensors(tmp_path, ["lm_head.bias"], min(tmp_path.glob("*.safetensors")).name)
    with expect_refusal("lm_head.bias"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "checkpoint", ["awq", "gptq-4bit", "compressed-tensors-w4a16", "fp8-blocks", "bitsandbytes-fp4"]
)
def test_an_unused_tensor_of_a_quantized_module_is_refused(tmp_path, checkpoint):
    shutil.copytree(QUANTIZED_CHECKPOINTS / checkpoint, tmp_path, dirs_exist_ok=True)
    add_tensors(tmp_path, [name := LAYER + "mlp.down_proj.pre_quant_scale"])
    with expect_refusal(name):
        load_model(tmp_path)


def test_a_draft_model_is_checked(tmp_path):
    for name in ("target", "draft"):
        save_tiny_llama(tmp_path / name)
    add_tensors(tmp_path / "draft", ["lm_head.bias"])
    with pytest.raises(StartupError, match=r"draft has tensors .* lm_head\.bias"):
        load_model(tmp_path / "target", speculate=2, draft_model=str(tmp_path / "draft"))


def test_a_vision_tower_that_runs_is_checked(tmp_path):
    save_tiny_llava(tmp_path)
    tower_name = next(name for name in load_file(tmp_path / "model.safetensors") if "vision_tower" in name)
    add_tensors(tmp_path, [name := f"{tower_name}_gain"])
    with expect_refusal(name):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["experts.3.w2.bias", "experts.4.w2.weight"])
def test_expert_parallel_ranks_together_check_every_expert(tmp_path, name):
    save_tiny_model(tmp_path / "model", "mixtral", num_local_experts=4)
    add_tensors(tmp_path / "model", [name := f"{LAYER}block_sparse_moe.{name}"])
    with expect_refusal(name):
        load_ranks(tmp_path / "model", tmp_path, 2, expert_parallel=True)[1].result()


@pytest.mark.parametrize("loader", [AutoModelForMaskedLM, AutoModelForSequenceClassification])
def test_a_pooling_model_ignores_other_heads_but_not_a_tensor_in_its_layers(tmp_path, loader):
    pooling_models.save_tiny(tmp_path, "bert", loader)
    expected = pooling_models.run(pooling_models.load(tmp_path, "reference"), [TOKENS])
    add_tensors(tmp_path, ["cls.seq_relationship.weight", "cls.predictions.gain", "bert.embeddings.position_ids"])
    assert pooling_models.run(pooling_models.load(tmp_path, "reference"), [TOKENS]) == expected
    add_tensors(tmp_path, [name := "bert.encoder.layer.0.attention.self.layer_norm_q.weight"])
    with expect_refusal(name):
        pooling_models.load(tmp_path, "reference")


def test_an_adapter_is_refused(tmp_path):
    save_tiny_llama(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"PEFT adapter \(adapter_config\.json\)"):
        load_model(tmp_path)


def save_awq_scaled_model(directory, model_type, down_name, **options):
    """Scales the activations as AWQ does, which leaves the logits unchanged, and returns those."""
    model = save_tiny(directory, model_type, **options)
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(f"mlp.{down_name}.weight")]:
        scales = 0.5 + 2 * torch.rand(tensors[name].shape[1])
        tensors[name] *= scales
        tensors[name.replace(f"{down_name}.weight", "act.scales")] = scales
    save_file(tensors, directory / "model.safetensors")
    update_config(directory, quantization_config={"quant_method": "awq"})
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("model_type", "down_name", "options"),
    [
        ("starcoder2", "c_proj", {}),
        ("gpt_neox", "dense_4h_to_h", {"num_key_value_heads": 6}),
        ("gpt_bigcode", "c_proj", {"num_key_value_heads": 1}),
    ],
)
def test_awq_activation_scales_are_applied(tmp_path, model_type, down_name, options):
    expected = save_awq_scaled_model(tmp_path, model_type, down_name, **options)
    torch.testing.assert_close(Stepper(tmp_path).logits(TOKENS), expected, atol=3e-4, rtol=0)


@pytest.mark.slow
def test_awq_activation_scales_are_sharded(tmp_path):
    expected = save_awq_scaled_model(tmp_path, "starcoder2", "c_proj")
    torch.testing.assert_close(logits_on_shards(tmp_path, TOKENS, 3)[0], expected, atol=3e-4, rtol=0)
