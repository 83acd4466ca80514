"""Every request field of the clients' SDKs is applied, refused by name, or listed as having no effect.

A failure after an SDK upgrade names a new field. Apply it, declare it `Refused`, or add it to NO_EFFECT and the docs.
"""

import asyncio
import json
import re
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, Required, TypedDict

import numpy as np
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from extension_fields import EXTENSION_FIELDS
from fake_server import tokenizer_folder
from huggingface_hub import ChatCompletionInput, TextGenerationInput
from openai.types import EmbeddingCreateParams, completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from request_fields import NO_EFFECT_SUFFIXES, FieldAudit, Refusal

from shoal_proto.errors import InvalidRequestError
from shoal_proto.model import describe_model
from shoal_proto.settings import Settings
from shoal_router.api import pooling
from shoal_router.api.anthropic_bodies import MessagesBody
from shoal_router.api.body import parse
from shoal_router.api.openai_bodies import ChatBody, CompletionBody
from shoal_router.api.responses_bodies import ResponsesBody
from shoal_router.api.tgi_bodies import RootBody
from shoal_router.text.tokenizer import load_tokenizer

POOLING_PATHS = ("/v1/embeddings", "/v1/rerank", "/classify")
NO_EFFECT_BY_PATH = {
    # These cache nothing, and their responses have no id.
    **{path: ["cache_salt", "request_id"] for path in POOLING_PATHS},
    "/v1/messages/count_tokens": ["display"],
}

SDK_TYPES = {
    "/v1/chat/completions": [chat_params.CompletionCreateParamsStreaming, ChatCompletionInput],
    "/v1/completions": [completion_create_params.CompletionCreateParamsStreaming],
    "/v1/responses": [response_create_params.ResponseCreateParamsStreaming],
    "/v1/messages": [
        message_create_params.MessageCreateParamsStreaming,
        beta_create_params.MessageCreateParamsStreaming,
    ],
    "/v1/messages/count_tokens": [
        message_count_tokens_params.MessageCountTokensParams,
        beta_count_tokens_params.MessageCountTokensParams,
    ],
    "/v1/embeddings": [EmbeddingCreateParams],
    "/": [TextGenerationInput],
}

QUESTION = {"role": "user", "content": "Why?"}
TOOLS = [{"name": name, "parameters": {"type": "object"}} for name in ("alpha", "beta")]
THINKING_TURN = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}
CHAT = {"messages": [QUESTION], "logprobs": True, "seed": 1}
MESSAGES = {"messages": [QUESTION, THINKING_TURN] * 4 + [QUESTION]}
RESPONSES = {"input": [{"type": "reasoning", "content": [{"type": "text", "text": "Hm."}]}, QUESTION], "seed": 1}
# The body type and a valid body of each route.
ROUTES = {
    "/v1/chat/completions": (ChatBody, CHAT),
    "/chat_tokenize": (ChatBody, CHAT),
    "/v1/completions": (CompletionBody, {"prompt": "Once upon a time", "seed": 1}),
    "/v1/responses": (ResponsesBody, RESPONSES),
    "/v1/messages": (MessagesBody, MESSAGES),
    "/v1/messages/count_tokens": (MessagesBody, MESSAGES),
    "/": (RootBody, {"inputs": "Once upon a time", "parameters": {}}),
    "/tokenize": (None, {"inputs": "Once upon a time"}),
    "/v1/embeddings": (None, {"input": "Once upon a time there was"}),
    "/v1/rerank": (None, {"query": "Why is that?", "documents": ["One reason", "Another reason"]}),
    "/classify": (None, {"input": "Once upon a time there was"}),
}
# What else a request needs before a top-level field can have an effect.
PREREQUISITES = {
    "stream_options": {"stream": True},
    "function_call": {"functions": TOOLS},
    ("/v1/chat/completions", "tool_choice"): {"tools": [{"type": "function", "function": tool} for tool in TOOLS]},
    ("/v1/responses", "tool_choice"): {"tools": [{"type": "function"} | tool for tool in TOOLS]},
    ("/v1/responses", "return_tokens_as_token_ids"): {"top_logprobs": 1},
    ("/v1/completions", "return_tokens_as_token_ids"): {"logprobs": 1},
    ("/v1/messages", "include_reasoning"): {"thinking": {"type": "enabled"}},
}


class Endpoint:
    """Compares two bodies by the Requests that they translate to and then, if those are equal, by their responses."""

    def __init__(self, path, post):
        self._path, self._post = path, cache(post)
        self._body_type, self._base = ROUTES[path]

    def build_body(self, name, fields):
        body = self._base | PREREQUISITES.get(name, {}) | PREREQUISITES.get((self._path, name), {}) | fields
        if self._body_type and name in ("messages", "input") and isinstance(fields.get(name), list):
            # Some fields matter only in the last message, and others only before a later question.
            body[name] = [*fields[name], QUESTION, *fields[name]]
        return body

    def compare(self, body, baseline):
        texts = json.dumps(body), json.dumps(baseline)
        try:
            if self._body_type and self._translate(texts[0]) != self._translate(texts[1]):
                return True
        except InvalidRequestError as error:
            return Refusal(str(error))
        result, baseline_result = (self._post(self._path, text) for text in texts)
        return result != baseline_result and (result if isinstance(result, Refusal) else True)

    def _translate(self, text):
        body = parse(text.encode(), self._body_type)
        if isinstance(body, RootBody):
            body.check(max_best_of=4, takes_images=False)
        return body.request()


