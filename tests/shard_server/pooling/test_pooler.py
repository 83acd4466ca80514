import random

import numpy as np
import pytest
import torch
from backends import needs_triton
from pooling_models import SIZES, load, run, save_stages, save_tiny
from transformers import AutoModel, AutoModelForTextEncoding
from transformers import AutoModelForSequenceClassification as Classifying

from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_shard.fallback.shells import Projection
from shoal_shard.pooling.text import Text

# Ids 0 and 1 are padding to some models, which pass over them in counting positions or in finding the last token.
TEXTS = [[5], [7, 1, 9, 0], *(random.Random(size).choices(range(3, 101), k=size) for size in (128, 17, 65))]
DECODER = {"num_key_value_heads": 2, "head_dim": 12}
NO_ENDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
PACKED = {
    "bert": (Classifying, {}),
    "bert, embedding": (AutoModel, {}),
    "bert, other activation": (AutoModel, {"hidden_act": "silu"}),
    "roberta, other activation": (Classifying, {"hidden_act": "gelu_new", "pad_token_id": 1}),
    "distilbert": (Classifying, {"hidden_dim": 72}),
    "xlm-roberta": (Classifying, {"pad_token_id": 1, "type_vocab_size": 1}),
    "albert": (Classifying, {"embedding_size": 16}),
    "mpnet": (AutoModel, {"pad_token_id": 1}),
    "modernbert": (Classifying, {"local_attention": 16, "classifier_pooling": "mean", **NO_ENDS}),
    "gemma3_text": (AutoModel, DECODER | {"use_bidirectional_attention": True, "sliding_window": 100}),
    "mistral": (AutoModel, DECODER | {"sliding_window": 20}),
    "qwen3": (Classifying, DECODER | {"num_labels": 1}),
    "gpt2": (Classifying, {"pad_token_id": None, "bos_token_id": 2, "eos_token_id": 2}),
}
ALONE = {
    "deberta-v2": (Classifying, {"relative_attention": True, "pooler_hidden_size": 48}, "attention code of its own"),
    "t5": (AutoModelForTextEncoding, {"d_kv": 12, "d_ff": 72}, "a position bias"),
    "gemma2": (Classifying, DECODER | {"attn_logit_softcapping": 0.5}, "soft-capping"),
    "lfm2": (AutoModel, DECODER | {"layer_types": ["conv", "full_attention"]}, "positions or layers"),
}


def pooled(runner, texts):
    return torch.tensor(np.stack([np.frombuffer(output.pooled, "<f4") for output in run(runner, texts)]))


def own_results(model, texts):
    outputs = [model(torch.tensor([tokens])) for tokens in texts]
    return torch.cat([output.logits if "logits" in output else output.last_hidden_state.mean(1) for output in outputs])


def check(runner, model, tolerance=1e-4, texts=TEXTS):
    together = pooled(runner, texts)
    torch.testing.assert_close(together, own_results(model, texts), rtol=0, atol=tolerance * together.abs().max())
    assert torch.equal(together, torch.cat([pooled(runner, [text]) for text in texts]))


@pytest.mark.parametrize("case", PACKED)
def test_packed_texts_match_transformers_and_themselves_alone(tmp_path, caplog, case):
    loader, options = PACKED[case]
    model = save_tiny(tmp_path, case.partition(",")[0], loader, **options)

    check(load(tmp_path), model)

    assert "pass of its own" not in caplog.text


@pytest.mark.parametrize("model_type", ALONE)
def test_a_model_that_cannot_be_packed_runs_its_texts_in_turn_and_says_why(tmp_path, caplog, model_type):
    loader, options, reason = ALONE[model_type]
    model = save_tiny(tmp_path, model_type, loader, **options)

    check(load(tmp_path), model)

    assert f"pass of its own, since this model has {reason}" in caplog.text


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("reference", torch.float32, 1e-4),
        ("cpu", torch.bfloat16, 5e-2),
        pytest.param("cuda", torch.float16, 1e-2, marks=needs_triton),
    ],
)
def test_other_back_ends_and_precisions(tmp_path, caplog, backend, dtype, tolerance):
    model = save_tiny(tmp_path, "bert", Classifying, num_hidden_layers=1, num_attention_heads=1)

    check(load(tmp_path, backend, dtype, max_input_tokens=17), model, tolerance, TEXTS[1::2])

    assert "pass of its own" not in caplog.text


def test_a_text_that_the_models_code_rejects_fails_alone(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4, "pad_token_id": 1}
    model = save_tiny(tmp_path, "bart", Classifying, encoder_ffn_dim=72, decoder_ffn_dim=72, **sizes)
    runner = load(tmp_path)

    ended, unended = sorted(run(runner, [[0, 9, 2], [0, 9, 9]]), key=lambda output: output.slot)

    assert [ended] == list(run(runner, [[0, 9, 2]]))
    assert unended.finish == run(runner, [[0, 9, 9]])[0].finish == pb.FINISH_REJECTED
    check(runner, model, texts=[[0, 9, 2]])


def test_a_length_that_the_models_code_rejects_stops_start_up(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4, "pad_token_id": 1}
    save_tiny(tmp_path, "bart", Classifying, encoder_ffn_dim=72, decoder_ffn_dim=72, **sizes)
    runner = load(tmp_path, "reference")
    runner._long_text = Text([0] * 200 + [2], [])

    with pytest.raises(StartupError, match="fails on a text of 201 tokens"):
        runner.warm_up()


def test_a_model_that_our_layers_would_serve_wrongly_is_refused(tmp_path, monkeypatch):
    save_tiny(tmp_path, "electra")
    right = Projection.forward
    monkeypatch.setattr(Projection, "forward", lambda self, x: right(self, x) * 1.05)

    with pytest.raises(StartupError, match="differ from transformers' own"):
        load(tmp_path)


def test_a_vector_of_the_first_token_is_the_same_with_the_last_mlp_cut_short(tmp_path):
    model = save_tiny(tmp_path, "bert")
    save_stages(tmp_path, ("Pooling", {"pooling_mode": "cls"}))

    expected = torch.cat([model(torch.tensor([tokens])).last_hidden_state[:, 0] for tokens in TEXTS])
    torch.testing.assert_close(pooled(load(tmp_path), TEXTS), expected, rtol=0, atol=1e-4)


def test_an_activation_is_never_imported_by_name(tmp_path):
    save_tiny(tmp_path, "bert")
    dense = {"in_features": SIZES["hidden_size"], "out_features": 8, "activation_function": "own_code.Activation"}
    save_stages(tmp_path, ("Pooling", {}), ("Dense", dense))

    with pytest.raises(StartupError, match=r"own_code\.Activation, which is not one of torch's"):
        load(tmp_path)
