"""Tools, thinking and structured output mean the same through OpenAI's chat, Responses and Anthropic's messages."""

import base64
import io
import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest
from fake_server import FakeServer, reference_tokenizer
from huggingface_hub import snapshot_download
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import BaseModel, TypeAdapter

END = 2
QUESTION = {"role": "user", "content": "Is it warm?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
CLOCK = {"name": "clock", "description": "Tells the time.", "parameters": SCHEMA}
THOUGHT = "<think>Two cities.</think>"
OSLO, LIMA = {"city": "Oslo"}, {"city": "Líma 🐟"}


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


CALLS = call_text("weather", OSLO) + "\n" + call_text("clock", LIMA)


@dataclass
class Turn:
    reasoning: str
    text: str
    # The name and the arguments of each.
    calls: list
    is_cut: bool
    ids: list = field(compare=False, default_factory=list)
    # What the client sends back as this turn.
    history: list = field(compare=False, default_factory=list)


def loads(arguments, is_cut):
    return None if is_cut else json.loads(arguments)


class Chat:
    def __init__(self, server, streams):
        self.client, self.streams = server.openai.chat.completions, streams

    def ask(self, messages, tools=(WEATHER, CLOCK), choice="auto", max_tokens=200):
        if choice not in ("auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        options = {"model": "any", "messages": messages, "max_completion_tokens": max_tokens, "tool_choice": choice}
        options["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if self.streams:
            with self.client.stream(**options) as stream:
                (choice,) = stream.until_done().current_completion_snapshot.choices
        else:
            (choice,) = ChatCompletion.model_validate_json(self.client.with_raw_response.create(**options).text).choices
        message, calls, is_cut = choice.message, choice.message.tool_calls or [], choice.finish_reason == "length"
        assert is_cut or choice.finish_reason == ("tool_calls" if calls else "stop")
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, loads(call.function.arguments, is_cut)) for call in calls],
            is_cut,
            [call.id for call in calls],
            [message.model_dump()],
        )

    def results(self, texts):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in texts.items()]


class Responses:
    def __init__(self, server, streams):
        self.client, self.streams = server.openai.responses, streams

    def ask(self, messages, tools=(WEATHER, CLOCK), choice="auto", max_tokens=200):
        if choice not in ("auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        options = {"model": "any", "input": messages, "max_output_tokens": max_tokens, "tool_choice": choice}
        options["tools"] = [{"type": "function", **tool} for tool in tools]
        if self.streams:
            response = self._join(list(self.client.create(stream=True, **options)))
        else:
            response = Response.model_validate_json(self.client.with_raw_response.create(**options).text)
        calls, is_cut = (
            [item for item in response.output if item.type == "function_call"],
            bool(response.incomplete_details),
        )
        assert response.status == response.output[-1].status == ("incomplete" if is_cut else "completed")
        return Turn(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, loads(call.arguments, is_cut)) for call in calls],
            is_cut,
            [call.call_id for call in calls],
            [item.model_dump() for item in response.output],
        )

    def _join(self, events):
        TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return response

    def results(self, texts):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in texts.items()]


class Messages:
    def __init__(self, server, streams):
        self.client, self.streams = anthropic_client(server).messages, streams

    def ask(self, messages, tools=(WEATHER, CLOCK), choice="auto", max_tokens=200):
        kinds = {"auto": "auto", "none": "none", "required": "any"}
        options = {"model": "any", "messages": messages, "max_tokens": max_tokens, "thinking": {"type": "adaptive"}}
        options["tool_choice"] = {"type": kinds[choice]} if choice in kinds else {"type": "tool", "name": choice}
        options["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ]
        if self.streams:
            with self.client.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = self.client.create(**options)
            anthropic.types.Message.model_validate(message.to_dict())
        calls, is_cut = (
            [block for block in message.content if block.type == "tool_use"],
            message.stop_reason == "max_tokens",
        )
        assert is_cut or message.stop_reason == ("tool_use" if calls else "end_turn")
        return Turn(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, None if is_cut else call.input) for call in calls],
            is_cut,
            [call.id for call in calls],
            [{"role": "assistant", "content": message.content}],
        )

    def results(self, texts):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in texts.items()]
        return [{"role": "user", "content": blocks}]


