"""--activation-dtype fp8: which matrices become W8A8, what they compute, and which combinations are refused."""

from pathlib import Path

import pooling_models
import pytest
import torch
from backends import needs_triton
from stepper import Stepper
from tiny_models import save_tiny_llama, save_tiny_model
from transformers import AutoModelForCausalLM

from shoal_kernels.quantized import Encoding, Quantized
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings
from shoal_shard.devices import check_fp8_support
from shoal_shard.fallback.loading import GeneratingModules
from shoal_shard.native import NativeModel
from shoal_shard.split import Piece
from shoal_shard.stored import ModelFiles

CHECKPOINTS = Path(__file__).parent / "checkpoints"
CPU = torch.device("cpu")
TOKENS = list(range(5, 300, 7))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_tiny_llama(directory, attention_bias=True, mlp_bias=True)
    return directory


def create_plan(model_directory, model_type=NativeModel, **settings):
    settings = Settings(model_id="", **{"activation_dtype": "fp8"} | settings)
    return model_type(ModelFiles.open(str(model_directory), settings, CPU)).plan


def read_weight(plan, module, columns=None):
    outputs, inputs = plan.checkpoint.shape(f"{module}.weight")
    return plan.read(Piece(module, outputs, inputs, slice(0, outputs), columns or slice(0, inputs)), CPU)


def get_encodings(plan):
    """By module name. A dense module has None."""
    weights = {name: read_weight(plan, name) for name in plan.module_names}
    return {name: each.scheme.encoding if isinstance(each, Quantized) else None for name, each in weights.items()}


def round_rows_to_fp8(values):
    scales = values.abs().amax(-1, keepdim=True) / 448
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


def compute_w8a8_logits(model_directory, ignored):
    """With transformers, rounding the weight and the input of each linear in the layers."""
    model = AutoModelForCausalLM.from_pretrained(model_directory).requires_grad_(False)
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(ignored):
            module.weight.copy_(round_rows_to_fp8(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: round_rows_to_fp8(inputs[0]))
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("model_impl", "ignored"), [("native", ()), ("native", ("k_proj",)), ("transformers", ("down_proj",))]
)
def test_logits_match_transformers_with_rounded_weights_and_inputs(model_directory, model_impl, ignored):
    settings = {"activation_dtype": "fp8", "quantize_ignore": ignored, "model_impl": model_impl}
    logits = Stepper(model_directory, backend="reference", **settings).logits(TOKENS)
    errors = (logits - compute_w8a8_logits(model_directory, ignored)).abs().amax(1)
    # A float32 rounding difference can change an fp8 code, and with it the logits of all later tokens.
    assert errors.quantile(0.25) < 2e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "cpu"}, "cpu back end does not support it.*--quantize int8"),
        ({"quantize": "int4"}, "--quantize int4 selects 4-bit weights"),
        ({"quantize": "awq"}, "--quantize awq selects 4-bit weights"),
        ({"quantize_ignore": ("layers",)}, "applies to no matrix"),
    ],
)
def test_unsupported_settings_are_refused(model_directory, settings, message):
    with pytest.raises(StartupError, match=message):
        Stepper(model_directory, activation_dtype="fp8", **{"backend": "reference"} | settings)


@pytest.mark.parametrize(
    ("model_type", "quantize", "table_encoding"),
    [(NativeModel, None, None), (NativeModel, "fp8", Encoding.INT8), (GeneratingModules, None, None)],
)
def test_experts_are_w8a8_and_the_router_embedding_and_head_are_not(tmp_path, model_type, quantize, table_encoding):
    save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1)

    encodings = get_encodings(create_plan(tmp_path, model_type, quantize=quantize))

    assert encodings["model.layers.0.mlp.experts.1.down_proj"] is Encoding.W8A8
    assert {name: encoding for name, encoding in encodings.items() if encoding is not Encoding.W8A8} == {
        "model.embed_tokens": table_encoding,
        "lm_head": table_encoding,
        "model.layers.0.mlp.gate": None,
    }


