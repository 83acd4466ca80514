"""Every native family against transformers, on tiny random models."""

import copy
import json
import logging
import re
import shutil
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec
import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file, save_file
from stepper import Stepper, mean_kl
from tiny_models import TINY_LLAMA, save_tiny_model
from transformers import AutoConfig

from shoal_proto.config_schema import read_config_schema, resolve_aliases
from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_shard.checkpoint import Checkpoint
from shoal_shard.families import FAMILIES, architecture_of
from shoal_shard.families.options import is_option_ignored
from shoal_shard.quantization.rounding import to_int8

TOKENS = torch.randint(301, (150,), generator=torch.Generator().manual_seed(0)).tolist()
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,
}
OPTIONS = {
    "llama": {"hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"sliding_window": 9, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True},
    "gemma3_text": {
        "head_dim": 24,
        "num_hidden_layers": 3,
        "sliding_window": 7,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 12,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, "pad_token_id": 0},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "ernie4_5": {"head_dim": 20, "use_bias": True},
    "mixtral": {"num_local_experts": 4, "sliding_window": 30},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "mlp_only_layers": [1]},
    "granitemoe": GRANITE | {"num_local_experts": 5, "intermediate_size": 72, "tie_word_embeddings": True},
    "ernie4_5_moe": {"num_hidden_layers": 3, "moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 32},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
OPTIONS["gemma3"] = {
    "text_config": TINY_LLAMA | OPTIONS["gemma3_text"],
    "vision_config": TOWER,
    "mm_tokens_per_image": 4,
}
MIXTURES = [family for family in OPTIONS if "mixtral" in family or "moe" in family]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each family: its folder, transformers' model, and that model's logits."""
    models = {}
    for family, options in OPTIONS.items():
        folder = tmp_path_factory.mktemp(family)
        model = save_tiny_model(folder, family, **json.loads(json.dumps(options)))
        models[family] = folder, model, logits_of(model)
    return models


def logits_of(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0]


def native(folder, rank=0, private_folder="", **settings):
    return Stepper(folder, rank, str(private_folder), model_impl="native", max_total_tokens=200, **settings)


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


def on_threads(folder, private_folder, num_shards, **settings):
    """Each rank's logits and bytes of weights. Ranks of the cpu back end meet in memory, so threads can play them."""

    def play(rank):
        try:
            stepper = native(folder, rank, private_folder, num_shards=num_shards, **settings)
            results[rank].set_result((stepper.logits(TOKENS), stepper.shard.info.weight_bytes))
        except Exception as error:
            results[rank].set_exception(error)

    results = [Future() for _ in range(num_shards)]
    for rank in range(num_shards):
        threading.Thread(target=play, args=(rank,), daemon=True).start()
    return zip(*(result.result(timeout=200) for result in results), strict=True)


def with_config(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(saved, family, backend):
    folder, _, expected = saved[family]
    assert_close(native(folder, backend=backend).logits(TOKENS), expected)


@pytest.mark.parametrize("num_shards", [2, 3])
@pytest.mark.parametrize(
    ("family", "expert_parallel"), [(family, False) for family in FAMILIES] + [(family, True) for family in MIXTURES]
)
def test_logits_match_on_several_shards(saved, tmp_path, family, num_shards, expert_parallel):
    folder, _, expected = saved[family]
    logits, _ = on_threads(folder, tmp_path, num_shards, expert_parallel=expert_parallel)
    assert_close(logits[0], expected)
    assert all(torch.equal(other, logits[0]) for other in logits)


def test_expert_parallel_deals_whole_experts(saved, tmp_path):
    _, sizes = on_threads(saved["granitemoe"][0], tmp_path, 2, expert_parallel=True)
    one_expert_in_both_layers = 2 * 3 * 72 * 96 * 4
    assert sizes[1] - sizes[0] >= one_expert_in_both_layers


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_that_transformers_saves_in_one_tensor(saved, tmp_path, family):
    _, model, expected = saved[family]
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_close(native(tmp_path).logits(TOKENS), expected)


@pytest.mark.parametrize("family", ["gemma3_text", "granitemoe", "ernie4_5_moe"])
def test_answers_are_the_same_in_chunks_and_with_drafts(saved, family):
    folder, _, _ = saved[family]
    expected = native(folder).generate(TOKENS[:120], 30, temperature=1, seed=3)
    for settings in ({"max_batch_prefill_tokens": 7}, {"speculate": 3, "draft_model": str(folder)}):
        answer = native(folder, **settings).generate(TOKENS[:120], 30, allowance=7, temperature=1, seed=3)
        assert answer.tokens == expected.tokens


@pytest.mark.parametrize("family", ["phi3", "granitemoe", "ernie4_5_moe"])
def test_quantized_logits_are_those_of_the_rounded_weights(tmp_path, family):
    model = save_tiny_model(tmp_path, family, **json.loads(json.dumps(OPTIONS[family])))
    dense_logits, dense_bytes = logits_of(model), native(tmp_path).shard.info.weight_bytes
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not re.search(r"router|\.gate\.", name):
            weight.copy_(to_int8(weight.flatten(0, -2)).dequantize().view_as(weight))
    int8, int4 = (native(tmp_path, quantize=form) for form in ("int8", "int4"))
    assert_close(int8.logits(TOKENS), logits_of(model))
    assert mean_kl(dense_logits, int4.logits(TOKENS)) < 0.5
    assert int4.shard.info.weight_bytes < int8.shard.info.weight_bytes < dense_bytes / 2


def test_a_checkpoint_of_quantized_experts(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3_moe", **OPTIONS["qwen3_moe"])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if ".experts." in name]:
        tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 400
        tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).to(torch.float8_e4m3fn)
    for name, stack in model.named_parameters():
        if ".experts." in name:
            scales = stack.abs().amax(2, keepdim=True) / 400
            stack.copy_((stack / scales).to(torch.float8_e4m3fn).float() * scales)
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    folder = with_config(tmp_path, tmp_path.with_suffix(".fp8"), lambda config: config.update(fp8))
    save_file(tensors, folder / "model.safetensors")
    stepper = native(folder)
    assert stepper.shard.info.quantized_bits == 8
    assert_close(stepper.logits(TOKENS), logits_of(model))


def test_float32_routers_stay_so_and_do_not_widen_the_model(tmp_path):
    model = save_tiny_model(tmp_path, "ernie4_5_moe", torch.bfloat16, **OPTIONS["ernie4_5_moe"])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    # The same for every expert, so it changes no choice, unless bfloat16 rounds the weights away under it.
    shifted = {name: tensor.float() + 200 for name, tensor in tensors.items() if name.endswith(".gate.weight")}
    save_file(tensors | shifted, tmp_path / "model.safetensors")
    stepper = native(tmp_path)
    assert stepper.shard.info.dtype == "bfloat16"
    assert mean_kl(logits_of(model), stepper.logits(TOKENS)) < 0.02


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", *MIXTURES])
def test_dummy_weights_take_the_same_room(saved, family):
    real, dummy = (native(saved[family][0], load_format=source) for source in ("safetensors", "dummy"))
    assert dummy.shard.info.weight_bytes == real.shard.info.weight_bytes
    assert dummy.logits(TOKENS[:20]).isfinite().all()


def test_longrope_stops_at_the_trained_length_unless_more_is_asked_for(saved, caplog):
    folder, model, _ = saved["phi3"]
    with caplog.at_level(logging.WARNING):
        short = Stepper(folder)
        assert short.shard.capacity.length == 64
        assert_close(short.logits(TOKENS[:63]), logits_of(model, TOKENS[:63]))
        assert "long rope factors" not in caplog.text
        native(folder)
        assert "long rope factors" in caplog.text


def as_gemma_was_published(config):
    del config["rope_parameters"], config["layer_types"], config["tie_word_embeddings"]
    config |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def as_larger_gemma_was_published(config):
    as_gemma_was_published(config["text_config"])
    for key in {"tie_word_embeddings", *TINY_LLAMA} & config.keys():
        del config[key]


def as_phi_was_published(config):
    rope = config.pop("rope_parameters")
    config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    config["rope_scaling"] = {"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}


def as_qwen_was_published(config):
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["num_experts"] = config.pop("num_local_experts", None) or config.get("num_experts")
    config.pop("layer_types", None)


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("gemma3_text", as_gemma_was_published),
        ("gemma3", as_larger_gemma_was_published),
        ("phi3", as_phi_was_published),
        ("qwen2", as_qwen_was_published),
        ("qwen3_moe", as_qwen_was_published),
    ],
)
def test_older_config_layouts(saved, tmp_path, family, edit):
    folder, _, expected = saved[family]
    assert_close(native(with_config(folder, tmp_path, edit)).logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, "rope_parameters for full_attention"),
        ("mixtral", {"num_experts_per_tok": 5}, "chooses 5 of 4 experts"),
        ("granitemoe", {"num_local_experts": 4}, r"router.layer.weight has the shape \[5, 96\]"),
        ("mistral", {"num_key_value_heads": 4}, "6 heads cannot share 4"),
    ],
)
def test_what_a_family_cannot_honour_is_refused_by_name(saved, tmp_path, family, change, message):
    with pytest.raises(StartupError, match=message):
        native(with_config(saved[family][0], tmp_path, lambda config: config.update(change)))