def anthropic_client(server):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="none", max_retries=0)


def last_prompt(server):
    return reference_tokenizer().decode(list(server.model.admissions[-1].tokens))


@pytest.fixture(scope="module", params=[(api, streams) for api in (Chat, Responses, Messages) for streams in (0, 1)])
def api(request, agent):
    kind, streams = request.param
    return kind(agent, streams)


def test_a_turn_of_thinking_text_and_calls_comes_apart_and_goes_back_whole(agent, api):
    with agent.saying(THOUGHT + "Let me look." + CALLS, END):
        turn = api.ask([QUESTION])
    assert turn == Turn("Two cities.", "Let me look.", [("weather", OSLO), ("clock", LIMA)], is_cut=False)
    assert "Tells the weather." in last_prompt(agent) and "Tells the time." in last_prompt(agent)

    first, second = turn.ids
    assert first != second
    with agent.saying("Yes.", END):
        answer = api.ask([QUESTION, *turn.history, *api.results({first: "Sunny", second: "Noon"})])
    assert answer == Turn("", "Yes.", [], is_cut=False)
    assert last_prompt(agent).endswith(
        f"|Is it warm?<|im_end|><|im_start|>assistant |{THOUGHT}Let me look."
        f'[{first} weather {{"city": "Oslo"}}][{second} clock {{"city": "Líma 🐟"}}]<|im_end|>'
        f"<|im_start|>tool {first}|Sunny<|im_end|><|im_start|>tool {second}|Noon<|im_end|><|im_start|>assistant|"
    )


def test_a_call_cut_by_the_token_limit_is_not_reported_as_complete(agent, api):
    with agent.saying(call_text("weather", {"city": "a long name " * 20}), END):
        assert api.ask([QUESTION], max_tokens=40) == Turn("", "", [("weather", None)], is_cut=True)


def test_the_choice_among_tools_reaches_the_grammar(agent, api):
    with agent.saying(call_text("clock", OSLO), END):
        for choice, names in [("required", {"weather", "clock"}), ("clock", {"clock"})]:
            assert api.ask([QUESTION], choice=choice).calls == [("clock", OSLO)]
            assert {name for name in ("weather", "clock") if name in agent.model.admissions[-1].grammar} == names
    with agent.saying("No.", END):
        assert api.ask([QUESTION], choice="none").text == "No."
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="tool_choice"):
        api.ask([QUESTION], choice="missing")


def test_functions_are_answered_in_their_own_older_form(agent):
    options = {"model": "any", "functions": [WEATHER], "function_call": {"name": "weather"}}
    with agent.saying(call_text("weather", OSLO), END):
        (choice,) = agent.openai.chat.completions.create(messages=[QUESTION], **options).choices
        history = [QUESTION, choice.message, {"role": "function", "name": "weather", "content": "Sunny"}]
        agent.openai.chat.completions.create(messages=history, **options)
    assert (choice.finish_reason, json.loads(choice.message.function_call.arguments)) == ("function_call", OSLO)
    assert "tool weather|Sunny" in last_prompt(agent)


