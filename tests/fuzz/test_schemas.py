"""Random JSON Schemas, well-formed or not, as formats and as tool parameters.

Each is refused with an InvalidRequestError, or its grammar allows only JSON that the jsonschema library accepts.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal

import jsonschema
import pytest
from chat_models import FAMILIES, ChatModel, ask
from fuzzing import run_fuzzer

from shoal_proto.errors import InvalidRequestError
from shoal_router.request import Finish, Format, Tool

# Property names that are also keywords must not be rewritten as keywords.
NAMES = [
    "a",
    "b",
    "minimum",
    "exclusiveMaximum",
    "const",
    "enum",
    "$ref",
    "properties",
    "x-guidance",
    'q"\\',
    "é/~",
    "",
]
INTEGERS = [0, 1, -1, 5, 100, *(sign * (2**53 + step) for sign in (1, -1) for step in range(-1, 4))]
INTEGERS += [2**63 - 1, -(2**63), 2**63, 2**64, 10**30, -(10**30)]
NUMBERS = [*INTEGERS, 0.5, -2.25, 1e300]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/const", "#/properties/a"]
BOUND_KEYWORDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
OTHER_KEYWORDS = ["type", "required", "items", "anyOf", "allOf", "$defs", "$id", "pattern", "maxItems", "multipleOf"]


def generate_value(rng, depth=2):
    match rng.randrange(5 if depth else 3):
        case 0:
            return rng.choice(NUMBERS)
        case 1:
            return rng.choice([None, True, False, 7])
        case 2:
            return rng.choice([*NAMES, *REFERENCES, *TYPES, "\n}\x7f"])
        case 3:
            return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {name: generate_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(3))}


def generate_object(rng, depth):
    names = rng.sample(NAMES, rng.randrange(4))
    schema = {"type": "object", "properties": {name: generate_schema(rng, depth - 1) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.7]
    return schema | rng.choice([{}, *[{"additionalProperties": False}] * 4])


def generate_schema(rng, depth):
    match rng.randrange(10 if depth > 0 else 6):
        case 0 | 1:
            bounds = {keyword: rng.choice(NUMBERS) for keyword in rng.sample(BOUND_KEYWORDS, rng.randrange(3))}
            schema = {"type": rng.choice(["integer", "integer", "number"])} | bounds
        case 2:
            schema = {"const": generate_value(rng)}
        case 3:
            schema = {"enum": [generate_value(rng) for _ in range(rng.randint(1, 3))]}
        case 4:
            schema = {"type": rng.sample(TYPES[:5], 2), "maxLength": rng.randrange(4)}
        case 5:
            return rng.choice([True, {"type": "null"}, {"$ref": rng.choice(REFERENCES)}])
        case 6:
            schema = {"type": "array", "items": generate_schema(rng, depth - 1), "maxItems": rng.randrange(3)}
        case 7:
            subschemas = [generate_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]
            schema = {rng.choice(["anyOf", "allOf", "oneOf"]): subschemas}
        case _:
            schema = generate_object(rng, depth)
    if rng.random() < 0.1:
        schema[rng.choice(["default", "x-guidance"])] = rng.choice([{"lenient": True}, generate_value(rng)])
    if rng.random() < 0.04:
        schema[rng.choice([*NAMES, *BOUND_KEYWORDS, *OTHER_KEYWORDS])] = generate_value(rng)
    return schema


def parse_exactly(text):
    """With no rounding to floats."""
    return json.loads(text, parse_float=Decimal)


def check_instance(schema, text):
    def is_integer(checker, value):
        return type(value) is int or (type(value) is Decimal and value == value.to_integral_value())

    # Decimal cannot hold an exponent of 19 digits.
    if re.search(r"[eE][+-]?\d{18}", text):
        return
    instance, base = parse_exactly(text), jsonschema.Draft202012Validator
    if not base(base.META_SCHEMA).is_valid(schema) or '"$id"' in json.dumps(schema):
        return
    validator = jsonschema.validators.extend(base, type_checker=base.TYPE_CHECKER.redefine("integer", is_integer))
    # jsonschema cannot evaluate a `$ref` cycle that consumes nothing, or divide a huge Decimal.
    with suppress(RecursionError, ArithmeticError):
        validator(parse_exactly(json.dumps(schema))).validate(instance)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("model"), FAMILIES["qwen3"])


def test_a_schema_is_refused_or_enforced(model):
    def check_schema(rng):
        schema = generate_object(rng, rng.randint(1, 3))
        schema["$defs"] = {name: generate_schema(rng, 1) for name in ("a", "const")}
        options = {"tools": [Tool("f", parameters=schema, strict=True)], "forced_tool": "f"}
        request = ask(thinks=False, **rng.choice([options, {"format": Format("json", schema)}]))
        try:
            model.start(request)
        except InvalidRequestError:
            return
        try:
            reply = model.reply(request, model.babble(request, rng.random(), max_tokens=150))
        except AssertionError as error:
            # A subschema that no value fits, such as a `$ref` cycle, ends the request with a 400.
            assert "NoExtension" in str(error)
            return
        if reply.finish is not Finish.LENGTH:
            check_instance(schema, reply.tool_calls[0].arguments if reply.tool_calls else reply.text)
            validated_schemas.append(schema)

    validated_schemas = []
    run_fuzzer(check_schema, 130)
    assert len(validated_schemas) > 10
