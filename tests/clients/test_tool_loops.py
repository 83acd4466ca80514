"""A call, its result and the answer, on a model that was trained to call tools."""

import asyncio
import json

import agents
import anthropic
import openai
import pytest
from server import serving

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the current temperature in Oslo?"}
DESCRIPTION = "Get the current temperature in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = json.dumps({"city": "Oslo", "temperature_celsius": 17})


@pytest.fixture(scope="module")
def granite():
    with serving("--kv-cache-memory", "256MiB", model=GRANITE) as server:
        yield server


def test_openai(granite):
    client = openai.OpenAI(base_url=f"{granite.url}/v1", api_key="none")
    tool = {"type": "function", "function": {"name": "temperature", "description": DESCRIPTION, "parameters": SCHEMA}}
    options = {"model": GRANITE, "tools": [tool], "temperature": 0, "max_tokens": 80}
    (first,) = client.chat.completions.create(messages=[QUESTION], **options).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "temperature")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    history = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    (last,) = client.chat.completions.create(messages=history, **options).choices
    assert last.finish_reason == "stop" and "17" in last.message.content


def test_anthropic(granite):
    client = anthropic.Anthropic(base_url=granite.url, api_key="none")
    tool = {"name": "temperature", "description": DESCRIPTION, "input_schema": SCHEMA}
    options = {"model": GRANITE, "tools": [tool], "max_tokens": 80, "extra_body": {"temperature": 0}}
    with client.messages.stream(messages=[QUESTION], **options) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "temperature", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = client.messages.create(messages=history, **options)
    assert last.stop_reason == "end_turn" and "17" in last.content[0].text


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk(granite, kind, streams):
    asked = []

    @agents.function_tool(description_override=DESCRIPTION)
    def temperature(city: str) -> str:
        asked.append(city)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="none") as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=80)
            agent = agents.Agent(
                "Forecaster", model=kind(GRANITE, client), tools=[temperature], model_settings=settings
            )
            config = agents.RunConfig(tracing_disabled=True)
            if not streams:
                return await agents.Runner.run(agent, [QUESTION], run_config=config)
            result = agents.Runner.run_streamed(agent, [QUESTION], run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert "17" in asyncio.run(run()).final_output and asked == ["Oslo"]
