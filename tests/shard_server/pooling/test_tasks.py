"""From texts to results: the router's `Pooling`, straight on a shard's runner."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pooling_models import launch_of, load, run, save_stages, save_tiny, save_tokenizer
from transformers import AutoModelForSequenceClassification as Classifying

from shoal_proto.errors import ContextLengthError, InvalidRequestError, StartupError
from shoal_proto.model import describe_model
from shoal_proto.pooling import describe_pooling
from shoal_proto.settings import Settings
from shoal_router.pooling import Pooling
from shoal_router.pooling.truncation import truncate_encoding
from shoal_router.text.tokenizer import load_tokenizer

TEXTS = ["w1 W2 w3 w4 w5", "w9", " ".join(f"w{number}" for number in range(20))]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "w7 w8 ", "document": "w6 "}, "default_prompt_name": "document"}


def pooling_of(folder, **settings):
    async def pool(inputs):
        return [output.pooled for output in run(runner, *zip(*inputs, strict=True))]

    runner, launch = load(folder, **settings), launch_of(folder, **settings)
    parts = {"model": describe_model(folder), "tokenizer": load_tokenizer(str(folder), launch.settings), "intake": None}
    engine = SimpleNamespace(pool=pool, require=lambda task, use: None)
    return Pooling(SimpleNamespace(launch=launch, engine=engine, **parts))


def write(folder, name, content):
    (folder / name).write_text(json.dumps(content))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Has every mode and every kind of module, and leaves its prompts out of the pooling."""
    folder = tmp_path_factory.mktemp("embedder")
    model, tokenizer = save_tiny(folder, "bert"), save_tokenizer(folder)
    dense = {"linear.weight": torch.randn(16, 6 * 48) / 40, "linear.bias": torch.randn(16)}
    norm = {"norm.weight": torch.randn(16), "norm.bias": torch.randn(16)}
    save_stages(
        folder,
        ("Pooling", {"embedding_dimension": 48, "pooling_mode": MODES, "include_prompt": False}),
        ("Dense", {"in_features": 6 * 48, "out_features": 16}, dense),
        ("LayerNorm", {"dimension": 16}, norm),
        ("Normalize", {}),
    )
    write(folder, "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": True})
    write(folder, "config_sentence_transformers.json", PROMPTS)

    def expected(prompt, text):
        first = 1 + len(prompt.split())
        states = model(**tokenizer(prompt + text.lower(), return_tensors="pt")).last_hidden_state[0, first:]
        weighted = np.average(states, axis=0, weights=first + 1 + np.arange(len(states)))
        parts = states[0], states.amax(0), states.mean(0), states.sum(0) / len(states) ** 0.5, weighted, states[-1]
        vector = torch.tanh(F.linear(torch.tensor(np.concatenate(parts), dtype=torch.float32), *dense.values()))
        return F.normalize(F.layer_norm(vector, [16], *norm.values()), dim=0)

    return SimpleNamespace(folder=folder, pooling=pooling_of(folder), expected=expected)


def embed(embedder, texts, **options):
    return asyncio.run(embedder.pooling.embed(texts, **options)).vectors


@pytest.mark.parametrize("name", [None, "query"])
def test_prompts_modes_and_layers(embedder, name):
    expected = [embedder.expected(PROMPTS["prompts"][name or "document"], text) for text in TEXTS]
    np.testing.assert_allclose(embed(embedder, TEXTS, prompt_name=name), np.stack(expected), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "query"])
def test_sentence_transformers_reads_the_same_folder_alike(embedder, name):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(embedder.folder))
    texts = [*TEXTS, "w3 " * 100]
    ours = embed(embedder, texts, prompt_name=name, truncate=True)
    np.testing.assert_allclose(ours, model.encode(texts, prompt_name=name), atol=1e-5)


def test_fewer_dimensions_are_the_first_ones_at_unit_length(embedder):
    first = torch.tensor(embed(embedder, TEXTS)[:, :5])
    np.testing.assert_allclose(embed(embedder, TEXTS, dimensions=5), F.normalize(first), atol=1e-6)


def test_nothing_is_truncated_unless_asked(embedder):
    fitting = "w3 " * 29
    for text in (fitting + "w4", fitting * 1000, list(range(33))):
        with pytest.raises(ContextLengthError, match=r"`input\[1\]` must have at most 32 tokens"):
            embed(embedder, [fitting, text])
    cut = embed(embedder, [fitting + "w4", fitting * 1000, list(range(33))], truncate=True)
    assert np.array_equal(cut, embed(embedder, [fitting, fitting, list(range(32))]))


