"""The grammar accepts every valid call as a chat template renders it, and the parser returns that call."""

import itertools
import json

import jsonschema
import pytest
from chat_models import END, WEATHER, ask, calls_of
from fuzzing import run_fuzzer
from random_calls import CALL_TEMPLATES, generate_tools, render_calls

from shoal_proto.errors import ToolError
from shoal_router.request import Finish, Format, Message, Tool


@pytest.mark.parametrize("family", CALL_TEMPLATES)
def test_random_valid_calls_are_accepted_and_returned(model_of, family):
    model = model_of(family)

    def check_calls(rng):
        tools, sample_call = generate_tools(rng)
        calls = [sample_call() for _ in range(1 if family == "llama3" else rng.randint(1, 2))]
        for name, arguments in calls:
            jsonschema.validate(arguments, next(tool.parameters for tool in tools if tool.name == name))
        text = render_calls(model.reference, rng.choice(CALL_TEMPLATES[family]), calls)
        tool_choice = "required" if family == "plain" else rng.choice(["auto", "required"])
        # Sometimes the client has written the start of the calls, up to any space.
        offset = rng.choice([0, rng.choice([0, *(index for index, char in enumerate(text) if char.isspace())])])
        messages = [Message("user", "Hi"), Message("assistant", text[:offset])][: 1 + bool(offset)]
        request = ask(messages=messages, tools=tools, tool_choice=tool_choice, thinks=False, truncate=16)
        text = text[offset:]

        assert model.allows(request, text), (text, tools)
        reply = model.reply(request, text + END, tokens_per_step=rng.choice([1, 5]))
        assert (reply.text, reply.finish) == ("", Finish.TOOL_CALLS)
        # As text, since True equals 1.
        assert json.dumps(calls_of(reply)) == json.dumps(calls), tools

    run_fuzzer(check_calls, 60 if family == "qwen3-coder" else 12)


def write_call(model, pairs):
    """A call of `f`, whose arguments may repeat a key."""
    if "<function=" in model.family.says:
        elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
        return f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"
    members = ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs)
    return f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'


def build_request(properties, required=(), **options):
    parameters = {"properties": properties, "required": list(required)}
    return ask(tools=[Tool("f", None, parameters, strict=True)], truncate=16, **{"thinks": False} | options)


@pytest.fixture(params=["qwen3", "qwen3-coder"])
def json_or_tagged_model(request, model_of):
    return model_of(request.param)


def test_arguments_come_in_any_order_at_most_once_and_with_the_required_ones(json_or_tagged_model):
    model, names = json_or_tagged_model, ["cc", "body", "to"]
    request = build_request({name: {"type": "string"} for name in names}, ["to"])
    for keys in (keys for count in range(4) for keys in itertools.product([*names, "other"], repeat=count)):
        is_valid = "to" in keys and "other" not in keys and len(set(keys)) == len(keys)
        assert model.allows(request, write_call(model, [(key, "a") for key in keys])) == is_valid, keys