@pytest.mark.parametrize(("columns", "encoding"), [(slice(48, 160), Encoding.W8A8), (slice(70, 131), Encoding.FP8)])
def test_converted_weights_do_not_depend_on_the_split(model_directory, columns, encoding):
    plan, module = create_plan(model_directory), "model.layers.0.mlp.down_proj"
    part = read_weight(plan, module, columns)
    assert part.scheme.encoding is encoding
    assert torch.equal(part.dequantize(), read_weight(plan, module).dequantize()[:, columns])


def test_an_fp8_checkpoint_keeps_its_values_and_small_blocks_stay_weight_only(caplog):
    directory = CHECKPOINTS / "compressed-tensors-fp8"
    plan, default_plan = (
        create_plan(directory, quantize_ignore=("k_proj",)),
        create_plan(directory, activation_dtype="auto"),
    )

    encodings = {name: encoding for name, encoding in get_encodings(plan).items() if encoding}

    weight_only = {name.rpartition(".")[2] for name, encoding in encodings.items() if encoding is Encoding.FP8}
    assert (len(encodings), weight_only) == (7, {"k_proj", "o_proj", "down_proj"})
    assert caplog.text.count("stay weight-only") == 1
    for name in encodings:
        assert torch.equal(read_weight(plan, name).dequantize(), read_weight(default_plan, name).dequantize())
    assert Encoding.W8A8 not in get_encodings(default_plan).values()


@pytest.mark.parametrize(
    ("name", "method"), [("gptq-4bit", "gptq"), ("compressed-tensors-w4a16", "compressed-tensors")]
)
def test_an_integer_checkpoint_is_refused(name, method):
    with pytest.raises(StartupError, match=f"this {method} checkpoint has 4-bit weights"):
        create_plan(CHECKPOINTS / name)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"activation_dtype": "fp8"}, "--activation-dtype"), ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype")],
)
def test_fp8_kernels_need_compute_capability_8_9(monkeypatch, settings, flag):
    capabilities = [(8, 6), (8, 9)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A10")
    settings, ampere, ada = Settings(model_id="", **settings), torch.device("cuda:0"), torch.device("cuda:1")

    with pytest.raises(StartupError, match=f"A10.* capability 8.6.* needs 8.9 .* Omit {flag} fp8,"):
        check_fp8_support(settings, "cuda", ampere)
    check_fp8_support(settings, "cuda", ada)
    check_fp8_support(settings, "reference", ampere)
    check_fp8_support(Settings(model_id=""), "cuda", ampere)


def test_embeddings_stay_close_to_those_of_the_dense_model(tmp_path):
    pooling_models.save_tiny(tmp_path, "bert")
    pooling_models.save_tokenizer(tmp_path)

    def embed(**settings):
        (output,) = pooling_models.run(pooling_models.load(tmp_path, "reference", **settings), [[2, 7, 50, 9, 3]])
        return torch.frombuffer(bytearray(output.pooled), dtype=torch.float32)

    dense, rounded = embed(), embed(activation_dtype="fp8")
    assert 0 < (rounded - dense).norm() < 0.2 * dense.norm()


@needs_triton
@pytest.mark.slow
def test_the_cuda_back_end_matches_the_reference_with_both_fp8_settings(tmp_path):
    """In Triton's interpreter. The start-up check also compares each kernel, and tests its batch invariance."""
    save_tiny_llama(tmp_path, num_hidden_layers=1)
    settings = {
        "activation_dtype": "fp8",
        "kv_cache_dtype": "fp8",
        "max_batch_prefill_tokens": 8,
        "max_total_tokens": 48,
    }
    logits, expected = (
        Stepper(tmp_path, backend=backend, device="cpu", **settings).logits(TOKENS[:8])
        for backend in ("cuda", "reference")
    )
    assert (logits - expected).abs().amax(1).quantile(0.25) < 2e-4
