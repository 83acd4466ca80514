"""Tool calls in every format: the parser on any output, and the grammar and the parser together on any schema."""

import copy
from contextlib import suppress

import jsonschema
from chat_models import END, ask, calls_of
from fuzzed_replies import MARKUP_FRAGMENTS, check_streaming, load_model
from fuzzing import mutate_sequence, run_fuzzer
from msgspec.structs import replace
from random_calls import CALL_TEMPLATES, generate_tools, render_calls

from shoal_proto.errors import InvalidRequestError
from shoal_router.request import Finish, Message

# The tagged format has the most code of its own.
FAMILY_NAMES = [*CALL_TEMPLATES, *["qwen3-coder"] * 6]
KEYWORD_VALUES = {
    "type": ["string", "integer", "object", "array", ["string", "array"], [], "text", None],
    "$ref": ["#", "#/$defs/d0", "#/properties/a", "#/required/0", "#/missing", "#anchor", 1],
    "enum": [[], ["a", 1.5, None], [{"a": 1}, [1]], ["\n</parameter>"], "a"],
    "const": ["", 1.0, {"b": [True]}],
    "required": [["a"], ["to", "unnamed"], "a", [1]],
    "properties": [{"a": False}, {"a>\n": {}}, {"": True}, {"a": 1}, []],
    "additionalProperties": [False, True, {"type": "boolean"}, "no"],
    "patternProperties": [{"^a": {"type": "null"}}],
    "items": [False, {"$ref": "#"}, [{"type": "null"}], 1],
    "prefixItems": [[False], [{}, {"const": 1}], {}],
    "pattern": ["", "^$", "a$", "(?i)^b", "(", "^(a|b)+c?", "[^\\s\\S]"],
    "format": ["date", "uuid", 1],
    "allOf": [[], [{"$ref": "#"}], [{"required": ["a"]}, {"maxLength": 3}], [False]],
    "anyOf": [[], [{"$ref": "#"}], [{"required": ["a"]}, {"type": "null"}], [1]],
    "oneOf": [[{"type": "string"}, {"type": "object"}], [{}, {}]],
    "not": [{}],
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties"], (0, 1, 4, -1, 2.0, "1")),
    **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf"], (2, 0.5, 100, "1")),
}


def find_subschemas(schema):
    if not isinstance(schema, dict):
        return []
    children = [schema.get("items"), *schema.get("anyOf", []), *schema.get("allOf", [])]
    children += [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    return [schema, *(subschema for child in children for subschema in find_subschemas(child))]


def mutate_tool(rng, tool):
    schema = copy.deepcopy(tool.parameters)
    for subschema in rng.choices(find_subschemas(schema), k=rng.choice([0, 1, 1, 3])):
        keyword = rng.choice(list(KEYWORD_VALUES))
        subschema[keyword] = rng.choice(KEYWORD_VALUES[keyword])
    return replace(tool, parameters=schema | {"type": "object"})


def check_mutated_output(rng):
    family = rng.choice([name for name in FAMILY_NAMES if name != "plain"])
    model = load_model(family, disable_grammar_support=True)
    tools, sample_call = generate_tools(rng)
    calls = render_calls(model.reference, rng.choice(CALL_TEMPLATES[family]), [sample_call(), sample_call()])
    text = rng.choice(["", "So. ", "<think>\nHm.\n</think>\n\n", "Hm</think><response>\nOk.\n"]) + calls
    text = mutate_sequence(rng, text, MARKUP_FRAGMENTS) + rng.choice([END, "."])
    prefill_length = rng.choice([0, rng.randrange(min(200, len(text.removesuffix(END))) + 1)])
    request = ask(
        messages=[Message("user", "Hi"), Message("assistant", text[:prefill_length])][: 1 + bool(prefill_length)],
        tools=[replace(mutate_tool(rng, tool), strict=False) for tool in tools],
        parallel_tool_calls=rng.random() < 0.8,
        stop=rng.sample(["o.", "\n\n", "<t", '"'], rng.randrange(2)),
        truncate=16,
    )
    reply = check_streaming(rng, model, request, text[prefill_length:] or END)
    assert {call.name for call in reply.tool_calls} <= {tool.name for tool in tools}


def check_constrained_output(rng):
    family = rng.choice(FAMILY_NAMES)
    model, tools = load_model(family), [mutate_tool(rng, tool) for tool in generate_tools(rng, max_depth=1)[0]]
    request = ask(tools=tools, tool_choice="required", max_thinking_tokens=rng.choice([None, 0, 3]), truncate=16)
    try:
        model.start(request)
    except InvalidRequestError:
        return
    for _ in range(3):
        # This asserts that the grammar never reaches a dead end, which would be a 500.
        tokens = model.babble(request, rng.random())
        reply = model.reply(request, tokens, tokens_per_step=rng.choice([1, 4]))
        assert reply.finish in (Finish.TOOL_CALLS, Finish.LENGTH) and not reply.text, model.reference.decode(tokens)
        for name, arguments in calls_of(reply) if reply.finish is Finish.TOOL_CALLS else []:
            validate_arguments(arguments, next(tool.parameters for tool in tools if tool.name == name))


def validate_arguments(arguments, schema):
    # A malformed or infinitely recursive schema does not say what is valid.
    with suppress(jsonschema.SchemaError, RecursionError):
        jsonschema.validate(arguments, schema)


def test_the_parser_streams_any_output_as_it_returns_it_whole():
    run_fuzzer(check_mutated_output, 60)


def test_whatever_a_grammar_allows_is_a_valid_call():
    run_fuzzer(check_constrained_output, 15)