@pytest.mark.parametrize(("required_count", "optional_count"), [(64, 0), (10, 490), (100, 20)])
def test_a_tool_may_have_more_properties_than_a_rule_has_bits(json_or_tagged_model, required_count, optional_count):
    model, keys = json_or_tagged_model, [f"p{index}" for index in range(required_count + optional_count)]
    request = build_request({key: {"type": "integer"} for key in keys}, keys[:required_count])
    assert len(model.start(request).sequence.grammar) < 250 * len(keys)
    # With more than 64 required properties, those after the 48th keep their relative order.
    ordered = keys[48:required_count] if required_count > 64 else []
    pairs = [(key, 1) for key in ordered + [key for key in reversed(keys) if key not in ordered]]
    assert model.allows(request, write_call(model, pairs))
    assert not model.allows(request, write_call(model, [*pairs, (keys[required_count - 1], 1)]))
    assert not model.allows(request, write_call(model, [each for each in pairs if each[0] != keys[required_count - 1]]))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "format": "date"}, "2024-02-29", ['"2024-02-29"', "2024-04-31"]),
        ({"type": "string", "format": "ipv6"}, "::ffff:1.2.3.4", ["1::2::3", "1:2:3:4:5:6:7:8:9"]),
        ({"type": "string", "minLength": 20}, "a" * 20, ["a" * 19, "a\n</parameter>\n<parameter=b>\nc"]),
        ({"type": "string", "maxLength": 2}, "é🐟", ["abc"]),
        ({"type": "string", "pattern": "^a+$|b"}, "cbc", ["ac", ""]),
        ({"type": "array", "maxItems": 2**53 - 1}, "[1, 2]", ["1"]),
        ({"type": "boolean"}, "True", ["TRUE", "1", "None"]),
        ({"enum": [False, "a"]}, "False", ["True", "0", '"a"']),
    ],
)
def test_a_bare_tagged_value_is_held_to_its_schema(model_of, schema, valid, invalid):
    model, request = model_of("qwen3-coder"), build_request({"a": schema})
    assert model.allows(request, write_call(model, [("a", valid)]))
    assert [text for text in invalid if model.allows(request, write_call(model, [("a", text)]))] == []


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        # llguidance enforces these objects, and must still resolve the references in them.
        ({"type": "object", "patternProperties": {"^k": {"$ref": "#/properties/b"}}}, {"k1": 1}, {"k1": "x"}),
        ({"type": "object", "minProperties": 1, "additionalProperties": {"$ref": "#"}}, {"k": {"b": 1}}, {"k": 1}),
        ({"type": "array", "items": [{"$ref": "#/properties/b"}]}, [1, "x"], ["x"]),
        # No value fits the optional property `c`.
        ({"properties": {"c": {"type": "integer", "minimum": 2, "maximum": 1}, "d": False}}, {"e": 1}, {"c": 1}),
        ({"type": "object", "anyOf": [{"required": ["c"]}, {"required": ["d"]}]}, {"e": 1, "d": 1}, {"e": 1}),
    ],
)
def test_schemas_that_are_partly_left_to_llguidance(model_of, schema, valid, invalid):
    model, request = model_of("qwen3"), build_request({"b": {"type": "integer"}, "a": schema})
    assert model.allows(request, write_call(model, [("a", valid), ("b", 1)]))
    assert not model.allows(request, write_call(model, [("a", invalid), ("b", 1)]))


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "integer"}, {"minimum": 0}]},
        {"type": "string", "not": {"const": "a"}},
        {"type": "array", "uniqueItems": True},
        {"type": "text"},
        {"$ref": "#/missing"},
    ],
)
def test_a_strict_tool_is_refused_if_a_keyword_would_be_ignored(json_or_tagged_model, schema):
    with pytest.raises(ToolError, match="cannot be enforced"):
        json_or_tagged_model.start(build_request({"a": schema}))


def test_a_thinking_cap_does_not_limit_the_number_of_subschemas(model_of):
    properties = {f"p{index}": {"type": "integer", "maximum": index} for index in range(300)}
    model, request = model_of("qwen3"), build_request(properties, thinks=True, max_thinking_tokens=8)
    assert model.allows(request, "<think>Hm</think>" + write_call(model, [("p299", 299), ("p0", 0)]))


def test_a_bare_call_beside_a_format_takes_its_arguments_in_any_order(model_of):
    request = ask(tools=[WEATHER], format=Format("json", {"properties": {"name": {"const": "Ada"}}}))
    model, text = model_of("llama3"), '{"name": "get_weather", "parameters": {"days": [1], "city": "Oslo"}}'
    assert model.allows(request, text) and model.allows(request, '{ "name": "Ada", "parameters": 1}')
    assert calls_of(model.reply(request, text + END)) == [("get_weather", {"days": [1], "city": "Oslo"})]


def test_a_schema_whose_expansion_is_exponential_does_not_stall_the_parser(model_of):
    schema = {"allOf": [{"anyOf": [{"minLength": index}, {"maxLength": 99 + index}]} for index in range(20)]}
    model = model_of("qwen3-coder", disable_grammar_support=True)
    request = ask(tools=[Tool("f", None, {"additionalProperties": schema})])
    pairs = [(f"p{index}", "text") for index in range(200)]
    assert calls_of(model.reply(request, write_call(model, pairs) + END, 100)) == [("f", dict(pairs))]


@pytest.mark.parametrize("schema", [{"const": "a\n</parameter>"}, {"type": "string", "pattern": r"[^\s\S]"}])
def test_an_element_that_no_text_fits_cannot_be_opened(model_of, schema):
    model = model_of("qwen3-coder")
    matcher = model._compiler.matcher(model.start(build_request({"a": schema, "b": {}})).sequence.grammar)
    tokens = model.encode("<tool_call>\n<function=f>\n<parameter=a>")
    assert matcher.validate_tokens(tokens) < len(tokens)


def test_the_longest_gap_before_the_first_element_does_not_hide_the_arguments(model_of):
    model, request = model_of("qwen3-coder"), build_request({"a": {"type": "integer"}})
    text = write_call(model, [("a", 1)]).replace("\n<parameter", " " * 32 + "<parameter")
    assert model.allows(request, text) and calls_of(model.reply(request, text + END)) == [("f", {"a": 1})]