@pytest.mark.parametrize(
    ("texts", "options", "field"),
    [
        ([], {}, "input"),
        (["w1"] * 2049, {}, "input"),
        ([[]], {}, "input"),
        ([[-1]], {}, "input"),
        ([[101]], {}, "input"),
        (["w1"], {"dimensions": 0}, "dimensions"),
        (["w1"], {"dimensions": 17}, "dimensions"),
        (["w1"], {"prompt_name": "other"}, "prompt_name"),
    ],
)
def test_a_refusal_names_the_field(embedder, texts, options, field):
    with pytest.raises(InvalidRequestError, match=f"`{field}`") as refusal:
        embed(embedder, texts, **options)
    assert refusal.value.field == field


def test_one_output_is_a_relevance_and_a_reward(tmp_path):
    model, tokenizer = save_tiny(tmp_path, "bert", Classifying, num_labels=1), save_tokenizer(tmp_path)
    logits = model(**tokenizer(["w5 w6"] * 3, TEXTS, padding=True, return_tensors="pt")).logits[:, 0]
    pooling = pooling_of(tmp_path)

    ranked = asyncio.run(pooling.rerank("w5 w6", TEXTS, top_n=2)).results
    rewards = asyncio.run(pooling.classify([("w5 w6", text) for text in TEXTS])).results

    best = logits.sigmoid().topk(2)
    assert [each.index for each in ranked] == best.indices.tolist()
    assert [each.relevance_score for each in ranked] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert [each.score for each in rewards] == pytest.approx(logits.tolist(), abs=1e-5)


@pytest.mark.parametrize("max_tokens", [5, 6, 9, 12, 30])
def test_truncation_to_a_given_length_matches_transformers(tmp_path, max_tokens):
    tokenizer = save_tokenizer(tmp_path)
    encode_texts = load_tokenizer(str(tmp_path), Settings(model_id="")).encode_texts
    texts = [" ".join(f"w{number}" for number in range(count)) for count in range(1, 13)]
    for inputs in [*zip(texts), *itertools.product(texts, texts)]:
        expected = tokenizer(*inputs, truncation=True, max_length=max_tokens)
        (encoding,) = encode_texts([inputs if len(inputs) == 2 else inputs[0]])
        assert truncate_encoding(encoding, max_tokens) == (expected["input_ids"], expected["token_type_ids"]), inputs


def test_a_truncation_length_applies_to_texts_and_token_ids(embedder):
    truncated = embed(embedder, ["w1 w2 w3 w4 w5", list(range(20))], truncate=5)
    assert np.array_equal(truncated, embed(embedder, ["w1 w2", list(range(5))]))
    for max_tokens in (0, 2, 33):
        with pytest.raises(InvalidRequestError, match="`truncate_prompt_tokens` must be -1, or from 3 to 32"):
            embed(embedder, ["w1"], truncate=max_tokens)


def test_labels_that_do_not_exclude_each_other_get_a_sigmoid_each(tmp_path):
    options = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    model, tokenizer = save_tiny(tmp_path, "bert", Classifying, **options), save_tokenizer(tmp_path)
    probs = model(**tokenizer("w1 w2", return_tensors="pt")).logits[0].sigmoid()

    (result,) = asyncio.run(pooling_of(tmp_path).classify(["w1 w2"])).results

    assert (result.label, result.probs) == ("abc"[probs.argmax()], pytest.approx(probs.tolist(), abs=1e-5))


def test_roberta_has_two_positions_fewer_than_its_config_says(tmp_path):
    save_tiny(tmp_path, "roberta", pad_token_id=1)
    description = describe_pooling(tmp_path, describe_model(tmp_path))

    assert description.input_limit(Settings(model_id="")) == 128
    with pytest.raises(StartupError, match="--max-input-tokens is 129"):
        description.input_limit(Settings(model_id="", max_input_tokens=129))


def test_a_module_that_cannot_be_run_is_refused_by_name(tmp_path):
    save_tiny(tmp_path, "bert")
    save_stages(tmp_path, ("Pooling", {}), ("SparseAutoEncoder", {}))

    with pytest.raises(StartupError, match="SparseAutoEncoder"):
        describe_pooling(tmp_path, describe_model(tmp_path))


@pytest.mark.parametrize("file_name", ["sentence_bert_config.json", "sentence_roberta_config.json"])
def test_loader_arguments_are_applied_or_refused_by_name(tmp_path, file_name):
    save_tiny(tmp_path, "bert")
    write(tmp_path, file_name, {"tokenizer_args": {"model_max_length": 20, "padding_side": "left"}})
    assert describe_pooling(tmp_path, describe_model(tmp_path)).usual_max_tokens == 20

    write(tmp_path, file_name, {"config_args": {"num_hidden_layers": 1}})
    with pytest.raises(StartupError, match=r"config_args\.num_hidden_layers"):
        describe_pooling(tmp_path, describe_model(tmp_path))