@pytest.mark.parametrize(
    "choice",
    [
        "clock",
        {"function": {"name": "clock"}},
        {"type": "function", "function": CLOCK},
        {"allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}},
    ],
)
def test_other_forms_of_naming_a_tool(agent, choice):
    tools = [{"function": WEATHER}, {"function": {"name": "clock", "arguments": SCHEMA}}]
    agent.json("/v1/chat/completions", {"messages": [QUESTION], "tools": tools, "tool_choice": choice, "max_tokens": 1})
    grammar = agent.model.admissions[-1].grammar
    assert "clock" in grammar and "city" in grammar and "weather" not in grammar


@pytest.mark.parametrize(
    ("path", "options", "ending"),
    [
        ("chat/completions", {}, "|"),
        ("chat/completions", {"reasoning_effort": "low"}, "low|"),
        ("chat/completions", {"reasoning_effort": "none"}, "</think>"),
        ("chat/completions", {"thinking": {"type": "disabled"}}, "</think>"),
        ("chat/completions", {"enable_thinking": False}, "</think>"),
        ("chat/completions", {"chat_template_kwargs": {"mood": "Glad"}}, "Glad|"),
        ("responses", {"reasoning": {"effort": "high", "summary": "auto"}}, "high|"),
        ("messages", {}, "</think>"),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 9}, "output_config": {"effort": "low"}}, "low|"),
    ],
)
def test_options_for_thinking_reach_the_template(agent, path, options, ending):
    with agent.saying(END):
        agent.json(f"/v1/{path}", {"messages": [QUESTION], "input": [QUESTION]} | options)
    assert last_prompt(agent).endswith(ending)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("chat/completions", {"thinking_token_budget": 77}),
        ("chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 77}}),
        ("responses", {"reasoning": {"max_tokens": 77}}),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 77}}),
    ],
)
def test_a_cap_on_thinking_reaches_the_shards(agent, path, options):
    with agent.saying(END):
        agent.json(f"/v1/{path}", {"messages": [QUESTION], "input": [QUESTION]} | options)
    assert "77" in str(agent.model.admissions[-1].grammar)


@pytest.mark.parametrize(
    ("path", "options", "last", "is_continued"),
    [
        ("chat/completions", {}, {}, True),
        ("chat/completions", {"add_generation_prompt": True}, {}, False),
        ("chat/completions", {"continue_final_message": False}, {}, False),
        ("messages", {"thinking": {"type": "adaptive"}}, {}, True),
        ("responses", {}, {}, False),
        ("responses", {}, {"status": "completed"}, False),
        ("responses", {}, {"status": "incomplete"}, True),
    ],
)
def test_a_last_message_from_the_assistant_is_continued_or_answered(agent, path, options, last, is_continued):
    messages = [QUESTION, {"role": "assistant", "content": "It is"} | last]
    with agent.saying(END):
        agent.json(f"/v1/{path}", {"messages": messages, "input": messages} | options)
    assert last_prompt(agent).endswith("It is" if is_continued else "It is<|im_end|><|im_start|>assistant|")


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_every_api_takes_the_shared_names_of_the_limits(agent, path):
    for limit in ({"max_tokens": 2}, {"stop": " three"}):
        with agent.saying("One two three four", END):
            text = agent.fetch(f"/v1/{path}", {"messages": [QUESTION], "input": [QUESTION]} | limit).text
        assert '"One two"' in text


def test_counting_tokens_covers_a_format_and_examples_that_the_model_is_shown(agent):
    format = {"type": "json_schema", "schema": {"title": "Forecast"}}
    tool = {"name": "weather", "input_schema": SCHEMA, "input_examples": [OSLO]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Sunny"}]}
    body = {"messages": [result], "tools": [tool], "output_config": {"format": format}, "max_tokens": 1}
    agent.json("/v1/messages", body)
    assert "Forecast" in last_prompt(agent) and "Oslo" in last_prompt(agent)
    assert agent.json("/v1/messages/count_tokens", body)["input_tokens"] == len(agent.model.admissions[-1].tokens)


@pytest.mark.parametrize(
    ("path", "part", "field"),
    [
        ("chat/completions", {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}, "detail"),
        ("responses", {"type": "input_image", "image_url": "data:,", "detail": "low"}, "detail"),
        (
            "messages",
            {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}},
            "citations",
        ),
    ],
)
def test_a_parts_field_that_cannot_be_honoured_is_refused_by_name(agent, path, part, field):
    messages = [{"role": "user", "content": [part]}]
    assert f"`{field}`" in agent.json(f"/v1/{path}", {"messages": messages, "input": messages}, 400)["error"]["message"]