@pytest.mark.parametrize(
    ("family", "name", "alias"),
    [
        ("mixtral", "num_local_experts", "num_experts"),
        ("ernie4_5_moe", "moe_k", "num_experts_per_tok"),
        ("ernie4_5_moe", "moe_num_experts", "num_experts"),
    ],
)
def test_an_option_is_read_under_its_alias(saved, tmp_path, family, name, alias):
    directory, _, expected = saved[family]
    with_config(directory, tmp_path, lambda config: config.update({alias: config.pop(name)}))
    assert_close(native(tmp_path).logits(TOKENS), expected)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])
def test_a_family_reads_every_option_that_transformers_reads(saved, monkeypatch, family):
    directory, model, _ = saved[family]
    config_class, read_names = type(model.config), set()
    get_attribute = config_class.__getattribute__

    def record_read(config, name):
        if sys._getframe(1).f_globals["__name__"] == type(model).__module__:
            read_names.add(config_class.attribute_map.get(name, name))
        return get_attribute(config, name)

    monkeypatch.setattr(config_class, "__getattribute__", record_read)
    logits_of(type(model)(model.config), TOKENS[:3])
    assert "hidden_size" in read_names
    options = {name for name in read_names if not name.startswith("_")} | read_config_schema(family).defaults.keys()
    config = describe_model(directory).config
    options = {config_class.attribute_map.get(name, name) for name in options}
    assert not [name for name in options if is_option_ignored(FAMILIES[family], config, name)]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])
