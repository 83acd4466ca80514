"""The start-up check and the kernels on what a Llama lacks, in Triton's interpreter."""

import pytest
import torch
from backends import backend_for, needs_triton
from pooling_models import load, save_tiny
from stepper import Stepper
from tiny_models import save_tiny_model

from shoal_kernels.backend import Epilogue, Experts, Routes
from shoal_proto.errors import StartupError

pytestmark = needs_triton
INTERPRETED = {"backend": "cuda", "device": "cpu", "max_batch_prefill_tokens": 8, "max_total_tokens": 16}
SMALL = {"vocab_size": 31, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 2}
OPTIONS = {
    "gemma3_text": {"sliding_window": 3, "sliding_window_pattern": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "ernie4_5_moe": {
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 16,
        "moe_num_shared_experts": 1,
        "moe_layer_start_index": 1,
    },
}


def save(folder, family):
    return save_tiny_model(folder, family, num_attention_heads=2, num_key_value_heads=1, **SMALL, **OPTIONS[family])


def damage(monkeypatch, operation, spoil):
    from shoal_kernels.cuda import CudaBackend

    sound = getattr(CudaBackend, operation)
    monkeypatch.setattr(CudaBackend, operation, lambda self, *given: (sound(self, *given), spoil(*given)))


@pytest.mark.parametrize("family", OPTIONS)
def test_a_family_passes_the_check_and_gives_transformers_logits_in_padded_steps(tmp_path, family):
    model, tokens = save(tmp_path, family), [5, 20, 17, 9, 30, 1, 4]
    logits = Stepper(tmp_path, **INTERPRETED).logits(tokens)
    torch.testing.assert_close(logits[:7], model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)


def spoil_codes(x, experts, routes, out, epilogue):
    out.mul_(1.01 if experts.down[0].scheme else 1)


@pytest.mark.parametrize(
    ("family", "operation", "spoil", "message"),
    [
        ("gemma3_text", "attend", lambda *given: given[5].mul_(1 + bool(given[6])), "attend differs"),
        ("qwen3_moe", "rotate_and_store", lambda *given: given[0].mul_(1 + bool(given[5])), "rotate_and_store differs"),
        ("qwen3_moe", "route", lambda *given: given[3].experts[2].fill_(0), "route chooses other experts"),
        ("qwen3_moe", "experts", lambda x, *given: given[2].mul_(1 + 1e-6 * len(x)), "experts .* different bits"),
        ("qwen3_moe", "experts", spoil_codes, r"experts \(int8, 32 x 32; int8, 32 x 16\) differs"),
    ],
    ids=["window", "head norms", "route", "experts", "quantized experts"],
)
def test_a_faulty_kernel_stops_start_up(tmp_path, monkeypatch, family, operation, spoil, message):
    save(tmp_path, family)
    damage(monkeypatch, operation, spoil)
    with pytest.raises(StartupError, match=f"{message}.*--backend reference"):
        Stepper(tmp_path, quantize="int8", **INTERPRETED)


@pytest.mark.parametrize("operation", ["layer_norm", "attend_within", "linear"])
def test_a_faulty_kernel_stops_an_encoder(tmp_path, monkeypatch, operation):
    save_tiny(tmp_path, "bert", num_hidden_layers=1, num_attention_heads=1)
    damage(monkeypatch, operation, lambda *given: given[2 if operation == "linear" else -1].mul_(1.02))
    with pytest.raises(StartupError, match=f"kernel {operation}.* differs"):
        load(tmp_path, "cuda", torch.float16, max_input_tokens=3, max_batch_prefill_tokens=3)


def test_a_faulty_kernel_is_not_blamed_on_transformers_modules(tmp_path, monkeypatch):
    save(tmp_path, "gemma3_text")
    damage(monkeypatch, "attend", lambda *given: given[5].neg_())
    with pytest.raises(StartupError, match="kernel attend differs"):
        Stepper(tmp_path, model_impl="transformers", **INTERPRETED)


def test_rows_that_the_scratch_cannot_hold_at_once_get_the_same_bits_from_their_experts(monkeypatch):
    backend, generator = backend_for("cuda", torch.float16), torch.Generator().manual_seed(0)
    x, gate_ups, downs = (
        torch.randn(shape, generator=generator).half() for shape in [(37, 24), (3, 20, 24), (3, 24, 10)]
    )
    packed = [backend.pack(each, None, gated=True) for each in gate_ups], [backend.pack(each, None) for each in downs]
    experts, (whole, in_parts) = backend.join(Experts(0, *packed, Epilogue.GEGLU)), torch.zeros(2, 37, 24)
    routes = Routes(torch.empty(37, 2, dtype=torch.int32), torch.empty(37, 2))
    backend.route(x[:, :3].float(), None, True, routes)

    backend.experts(x, experts, routes, whole)
    monkeypatch.setattr(backend, "_scratch", torch.empty(1250))
    backend.experts(x, experts, routes, in_parts)

    assert whole.any(1).all()
    assert torch.equal(in_parts, whole)