@pytest.fixture(scope="module")
def post_to_generator(agent):
    def post(path, text):
        with agent.saying("<think>Hm.</think>Yes.", 2):
            response = agent.fetch(path, text.encode())
        if response.status != 200:
            assert response.status in (400, 422), response.text
            return Refusal(response.text)
        if response.getheader("Content-Type") == "text/event-stream":
            return set(re.findall(r'"(\w+)":', response.text))  # The split into events depends on timing.
        return re.sub(r'[0-9a-f]{32}|"(created|cache|input_tokens)\w*":\d+', "", response.text)

    return post


@pytest.fixture(scope="module")
def post_to_pooler(tmp_path_factory):
    """The routes' own handlers, over an engine whose outputs depend on every token."""

    def load_routes(architecture, output_count):
        async def pool(inputs):
            generators = (np.random.default_rng(tokens) for tokens, _ in inputs)
            return [generator.random(output_count, np.float32).tobytes() for generator in generators]

        directory = tmp_path_factory.mktemp("pooler")
        shutil.copy(Path(tokenizer_folder(), "tokenizer.json"), directory)
        config = {"model_type": "llama", "architectures": [architecture], "id2label": {"0": "score"}}
        config |= {"vocab_size": 49152, "num_attention_heads": 1, "max_position_embeddings": 64}
        (directory / "config.json").write_text(json.dumps(config))
        settings = Settings(model_id="test")
        service = SimpleNamespace(
            launch=SimpleNamespace(settings=settings, model_folder=directory),
            engine=SimpleNamespace(pool=pool, require=lambda task, use: None),
            model=describe_model(directory),
            tokenizer=tokenizer,
            intake=None,
        )
        return {route.path: route for route in pooling.routes(service)}

    tokenizer = load_tokenizer(tokenizer_folder(), Settings(model_id="test"))
    embedder, classifier = load_routes("LlamaModel", 8), load_routes("LlamaForSequenceClassification", 1)

    def post(path, text):
        route = (embedder if path == "/v1/embeddings" else classifier)[path]
        try:
            return asyncio.run(route.handler(None, parse(text.encode(), route.body))).body
        except InvalidRequestError as error:
            return Refusal(str(error))

    return post


def get_ignored_paths(audit):
    return [path for path, result in audit.results.items() if result == "IGNORED"]


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_is_applied_refused_by_name_or_has_no_effect(post_to_generator, post_to_pooler, path):
    endpoint = Endpoint(path, post_to_pooler if path in POOLING_PATHS else post_to_generator)
    audit = FieldAudit(endpoint, NO_EFFECT_SUFFIXES + NO_EFFECT_BY_PATH.get(path, []))
    for request_type in SDK_TYPES.get(path, []):
        audit.check_request_type(request_type)
    audit.check_samples(EXTENSION_FIELDS.get(path, {}))
    assert audit.results and get_ignored_paths(audit) == []


def test_every_route_with_a_body_is_audited(agent):
    paths = {path for path, methods in agent.json("/openapi.json")["paths"].items() if "post" in methods}
    # These take the bodies of `/`, chat and completions.
    assert paths - ROUTES.keys() == {"/generate", "/generate_stream", "/invocations", "/vertex"}


def test_the_audit_finds_new_fields_at_any_depth(post_to_generator):
    class Part(TypedDict, total=False):
        type: Required[Literal["text"]]
        text: Required[str]
        tone: Literal["calm", "loud"]

    class Message(TypedDict, total=False):
        role: Required[Literal["user"]]
        content: Required[str | list[Part]]

    class Body(TypedDict):
        messages: list[Message]
        creativity: float
        min_tokens: int

    audit = FieldAudit(Endpoint("/v1/chat/completions", post_to_generator), [])
    audit.check_request_type(Body)
    assert audit.results == {
        ".messages<user>.content": "applied",
        ".messages<user>.content<text>.text": "applied",
        ".messages<user>.content<text>.tone": "IGNORED",
        ".creativity": "IGNORED",
        ".min_tokens": "refused",
    }


def test_the_docs_list_every_field_that_has_no_effect():
    text = Path(__file__).parents[2].joinpath("docs/api.md").read_text()
    section = text.partition("## Fields that have no effect")[2].partition("\n## ")[0]
    documented = set(re.findall(r"\w+", " ".join(re.findall("`(.+?)`", section))))
    assert {suffix.rpartition(".")[2] for suffix in NO_EFFECT_SUFFIXES} - documented == set()
