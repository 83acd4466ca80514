"""Defaults, limits and formats on a request's way to its sequences."""

import asyncio
import json

import pytest
from chat_models import END, FAMILIES, WEATHER, ChatModel, ask

from shoal_proto.errors import ContextLengthError, InvalidRequestError
from shoal_router.request import Chat, Dialect, Format, Image, Message, Request, Tool
from shoal_router.validation import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_TOOLS


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def test_the_models_defaults_fill_only_what_is_left_out_and_only_where_they_may(tmp_path):
    defaults = {"do_sample": True, "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.5, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))

    def options(model, **given):
        sequence = model.start(Request(prompts=[[1]], **given)).sequence
        sampling = sequence.sampling
        return sampling.temperature, sampling.top_k, sampling.repetition_penalty, sequence.max_length

    model, neutral = ChatModel(tmp_path, FAMILIES["plain"]), (1, 0, 0, 4096)
    assert options(model) == (0.5, 7, 1.5, 10)
    assert options(model, temperature=1, top_k=0, repetition_penalty=1, max_tokens=2) == (1, 0, 0, 3)
    assert options(model, dialect=Dialect(takes_model_defaults=False)) == neutral
    assert options(ChatModel(tmp_path, None, generation_defaults=False)) == neutral


@pytest.mark.parametrize(
    ("field", "most", "more"),
    [("n", 2, 3), ("stop", ["a"], ["a", "b"]), ("top_logprobs", 3, 4), ("prompts", ["a"] * 4, ["a"] * 5)],
)
def test_the_settings_limits(model_of, field, most, more):
    model = model_of("plain", max_best_of=2, max_stop_sequences=1, max_top_n_tokens=3, max_client_batch_size=4)
    assert model.start(Request(**{"prompts": ["a"], field: most}))
    with pytest.raises(InvalidRequestError, match=f"`{field}`"):
        model.start(Request(**{"prompts": ["a"], field: more}))


@pytest.mark.parametrize(
    ("options", "field", "complaint"),
    [
        ({"format": Format("json", {"type": "nothing"})}, "format", "does not compile: Invalid type: nothing$"),
        ({"format": Format("json", {"$ref": "#"})}, "format", "does not compile: no text matches it"),
        ({"format": Format("json", {"$ref": "#/missing"})}, "format", "does not compile"),
        ({"format": Format("json", {"uniqueItems": True, "type": "array", "not": {}})}, "format", "does not compile"),
        ({"format": Format("regex", "(")}, "format", "does not compile"),
        ({"format": Format("grammar", "start: missing")}, "format", "does not compile"),
        ({"format": Format("grammar", "root ::= (")}, "format", "GBNF"),
        ({"format": Format("choice", [])}, "format", "at least one string"),
        ({"format": Format("json", "{}")}, "format", "JSON Schema object"),
        ({"format": Format("regex", "\ud800")}, "format", "not valid Unicode"),
        ({"format": Format("regex", "a" * MAX_SCHEMA_BYTES)}, "format", "bytes"),
        ({"format": Format("json", nested(MAX_SCHEMA_DEPTH + 1))}, "format", "deep"),
        ({"tools": [Tool("f", "a" * MAX_SCHEMA_BYTES)]}, "tools", "bytes"),
        ({"tools": [Tool(f"f{number}") for number in range(MAX_TOOLS + 1)]}, "tools", "entries"),
        ({"template_kwargs": nested(MAX_SCHEMA_DEPTH + 1)}, "template_kwargs", "deep"),
        ({"max_thinking_tokens": -1}, "max_thinking_tokens", "from 0"),
        ({"cache_salt": "a" * 2000}, "cache_salt", "characters"),
        ({"messages": [Message("user", [Image("data:,")])]}, "messages", "only text"),
        ({"messages": [Message("robot", "Hi")]}, "messages", "role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_the_api_calls_it(model_of, options, field, complaint):
    with pytest.raises(InvalidRequestError, match=f"(?s)^`theirs`.*{complaint}") as refusal:
        model_of("qwen3").start(ask(dialect=Dialect(field_names={field: "theirs"}), **options))
    assert refusal.value.field == "theirs"


def test_a_schema_may_be_as_deep_as_the_limit(model_of):
    assert model_of("plain").allows(ask(format=Format("json", nested(MAX_SCHEMA_DEPTH))), "[[1]]")


@pytest.mark.parametrize(
    "prompt", ["q" * 5000, "q" * 10**6, [1] * 4096, Chat([Message("user", "")] * 5000)], ids=range(4)
)
def test_an_overlong_prompt_has_its_own_error(model_of, prompt):
    with pytest.raises(ContextLengthError, match="at most 4095 tokens"):
        model_of("plain").start(Request(prompts=[prompt]))


def test_a_format_holds_a_plain_prompt_too_and_the_salt_goes_along(model_of):
    model, request = model_of("qwen3"), Request(prompts=["a", "b"], format=Format("regex", " [0-9]"), cache_salt="s")
    assert model.allows(request, " 1") and not model.allows(request, "<think>a</think> 1")
    assert model.reply(request, " 1" + END).text == " 1"
    assert model.start(request).sequence.cache_salt == "s"


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        (Format("grammar", '\ufeffroot ::= "a" b\r\nb ::= "b"\r\n'), "ab", "a"),
        (Format("grammar", '\ufeff?start: "a" b\r\nb: "b"\r\n'), "ab", "a"),
        (Format("choice", ["a\x7f", 'é"\n']), "a\x7f", "a"),
        (Format("json", {"type": "integer", "minimum": 2**53 + 1}), str(2**53 + 2), str(2**53)),
        (Format("json", {"type": "integer", "maximum": 2**53 + 3}), str(2**53 + 2), str(2**53 + 4)),
        (Format("json", {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), "-5", str(2**63)),
    ],
)
def test_formats_that_llguidance_would_misread(model_of, format, good, bad):
    model, request = model_of("plain"), ask(format=format)
    assert model.allows(request, good) and not model.allows(request, bad)


def test_an_end_token_that_only_the_model_has_does_not_stop_formats(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 999}')
    model, request = ChatModel(tmp_path, FAMILIES["plain"], vocab_size=1000), ask(format=Format("regex", "a"))
    assert model.allows(request, "a") and 999 in model.start(request).sequence.end_tokens


def test_tokenize_gives_what_generation_would_get_with_offsets_in_bytes(model_of):
    model, request = model_of("qwen3"), ask("é <|end|> 🐟", tools=[WEATHER])
    tokenized = asyncio.run(model.intake.tokenize(request.prompts[0]))
    assert (tokenized.ids, tokenized.text) == (model.start(request).sequence.tokens, model.prompt(request))
    for id, (start, stop) in zip(tokenized.ids, tokenized.offsets, strict=True):
        if "\ufffd" not in (text := model.reference.decode([id])):
            assert tokenized.text.encode()[start:stop].decode() == text


def test_a_whole_chat_is_neither_answered_nor_continued(model_of):
    chat = Chat([Message("user", "a"), Message("assistant", "b")], is_whole=True)
    assert asyncio.run(model_of("ernie").intake.tokenize(chat)).text.endswith("b" + END)
