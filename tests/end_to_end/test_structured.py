"""Formats and tool calls from real models, through the openai client, checked by jsonschema."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from server import serving

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def tool(name, description, **properties):
    parameters = record(**properties)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", 'a "quoted" one', "naïve 🐟", None, 3]}),
    record(price={"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.5}, sold={"type": "boolean"}),
    record(tags={"type": "array", "items": WORD, "minItems": 2, "maxItems": 3}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(pet={"anyOf": [record(cat=WORD), record(dog={"type": "integer", "multipleOf": 5}), {"type": "null"}]}),
    record(value={"type": "integer"}, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=WORD, ip={"format": "ipv4"} | WORD)}},
    {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "and"}, WORD], "items": False, "minItems": 3},
    {"type": "object", "properties": {"note": {"type": "string"}}, "additionalProperties": {"type": "integer"}},
]
TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city={"type": "string", "maxLength": 20}),
    tool("add", "Add two numbers.", a={"type": "integer", "maximum": 9999}, b={"type": "integer", "maximum": 9999}),
]


def client_of(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def ask(content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        options = {"model": "any", "messages": messages, "max_tokens": 80, "temperature": 0} | options
        return client.chat.completions.create(**options).choices[0]

    return ask


@pytest.fixture(scope="class")
def smol():
    with serving("--kv-cache-memory", "512MiB") as server:
        yield client_of(server)


@pytest.fixture(scope="class")
def granite():
    with serving("--kv-cache-memory", "256MiB", "--speculate", "0", model=GRANITE) as server:
        yield client_of(server)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


class TestWithNoFormatForCalls:
    def test_200_sampled_generations_fit_their_schemas_or_finish_as_length(self, smol):
        def generate(seed):
            schema = SCHEMAS[seed % len(SCHEMAS)]
            return schema, smol("Give an example in JSON.", response_format=as_format(schema), temperature=1, seed=seed)

        with ThreadPoolExecutor(50) as pool:
            results = list(pool.map(generate, range(200)))
        whole = [(schema, choice) for schema, choice in results if choice.finish_reason != "length"]
        for schema, choice in whole:
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
        print(f"{len(whole)} of {len(results)} finished, and all of those are valid")
        assert len(whole) > 150 and all(any(schema is other for other, _ in whole) for schema in SCHEMAS)

    def test_patterns_choices_and_grammars(self, smol):
        def answer(kind, value):
            return smol(
                "Pick one.", response_format={"type": kind, "value": value}, temperature=1, seed=1
            ).message.content

        assert re.fullmatch(r"\d{3}-[a-f]{2}", answer("regex", r"[0-9]{3}-[a-f]{2}"))
        assert answer("choice", ["left", "right"]) in ("left", "right")
        assert answer("grammar", 'root ::= "(" ("x" | "y") ")"') in ("(x)", "(y)")

    @pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "add"}}], ids=str)
    def test_forced_calls_fit_their_schemas(self, smol, tool_choice):
        def generate(seed):
            return smol("What is the weather in Oslo?", tools=TOOLS, tool_choice=tool_choice, temperature=1, seed=seed)

        with ThreadPoolExecutor(10) as pool:
            choices = [choice for choice in pool.map(generate, range(10)) if choice.finish_reason != "length"]
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
        assert len(choices) > 5
        for choice in choices:
            assert choice.finish_reason == "tool_calls" and calls_of(choice) and not choice.message.content
            for name, arguments in calls_of(choice):
                assert tool_choice == "required" or name == "add"
                jsonschema.validate(arguments, schemas[name])

    def test_auto_is_refused(self, smol):
        with pytest.raises(openai.APIStatusError, match="--tool-parser"):
            smol("Hello", tools=TOOLS)


class TestGranite:
    def test_parallel_calls_and_their_results_lead_to_an_answer(self, granite):
        messages = [{"role": "user", "content": "What's the weather in Paris and in Rome?"}]
        choice = granite(messages, tools=TOOLS)
        assert calls_of(choice) == [("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Rome"})]
        messages.append(choice.message)
        for call, result in zip(choice.message.tool_calls, ["Paris: 11 C, rain", "Rome: 27 C, sun"], strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        answer = granite(messages, tools=TOOLS)
        assert answer.finish_reason == "stop" and "11" in answer.message.content and "27" in answer.message.content

    def test_with_a_format_it_calls_and_then_answers_in_the_format(self, granite):
        options = {"tools": TOOLS, "response_format": as_format(record(warm={"type": "boolean"}))}
        # With no system message, the template would put today's date in the prompt.
        messages = [
            {"role": "system", "content": "You are a weather assistant."},
            {"role": "user", "content": "Is it warm in Rome right now?"},
        ]
        choice = granite(messages, **options)
        assert calls_of(choice) == [("get_weather", {"city": "Rome"})]
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "27 C and sunny"}
        answer = granite([*messages, choice.message, result], **options)
        assert json.loads(answer.message.content) == {"warm": True}