def test_usage_tells_the_tokens_spent_thinking(agent):
    with agent.saying(THOUGHT + "Yes.", END):
        chat = agent.openai.chat.completions.create(model="any", messages=[QUESTION])
        response = agent.openai.responses.create(model="any", input=[QUESTION])
    count = chat.usage.completion_tokens_details.reasoning_tokens
    assert 0 < count == response.usage.output_tokens_details.reasoning_tokens < chat.usage.completion_tokens
    assert chat.model == response.model == agent.openai.models.list().data[0].id == "agent"


@pytest.mark.parametrize("streams", [False, True])
def test_the_logprobs_of_a_responses_text_leave_out_the_thinking(agent, streams):
    options = {"model": "any", "input": [QUESTION], "include": ["message.output_text.logprobs"], "stream": streams}
    with agent.saying(THOUGHT, "Yes, it is.", END):
        reply = agent.openai.responses.create(**options)
        (text,) = (list(reply)[-1].response if streams else reply).output[-1].content
    assert "".join(entry.token for entry in text.logprobs) == text.text == "Yes, it is."


class Place(BaseModel):
    city: str


def test_clients_parse_into_a_pydantic_model(router, admitted):
    with router.saying(json.dumps(OSLO), END):
        chat = router.openai.chat.completions.parse(model="any", messages=[QUESTION], response_format=Place)
        response = router.openai.responses.parse(model="any", input="Where?", text_format=Place)
        with router.openai.responses.stream(model="any", input="Where?", text_format=Place) as stream:
            streamed = stream.get_final_response()
        messages = anthropic_client(router).messages
        message = messages.parse(model="any", messages=[QUESTION], max_tokens=50, output_format=Place)
    parsed = [chat.choices[0].message.parsed, response.output_parsed, streamed.output_parsed, message.parsed_output]
    assert parsed == [Place(city="Oslo")] * 4
    assert all("city" in admission.grammar for admission in admitted)


def test_what_agent_frameworks_send_as_a_matter_of_course_is_accepted(router):
    cached = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    usual = {"store": True, "metadata": {"user_id": "u"}, "service_tier": "auto", "prompt_cache_key": "k", "seed": 1}
    usual |= {"max_tokens": 2, "max_output_tokens": 2, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    usual |= {"reasoning_effort": "high", "reasoning": {"effort": "high"}, "parallel_tool_calls": True, "tools": []}
    usual |= {"verbosity": "low", "text": {"verbosity": "low"}}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [cached]}]
    router.json("/v1/chat/completions", usual | {"messages": messages, "modalities": ["text"]})
    include = ["reasoning.encrypted_content"]
    router.json("/v1/responses", usual | {"input": messages, "include": include, "truncation": "disabled"})
    router.json("/v1/messages?beta=true", usual | {"messages": messages[1:], "system": [cached]})


@pytest.mark.slow
def test_an_image_is_the_same_prompt_on_every_api():
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file.getvalue()).decode()}
    url = f"data:image/png;base64,{source['data']}"

    def asking(image):
        return [{"role": "user", "content": [image, {"type": "text", "text": "What colour is it?"}]}]

    folder = snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*config.json", "*token*.json", "chat*"]
    )
    with FakeServer(model_folder=folder) as server, server.saying(49279):
        server.openai.chat.completions.create(
            model="any", messages=asking({"type": "image_url", "image_url": {"url": url}})
        )
        server.openai.responses.create(model="any", input=asking({"type": "input_image", "image_url": url}))
        messages, options = (
            anthropic_client(server).messages,
            {"model": "any", "messages": asking({"type": "image", "source": source})},
        )
        messages.create(max_tokens=1, **options)
        first, *others = (
            (list(each.tokens), [image.digest for image in each.images]) for each in server.model.admissions
        )
        assert len(first[1]) == 1 and others == [first] * 2
        assert messages.count_tokens(**options).input_tokens == len(first[0])
        assert "/v1/chat/completions" in server.json("/generate", {"inputs": f"![]({url})What is it?"}, 422)["error"]
