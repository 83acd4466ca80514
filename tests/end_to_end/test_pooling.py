"""Real embedding, reranking and classifying models, through the launcher, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.error import HTTPError

import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
from pooling_models import save_tiny, save_tokenizer
from server import launching, serving
from transformers import AutoModel, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifying

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "Why do fish swim together?"
TEXTS = [
    "A dull film, and far too long.",
    "Fish gather in shoals because a crowd confuses the predators that hunt them.",
    "",
    "Ça m'a beaucoup plu 🐟 [SEP] 鱼",
    "What a delight! " * 40,
]


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        started = [stack.enter_context(launching(model=model)) for model in (EMBEDDER, RERANKER, CLASSIFIER)]
        for server in started:
            server.wait_until_ready()
        yield SimpleNamespace(embedder=started[0], reranker=started[1], classifier=started[2])
        assert not any("Traceback" in server.log() or "pass of its own" in server.log() for server in started)


@torch.inference_mode()
def forward(loader, model_id, *texts):
    inputs = AutoTokenizer.from_pretrained(model_id)(*texts, padding=True, truncation=True, return_tensors="pt")
    return loader.from_pretrained(model_id)(**inputs)[0], inputs.attention_mask


def vectors(server, texts):
    return [entry["embedding"] for entry in server.json("/v1/embeddings", {"input": texts})["data"]]


def test_embeddings_match_transformers_in_both_encodings(servers):
    states, mask = forward(AutoModel, EMBEDDER, TEXTS)
    with openai.OpenAI(base_url=f"{servers.embedder.url}/v1", api_key="none") as client:
        # Unless it is told otherwise, this client asks for base64.
        reply = client.embeddings.create(model=EMBEDDER, input=TEXTS)

    decoded = [entry.embedding for entry in reply.data]
    np.testing.assert_allclose(decoded, F.normalize((states * mask[..., None]).sum(1)), atol=1e-5)
    assert vectors(servers.embedder, TEXTS) == decoded
    assert (reply.usage.prompt_tokens, reply.model) == (mask.sum(), EMBEDDER)


def test_a_text_gives_the_same_bits_alone_as_ids_and_in_a_crowd(servers):
    alone = [vectors(servers.embedder, text)[0] for text in TEXTS]
    ids = AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS).input_ids

    with ThreadPoolExecutor(4) as threads:
        crowd = list(threads.map(vectors, [servers.embedder] * 4, [TEXTS * 8, ids, TEXTS[::-1], ids[1]]))

    assert crowd == [alone * 8, alone, alone[::-1], alone[1:2]]


def test_reranking_matches_transformers(servers):
    documents = [*TEXTS, "Fish swim. " * 400]
    best = forward(Classifying, RERANKER, [QUERY] * len(documents), documents)[0][:, 0].topk(5)
    body = {"query": QUERY, "documents": documents, "top_n": 5, "truncate": True, "return_documents": True}

    results = servers.reranker.json("/v1/rerank", body)["results"]

    assert results == [
        {"index": index, "relevance_score": pytest.approx(score, abs=1e-4), "document": {"text": documents[index]}}
        for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def test_classes_match_transformers(servers):
    probs = forward(Classifying, CLASSIFIER, TEXTS)[0].softmax(dim=1)

    reply = servers.classifier.json("/classify", {"input": TEXTS})

    assert reply["labels"] == ["NEGATIVE", "POSITIVE"]
    assert reply["data"] == [
        {
            "index": index,
            "label": reply["labels"][row.argmax()],
            "probs": pytest.approx(row.tolist(), abs=1e-5),
        }
        for index, row in enumerate(probs)
    ]


@pytest.mark.parametrize(
    ("server", "path", "body", "words"),
    [
        ("embedder", "/classify", {"input": "a"}, "`embed`"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "`embed`"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "embed"),
        ("classifier", "/v1/embeddings", {"input": "a"}, "`classify`"),
        ("classifier", "/v1/rerank", {"query": "a", "documents": ["b"]}, "`classify` with 2 labels"),
        ("classifier", "/classify", {}, "`input` or `messages`"),
        ("classifier", "/classify", {"input": [["a", "b", "c"]]}, "pair of strings"),
        ("classifier", "/classify", {"messages": [{"role": "user", "content": "a"}]}, "chat template"),
        ("embedder", "/v1/embeddings", {"input": "fish " * 255}, "at most 256 tokens, but has 257"),
        ("embedder", "/v1/embeddings", {"input": [1, "a"]}, "`input`"),
        ("embedder", "/v1/embeddings", {"input": [10**30]}, "input"),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "`top_n`"),
    ],
)
def test_a_refusal_names_its_cause(servers, server, path, body, words):
    with pytest.raises(HTTPError) as refusal:
        getattr(servers, server).json(path, body)
    with refusal.value as reply:
        assert reply.status == 400
        assert words in json.load(reply)["error"]["message"]


@pytest.mark.slow
def test_a_reward_model_judges_a_chat_on_three_shards(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    model = save_tiny(tmp_path, "llama", Classifying, num_labels=1, **sizes)
    template = "{% for m in messages %}[CLS] {{ m.content }} [SEP] {% endfor %}{{ 'w0' if add_generation_prompt }}"
    tokenizer = save_tokenizer(tmp_path, chat_template=template)
    messages = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    expected = model(tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids).logits.item()

    with serving("--num-shards", 3, model=tmp_path) as server:
        (result,) = server.json("/classify", {"messages": messages})["data"]
        assert "pass of its own" not in server.log()

    assert result["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_model_with_no_plan_takes_one_shard():
    with launching("--num-shards", 2, model=EMBEDDER) as server:
        assert server.process.wait(120) != 0
        assert "plan" in server.log() and "--num-shards" in server.log()
