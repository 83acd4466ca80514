"""Each format is read as its own library reads it. make_checkpoints.py says where the files came from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from stepper import Stepper, logits_on_shards, mean_kl
from transformers import LlamaConfig, LlamaForCausalLM

from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.quantization.formats import format_of
from shoal_shard.split import Piece

CHECKPOINTS = Path(__file__).parent / "checkpoints"
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
TOKENS = [7 * i % 24 for i in range(20)]
DOWN = "model.layers.0.mlp.down_proj"


def probe(inputs):
    return (1 + torch.arange(inputs) / inputs) * (-1) ** torch.arange(inputs)


class Sample:
    def __init__(self, name):
        self.folder = CHECKPOINTS / name
        config = describe_model(self.folder).config
        self.checkpoint, self.format = Checkpoint(self.folder), format_of(config)
        self.oracle = load_file(self.folder / "oracle.safetensors")
        self.model = LlamaForCausalLM(LlamaConfig(**config | {"quantization_config": None})).requires_grad_(False)

    def whole(self, module):
        outputs, inputs = self.model.get_submodule(module).weight.shape
        return Piece(module, outputs, inputs, slice(0, outputs), slice(0, inputs))

    def read(self, piece):
        return self.format.read(self.checkpoint, piece)

    def dense_logits(self):
        """From transformers, on the weights that the first test below shows to be the library's."""
        tensors = load_file(self.folder / "model.safetensors")
        tensors |= {f"{module}.weight": self.read(self.whole(module)).dequantize() for module in self.oracle}
        for name, parameter in self.model.named_parameters():
            parameter.copy_(tensors[name])
        return self.model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_of_the_library(name):
    sample = Sample(name)
    modules = [module for module, _ in sample.model.named_modules()]
    assert {module for module in modules if sample.format.holds(sample.checkpoint, module)} == set(sample.oracle)
    for module, product in sample.oracle.items():
        weight = sample.read(sample.whole(module)).dequantize()
        # One step of an 8-bit code is 2e-3.
        torch.testing.assert_close(weight @ probe(weight.shape[1]), product, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_any_piece_has_exactly_the_values_of_the_whole(name):
    sample = Sample(name)
    cuts = [(0, 16), (16, 64), (32, 48), (8, 40), (3, 22), (50, 64)]
    for module in sample.oracle:
        whole = sample.whole(module)
        expected = sample.read(whole).dequantize()
        for start, stop in cuts:
            rows, columns = slice(start // 2, stop // 2), slice(start, stop)
            weight = sample.read(replace(whole, rows=rows, columns=columns))
            assert torch.equal(weight.dequantize(), expected[rows, columns])
            width, group_size = weight.codes.shape[1], weight.scheme.group_size
            assert width % 2 == 0
            assert group_size % 16 == 0 or group_size == width


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_logits_are_those_of_the_dequantized_model(name, backend):
    sample = Sample(name)
    logits = Stepper(sample.folder, backend=backend, dtype="float32").logits(TOKENS)
    torch.testing.assert_close(logits, sample.dense_logits(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_default_precision_is_that_of_the_dense_tensors(name):
    sample = Sample(name)
    stepper = Stepper(sample.folder)
    assert stepper.shard.info.dtype == ("float16" if name.startswith(("gptq", "awq", "bitsandbytes-i")) else "bfloat16")
    assert mean_kl(sample.dense_logits(), stepper.logits(TOKENS)) < 1e-3


def test_three_shards_cut_through_scattered_groups():
    sample = Sample("gptq-4bit-act-order")
    logits, _ = logits_on_shards(sample.folder, TOKENS, num_shards=3, dtype="float32")
    torch.testing.assert_close(logits, sample.dense_logits(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if "mixed" not in name])
def test_the_weights_stay_packed(name):
    folder = CHECKPOINTS / name
    info = Stepper(folder, backend="reference").shard.info
    assert info.quantized_bits == (8 if any(word in name for word in ("8bit", "fp8", "int8")) else 4)
    assert info.weight_bytes < 1.15 * (folder / "model.safetensors").stat().st_size


def test_a_mixed_gate_is_held_dense_and_the_log_says_so(caplog):
    Stepper(CHECKPOINTS / "compressed-tensors-mixed")
    assert "mlp.gate_proj and model.layers.0.mlp.up_proj are held dense" in caplog.text


def test_a_tgi_name_changes_nothing_and_int4_adds_the_dense_modules():
    folder = CHECKPOINTS / "awq"
    plain, named, rounded = (Stepper(folder, quantize=form, backend="reference") for form in (None, "awq", "int4"))
    assert torch.equal(named.logits(TOKENS), plain.logits(TOKENS))
    # The embedding's weights go from two bytes to one, and each row gains a scale.
    assert plain.shard.info.weight_bytes - rounded.shard.info.weight_bytes == 24 * (64 - 2)


def one_group(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "'hqq' are not supported"),
        ("awq", {"version": "gemv"}, "'gemv'.*version"),
        ("awq", {"group_size": 64}, r"scales has the shape \[2, 64\]"),
        ("gptq-4bit", {"bits": 3}, "value 3.*bits"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("compressed-tensors-w4a16", {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        ("compressed-tensors-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("compressed-tensors-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-tensors-w4a16", one_group(num_bits=4, type="float"), "8-bit floats"),
        ("compressed-tensors-w4a16", one_group(num_bits=4, group_size=32, symmetric=False), "weight_zero_point"),
        ("fp8-blocks", {"weight_block_size": [16, 16]}, "weight_scale_inv has the shape"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(tmp_path, name, change, message):
    shutil.copytree(CHECKPOINTS / name, tmp_path, dirs_exist_ok=True)
    config = describe_model(tmp_path).config
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        Stepper(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "damage"),
    [
        ("gptq-4bit-act-order", "g_idx", lambda groups: groups + 1),
        ("gptq-4bit", "qweight", lambda words: words[:9]),
        ("gptq-4bit", "scales", lambda scales: scales.flatten()[0]),
        ("fp8-blocks", "weight", lambda codes: codes.view(torch.float8_e5m2)),
        ("bitsandbytes-fp4", "weight", lambda codes: codes[1:]),
        ("bitsandbytes-fp4", "weight.quant_state.bitsandbytes__fp4", lambda text: text[1:]),
        ("bitsandbytes-int8", "weight_format", lambda layout: layout + 2),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, tensor, damage):
    shutil.copy(CHECKPOINTS / name / "config.json", tmp_path)
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    save_file(
        tensors | {f"{DOWN}.{tensor}": damage(tensors[f"{DOWN}.{tensor}"]).clone()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(StartupError, match=f"{DOWN}.{tensor} "):
        Stepper(tmp_path)
