"""No option in a batch row is silently dropped, and the user's own data is not taken for one."""

import json

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from extension_fields import EXTENSION_FIELDS
from huggingface_hub import TextGenerationInputGenerateParameters
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from request_fields import NO_EFFECT_SUFFIXES, get_fields

from shoal.batch.fields import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, ROUTE_FIELDS
from shoal.batch.rows import Defaults, row_of
from shoal.batch.source import Line
from shoal.options import ChatOptions
from shoal_router.api.openai_bodies import ChatBody, CompletionBody
from shoal_router.api.pooling_bodies import EmbeddingsBody
from shoal_router.api.responses_bodies import ResponsesBody

PROMPT = {"prompt": "Hello"}
MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
BODY_TYPES = {CHAT: ChatBody, COMPLETIONS: CompletionBody, RESPONSES: ResponsesBody, EMBEDDINGS: EmbeddingsBody}
REQUEST_TYPES = [
    chat_params.CompletionCreateParamsBase,
    completion_create_params.CompletionCreateParamsBase,
    ResponseCreateParamsBase,
    MessageCreateParamsBase,
    TextGenerationInputGenerateParameters,
    ChatOptions,
]
# Fields of another route whose names are common for the columns of a data set.
DATA_COLUMNS = {"input", "image", "audio", "modalities", "suffix", "details", "background", "conversation", "container"}
# Fields of the Responses API that only qualify another field, or are for one vendor's clients.
INERT_FIELDS = {"prompt_cache_options", "background_options", "enable_response_messages", "previous_input_messages"}


def build_request(fields):
    return row_of(Line(1, 1, json.dumps(fields)), Defaults(0, {}, is_openai=False)).request()


@pytest.mark.parametrize("row", [PROMPT, MESSAGES])
def test_every_field_of_every_api_reaches_a_route_that_knows_it_or_makes_a_bad_row(row):
    names = {name for request_type in REQUEST_TYPES for name in get_fields(request_type)}
    names |= {path.partition(".")[0] for route in (CHAT, COMPLETIONS, RESPONSES) for path in EXTENSION_FIELDS[route]}
    dropped = set()
    for name in names - {*NO_EFFECT_SUFFIXES, *DATA_COLUMNS, *INERT_FIELDS}:
        try:
            path, _ = build_request({name: {"a": 1}} | row)
        except ValueError as error:
            assert f"`{name}`" in str(error)
        else:
            dropped |= {name} - set(BODY_TYPES[path].__struct_fields__)
    assert dropped == set()


@pytest.mark.parametrize("depth", [256, 20_000, 1_000_000])
def test_a_deeply_nested_row_is_bad_whether_or_not_the_parser_has_the_stack_for_it(depth):
    def parse_row(depth):
        return Line(1, 1, f'{{"prompt": "a", "id": {"[" * depth}{"]" * depth}, "label": []}}').fields()

    assert parse_row(255)["prompt"] == "a"
    with pytest.raises(ValueError, match="nested at most 256 deep"):
        parse_row(depth)


@pytest.mark.parametrize("path", ROUTE_FIELDS)
def test_each_route_declares_the_fields_that_rows_may_send_it(path):
    assert ROUTE_FIELDS[path] - set(BODY_TYPES[path].__struct_fields__) == set()


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        (PROMPT, "system", "Be brief."),
        (MESSAGES, "system", 7),
        (MESSAGES, "systemPrompt", "Be brief."),
        (MESSAGES, "instructions", "Be brief."),
        (PROMPT, "sampling_params", {"temperature": 0}),
        (PROMPT, "parameters", {"max_new_tokens": 1}),
        (PROMPT, "parameters", '{"max_new_tokens": 1}'),
        (MESSAGES, "generationConfig", {"maxOutputTokens": 1}),
        (PROMPT, "options", {"num_predict": 1}),
        (PROMPT, "body", {"temperature": 0}),
        (PROMPT, "extra_body", [1]),
        (PROMPT, "model_params", {"temperature": 0}),
        (PROMPT, "inferenceArgs", {"topP": 0.5}),
        (PROMPT, "decoding", {"max_tokens": 1}),
        (PROMPT, "max_gen_toks", 1),
        (PROMPT, "suppress_tokens", [1]),
        (PROMPT, "no_repeat_ngram_size", 2),
        (PROMPT, "do_sample", False),
        (PROMPT | {"temperature": 0.7}, "do_sample", False),
        (PROMPT, "enable_thinking", False),
        (PROMPT | {"max_tokens": None}, "max_new_tokens", 1),
        (PROMPT | {"max_tokens": 9}, "max_new_tokens", 1),
    ],
)
def test_an_option_that_would_be_ignored_is_named_wherever_it_is(row, name, value):
    path, fields = build_request(row)[0], {name: value}
    rows = [row | fields, {"url": path, "body": row | fields}]
    if name != "body":
        rows.append({"url": path, "body": row} | fields)
    if name != "extra_body":
        rows.append(row | {"extra_body": fields})
    for each in rows:
        with pytest.raises(ValueError, match=f"`{name}`"):
            build_request(each)


@pytest.mark.parametrize(
    "fields",
    [
        {"options": ["A", "B"], "reasoning": "Because.", "text": "Source", "input": "2", "instruction": "Add."},
        {"options": {"A": "Yes", "text": "No"}, "body": "Dear Ana", "config": "main", "request_id": 7},
        {"metadata": {"temperature": 20}, "weather": {"temperature": 20}, "ID": 1, "id": 2},
        {"do_sample": True, "temperature": 0.7, "env_config": {"seed": 1}},
        {"system": "", "sampling_params": {}, "parameters": None, "max_new_tokens": None, "extra_body": None},
    ],
)
def test_the_users_own_data_and_empty_columns_are_accepted(router, fields):
    path, body = build_request(PROMPT | {"max_tokens": 1} | fields)
    assert router.json(path, body)["usage"]["completion_tokens"] == 1