def test_an_omitted_option_has_the_default_of_transformers(saved, family):
    config, compared_count = json.loads((saved[family][0] / "config.json").read_text()), 0
    for omitted in config.keys() - {"model_type"}:
        partial_config = {name: value for name, value in config.items() if name != omitted}
        try:
            architecture = FAMILIES[family](resolve_aliases(partial_config))
            completed_config = AutoConfig.for_model(**copy.deepcopy(partial_config)).to_dict()
        except (msgspec.ValidationError, StartupError, StrictDataclassError):
            continue
        assert architecture == FAMILIES[family](resolve_aliases(completed_config)), omitted
        compared_count += 1
    assert compared_count > 10


@pytest.mark.parametrize(
    ("family", "ignored"),
    [
        ("mixtral", {"layer_types": ["full_attention"] * 2}),
        ("llama", {"rope_type": "linear", "factor": 4.0, "is_llama_config": True, "attention_dropout": 0.1}),
    ],
)
def test_a_key_that_transformers_ignores_changes_nothing(saved, tmp_path, family, ignored):
    directory, _, expected = saved[family]
    assert_close(
        native(with_config(directory, tmp_path, lambda config: config.update(ignored))).logits(TOKENS), expected
    )


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_option_of_a_later_transformers_is_not_ignored(saved, tmp_path, monkeypatch, family):
    monkeypatch.setitem(read_config_schema(family.replace("3", "3_text")).defaults, "query_gain", 1.0)

    def describe_with_gain(gain):
        directory = with_config(
            saved[family][0], tmp_path, lambda config: config.get("text_config", config).update(query_gain=gain)
        )
        return describe_model(directory)

    assert architecture_of(describe_with_gain(1.0)) == architecture_of(describe_model(saved[family][0]))
    with pytest.raises(StartupError, match="sets query_gain"):
        architecture_of(describe_with_gain(2.0))


def test_an_option_that_a_family_lacks_is_applied_by_transformers(tmp_path):
    model = save_tiny_model(tmp_path, "ernie4_5_moe", **OPTIONS["ernie4_5_moe"], use_bias=True)
    stepper = Stepper(tmp_path, backend="reference", max_total_tokens=200)
    assert stepper.shard.info.model_impl == "transformers"
    assert_close(stepper.logits(TOKENS), logits_of(model))


def test_tensors_under_other_names_go_to_transformers(saved, tmp_path):
    _, model, expected = saved["gemma3"]
    model.save_pretrained(tmp_path, save_original_format=False)
    stepper = Stepper(tmp_path, backend="reference", max_total_tokens=200)
    assert stepper.shard.info.model_impl == "transformers"
    assert_close(stepper.logits(TOKENS), expected)


def test_a_stack_gives_only_the_experts_that_it_holds(saved):
    checkpoint, stack = Checkpoint(saved["granitemoe"][0]), "model.layers.0.block_sparse_moe.input_linear"
    assert checkpoint.shape(f"{stack}.4.weight") == (144, 96)
    assert f"{stack}.5.weight" not in checkpoint


@pytest.fixture
def own_family(tmp_path, monkeypatch):
    """The example in the docs, as a module, and a model for it."""
    docs = Path(__file__).parents[2] / "docs" / "extending-models.md"
    (tmp_path / "my_families.py").write_text(re.search(r"```python\n(.*?)```", docs.read_text(), re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "model", logits_of(save_tiny_model(tmp_path / "model", "helium", head_dim=16, mlp_bias=True))


def test_a_family_from_the_command_line(own_family):
    folder, expected = own_family
    with pytest.raises(StartupError, match="'helium'"):
        native(folder)
    assert_close(native(folder, model_family="my_families:helium").logits(TOKENS), expected)


def test_a_family_from_an_entry_point(own_family, tmp_path):
    folder, expected = own_family
    (package := tmp_path / "my_families-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-families\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[shoal.families]\nhelium = my_families:helium\n")
    stepper = Stepper(folder)
    assert stepper.shard.info.model_impl == "native"
    assert_close(stepper.logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module:family", "No module named 'no_such_module'"),
        ("json:no_such_name", "no attribute 'no_such_name'"),
        ("json", "is not a function"),
        ("json:dumps", "must return an Architecture, not str"),
    ],
)
def test_a_bad_family_is_named(saved, name, message):
    with pytest.raises(StartupError, match=message):
        architecture_of(describe_model(saved["llama"][0]), name)
