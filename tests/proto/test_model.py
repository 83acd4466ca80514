"""What a folder's configs say a model is."""

import json
import subprocess
import sys

import pytest

from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model

SIZES = {"vocab_size": 8, "num_attention_heads": 4, "max_position_embeddings": 64}
LLAMA = SIZES | {"model_type": "llama"}


def described(folder, config, **files):
    for name, content in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return describe_model(folder)


def test_sizes_under_other_names(tmp_path):
    model = described(tmp_path, {"model_type": "gpt2", "vocab_size": 9, "n_head": 3, "n_positions": 70})
    assert (model.vocab_size, model.num_heads, model.context_tokens, model.task) == (9, 3, 70, "generate")


def test_a_nested_config_leaves_sizes_to_transformers(tmp_path):
    text = {"model_type": "llama", "vocab_size": 32064, "eos_token_id": 7}
    model = described(tmp_path, {"model_type": "llava", "text_config": text, "vision_config": {"patch_size": 14}})
    assert (model.vocab_size, model.num_heads, model.context_tokens) == (32064, 32, 2048)
    assert model.takes_images and model.end_tokens == {7}

    script = "import sys, shoal_proto.model as m; m.describe_model(sys.argv[1], fill_gaps=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("GPT2LMHeadModel", "generate"),
        ("Qwen3ForCausalLM", "generate"),
        ("Idefics3ForConditionalGeneration", "generate"),
        ("BertModel", "embed"),
        ("XLMRobertaForMaskedLM", "embed"),
        ("DistilBertForSequenceClassification", "classify"),
        ("Qwen2ForRewardModel", "classify"),
        ("InternLM2ForRewardModel", "classify"),
    ],
)
def test_tasks(tmp_path, architecture, task):
    assert described(tmp_path, LLAMA | {"architectures": [architecture]}).task == task


def test_other_signs_of_a_task(tmp_path):
    own = {"architectures": ["ChatModel"], "auto_map": {"AutoModelForCausalLM": "code.ChatModel"}}
    assert described(tmp_path, LLAMA | own).task == "generate"
    modules = [{"type": "sentence_transformers.models.Transformer"}, {"type": "sentence_transformers.models.Pooling"}]
    assert described(tmp_path, LLAMA | {"architectures": ["Qwen3ForCausalLM"]}, modules=modules).task == "embed"


def test_generation_defaults(tmp_path):
    stated = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9, "eos_token_id": [1, 2]}
    model = described(tmp_path, LLAMA, generation_config=stated | {"do_sample": True})
    assert model.generation_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert described(tmp_path, LLAMA, generation_config={"do_sample": False}).generation_defaults == {"temperature": 0}
    assert described(tmp_path, LLAMA, generation_config={}).generation_defaults == {}


def test_longrope_stops_at_its_short_context_unless_asked(tmp_path):
    model = described(tmp_path, LLAMA | {"rope_scaling": {"long_factor": [1]}, "original_max_position_embeddings": 16})
    assert [model.max_length(asked) for asked in (None, 40, 100)] == [16, 40, 64]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba", "vocab_size": 8}, "recurrent state"),
        ({"model_type": "vit", "num_attention_heads": 4}, "not a language model"),
        (LLAMA | {"is_encoder_decoder": True}, "encoder-decoder"),
        (LLAMA | {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        (LLAMA | {"vocab_size": "many"}, "does not describe"),
        ([], "does not describe"),
    ],
)
def test_refusals(tmp_path, config, named):
    with pytest.raises(StartupError, match=named):
        described(tmp_path, config)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_yarn_lengthens_a_context_that_the_config_leaves_as_it_was(tmp_path, key):
    yarn = {key: "yarn", "factor": 4.0, "original_max_position_embeddings": 48}
    assert described(tmp_path, LLAMA | {"rope_scaling": yarn}).max_length(None) == 192
    assert described(tmp_path, LLAMA | {"rope_scaling": yarn | {"factor": 1}}).max_length(None) == 64


@pytest.mark.parametrize(
    ("model_type", "name", "is_own"),
    [
        ("phi3", "Phi3ForCausalLM", False),
        ("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", False),
        ("gemma3_text", "Gemma3ForCausalLM", False),
        ("llama", "BitnetForCausalLM", True),
        ("bert", "JinaBertForMaskedLM", True),
        ("qwen2", "Qwen2ForRewardModel", True),
    ],
)
def test_a_class_that_only_borrows_its_type(tmp_path, model_type, name, is_own):
    config = SIZES | {"model_type": model_type, "architectures": [name]}
    expected = name if is_own else None
    assert described(tmp_path, config).own_class is None
    assert described(tmp_path, config | {"auto_map": {"AutoModel": f"code.{name}"}}).own_class == expected
