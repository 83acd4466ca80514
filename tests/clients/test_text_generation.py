"""TGI's own client, and huggingface_hub's."""

import asyncio
import json

import pytest
from huggingface_hub import InferenceClient
from text_generation import AsyncClient, Client
from text_generation.errors import ValidationError
from text_generation.types import Grammar, GrammarType, Message

PROMPT = "The capital of France is"
QUESTION = "What is the capital of France?"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lima"]}}, "required": ["city"]}


@pytest.fixture
def client(server):
    return Client(server.url, timeout=120)


def test_whole_streamed_and_async_replies_agree(server, client):
    whole = client.generate(PROMPT, max_new_tokens=8, decoder_input_details=True, top_n_tokens=2)
    assert "Paris" in whole.generated_text and len(whole.details.top_tokens[0]) == 2
    assert "".join(token.text for token in whole.details.prefill) == PROMPT
    events = list(client.generate_stream(PROMPT, max_new_tokens=8))
    assert [event.token for event in events] == whole.details.tokens
    later = asyncio.run(AsyncClient(server.url, timeout=120).generate(PROMPT, max_new_tokens=8))
    assert events[-1].generated_text == later.generated_text == whole.generated_text


def test_stops_candidates_and_grammars(client):
    stopped = client.generate(PROMPT, stop_sequences=["Paris"])
    assert stopped.generated_text.endswith("Paris") and stopped.details.finish_reason == "stop_sequence"
    assert len(client.generate(PROMPT, do_sample=True, best_of=2, max_new_tokens=3).details.best_of_sequences) == 1
    assert client.generate(PROMPT, grammar=Grammar(type=GrammarType.Regex, value=r"\d{3}")).generated_text.isdigit()
    grammar = Grammar(type=GrammarType.Json, value=SCHEMA | {"additionalProperties": False})
    assert json.loads(client.generate(PROMPT, grammar=grammar, max_new_tokens=40).generated_text) == {"city": "Paris"}


def test_refusals_are_raised(client):
    with pytest.raises(ValidationError, match="inputs"):
        client.generate("word " * 9000)
    with pytest.raises(ValidationError, match="inputs"):
        list(client.generate_stream("word " * 9000))


def test_chat(client):
    reply = client.chat([Message(role="user", content=QUESTION)], max_tokens=16, temperature=0)
    assert "Paris" in reply.choices[0].message.content


def test_inference_client(server):
    client = InferenceClient(server.url)
    assert client.text_generation(PROMPT, max_new_tokens=4).startswith(PROMPT + " Paris")
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA | {"additionalProperties": False}}}
    chunks = client.chat_completion(
        [{"role": "user", "content": QUESTION}], response_format=schema, temperature=0, max_tokens=40, stream=True
    )
    assert json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)) == {"city": "Paris"}
