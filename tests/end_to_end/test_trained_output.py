"""Under a grammar, real models still write what they were trained to write."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest
from server import serving

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
CITY = {"type": "object", "properties": {"city": STRING}, "required": ["city"], "additionalProperties": False}
PREFILL = '{"city": "'
CITY_CHAT = [
    {"role": "user", "content": "Name the capital of Peru, in JSON."},
    {"role": "assistant", "content": PREFILL},
]


def create_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def complete_chat(server, system, user, **options):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    reply = create_client(server).chat.completions.create(
        model="any", messages=messages, temperature=0, max_tokens=100, **options
    )
    return reply.choices[0].message


def build_tool(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def test_granite_writes_an_optional_argument_after_a_later_one():
    tool = build_tool("send_message", "Send a message.", dict.fromkeys(["cc", "body", "to"], STRING), ["to"])
    with serving(
        "--kv-cache-memory", "128MiB", "--speculate", 0, model="ibm-granite/granite-3.1-1b-a400m-instruct"
    ) as server:
        message = complete_chat(
            server, "You are a helpful assistant.", "Send a message to Ana saying hello.", tools=[tool]
        )
    arguments = json.loads(message.tool_calls[0].function.arguments)
    assert list(arguments) == ["to", "body"] and arguments["to"] == "Ana" and "hello" in arguments["body"].lower()


class TestSmolLM3:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with serving("--kv-cache-memory", "128MiB", "--speculate", 0, model="HuggingFaceTB/SmolLM3-3B") as server:
            yield server

    @pytest.mark.parametrize("budget", [4, 8, 12, 16, 24])
    def test_it_answers_after_its_thinking_is_cut(self, server, budget):
        message = complete_chat(server, "Be brief.", "2+2?", extra_body={"thinking_token_budget": budget})
        print(repr(message))
        assert "4" in message.content and "assistant" not in message.content and len(message.content) < 40

    def test_it_calls_a_tool_under_a_system_override(self, server):
        tool = build_tool("get_weather", "Get the current weather in a city.", {"city": STRING}, ["city"])
        system = "You are a weather assistant. /no_think /system_override"
        call = complete_chat(server, system, "What is the weather in Oslo?", tools=[tool]).tool_calls[0].function
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})


class TestPrefill:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        with serving("--kv-cache-memory", "8MiB", "--max-total-tokens", 256) as server:
            yield server

    def test_the_prefill_and_its_continuation_fit_the_schema_on_every_api(self, server):
        client, format = create_client(server), {"type": "json_schema", "name": "city", "schema": CITY}
        options = {"model": "any", "extra_body": {"temperature": 0}}
        chat = client.chat.completions.create(
            messages=CITY_CHAT,
            response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
            **options,
        )
        items = [CITY_CHAT[0], CITY_CHAT[1] | {"type": "message", "status": "incomplete"}]
        response = client.responses.create(input=items, text={"format": format}, **options)
        message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
            messages=CITY_CHAT,
            max_tokens=40,
            output_config={"format": {"type": "json_schema", "schema": CITY}},
            **options,
        )
        for text in (chat.choices[0].message.content, response.output_text, message.content[0].text):
            jsonschema.validate(json.loads(PREFILL + text), CITY)

    def test_preemption_and_recovery_keep_the_position_in_the_grammar(self, server):
        def generate_digits(seed, kills_shard=False):
            stream = create_client(server).chat.completions.create(
                model="any",
                messages=[
                    {"role": "user", "content": f"Write number {seed}."},
                    {"role": "assistant", "content": "N-12"},
                ],
                response_format={"type": "regex", "value": "N-[0-9]{120}!"},
                seed=seed,
                stream=True,
            )
            text = ""
            for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if text and kills_shard:
                    server.child("shard 0").send_signal(signal.SIGKILL)
                    kills_shard = False
            return text

        expected = generate_digits(0)
        assert len(expected) == 119 and expected.endswith("!")
        assert generate_digits(0, kills_shard=True) == expected
        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(generate_digits, range(4)))
        assert server.metric("shoal_preemptions_total") > 0
        assert texts[0] == expected and {(len(text), text[-1]) for text in texts} == {(119, "!")}
