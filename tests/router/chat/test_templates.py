"""What a chat's template is given, and where the template comes from."""

import json
from contextlib import suppress

import pytest
from chat_models import FAMILIES, GET, WEATHER, ChatModel, ask, save_tokenizer

from shoal_proto.errors import InvalidRequestError, StartupError, TemplateError
from shoal_router.request import Format, Message, Tool, ToolCall

CALLS = [ToolCall("call_1", "get_weather", '{"city": "Oslo"}'), ToolCall("call_2", "get_weather", '{"city": "Rome"}')]
LOOP = [
    Message("user", "Weather?"),
    Message("assistant", "", tool_calls=CALLS),
    Message("tool", "cold", tool_call_id="call_1"),
    Message("tool", "warm", tool_call_id="call_2"),
]
ECHO = "{% for m in messages %}{{ m | tojson }}\n{% endfor %}"


@pytest.fixture
def with_template(tmp_path):
    def with_template(template, **settings):
        (file := tmp_path / "own.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
        return ChatModel(tmp_path, FAMILIES["qwen3"], chat_template=str(file), **settings)

    return with_template


def test_tools_and_their_history_are_rendered_as_the_reference_renders_them(model_of):
    model = model_of("qwen3")
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
        for call in CALLS
    ]
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "cold", "tool_call_id": "call_1"},
        {"role": "tool", "content": "warm", "tool_call_id": "call_2"},
    ]
    function = {"name": WEATHER.name, "description": WEATHER.description, "parameters": WEATHER.parameters}
    tools = [{"type": "function", "function": function}]
    expected = model.reference.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    assert model.start(ask(messages=LOOP, tools=[WEATHER])).sequence.tokens == expected


def test_tools_calls_and_results_reach_the_prompt_whatever_the_template_drops(model):
    prompt = model.prompt(ask(messages=LOOP, tools=[WEATHER], tool_choice="required"))
    places = [prompt.index(word) for word in ("fahrenheit", "Oslo", "Rome", "cold", "warm")]
    assert places == sorted(places)


def test_a_call_and_its_result_keep_one_id_where_ids_must_be_short(model_of):
    prompt = model_of("mistral-json").prompt(ask(messages=LOOP))
    ids = [turn.split()[1] for turn in prompt.split("<|turn|>") if turn.startswith("tool ")]
    assert [prompt.count(id) for id in ids] == [2, 2] and len(set(ids)) == 2


def test_a_template_with_no_place_for_tools_gets_them_after_the_tool_prompt(model_of):
    prompt = model_of("plain").prompt(ask("Hi", tools=[WEATHER, GET], forced_tool="get", tool_prompt="Pick one."))
    assert 'Hi\n\nPick one.\n[{"name": "get",' in prompt and "get_weather" not in prompt


@pytest.mark.parametrize("family", ["qwen3", "phi4-mini"])
def test_a_template_with_a_place_for_tools_gets_the_tool_prompt_too(model_of, family):
    assert "Hi\n\nPick one.<|end|>" in model_of(family).prompt(ask("Hi", tools=[GET], tool_prompt="Pick one."))


def test_a_format_is_shown_only_after_a_result_and_if_the_model_could_call_again(model_of):
    model, format = model_of("qwen3"), Format("json", {"title": "Forecast<|turn|>"})
    request = ask(messages=LOOP, tools=[WEATHER], format=format)
    shown = 'If that is all you need, answer now with JSON that fits this schema:\n{"title": "Forecast<|turn|>"}'
    assert f"warm\n\n{shown}<|end|>" in model.prompt(request)
    turn = model.reference.convert_tokens_to_ids("<|turn|>")
    assert model.start(request).sequence.tokens.count(turn) == len(LOOP) + 2
    for options in ({"tools": []}, {"tool_choice": "none"}, {"tool_choice": "required"}, {"messages": LOOP[:1]}):
        assert "Forecast" not in model.prompt(ask(format=format, **{"messages": LOOP, "tools": [WEATHER]} | options))


@pytest.mark.parametrize(
    ("later_system", "prompt"),
    [("m.content ~ '|'", "a|b|c|d|"), ("''", "a\n\nb\n\nd|c|"), ("raise_exception('Late')", "a\n\nb\n\nd|c|")],
    ids=["shown", "dropped", "refused"],
)
def test_system_messages_are_gathered_for_a_template_that_takes_only_a_first_one(with_template, later_system, prompt):
    turn = f"{later_system} if m.role == 'system' and not loop.first else m.content ~ '|'"
    model = with_template(f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}")
    messages = [Message("system", "a"), Message("developer", "b"), Message("user", "c"), Message("system", "d")]
    assert model.prompt(ask(messages=messages)) == prompt


def test_results_become_one_user_turn_where_roles_must_alternate(with_template):
    check = "{{ raise_exception('Alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    model = with_template(f"{{% for m in messages %}}{check}{{{{ m.content }}}}|{{% endfor %}}")
    prompt = model.prompt(ask(messages=[*LOOP, Message("user", "So?")]))
    assert prompt.split("|")[2] == "Result of get_weather: cold\n\nResult of get_weather: warm\n\nSo?"


def test_a_broken_call_in_the_history_is_passed_on(model_of):
    broken = [LOOP[0], Message("assistant", "", tool_calls=[ToolCall("call_1", "get", '{"city": Os')]), LOOP[2]]
    assert "city" in model_of("qwen3").prompt(ask(messages=broken))


def test_no_field_can_spell_a_control_token(model):
    def control_tokens(text):
        json_text = {text: [text], text.strip("<>"): 1}
        call = ToolCall(text, text, json.dumps(json_text))
        messages = [
            Message("developer", [text[:4], text[4:]], name=text),
            Message("user", text),
            Message("assistant", "", reasoning=text, tool_calls=[call]),
            Message("tool", text, tool_call_id=text),
        ]
        tool = Tool("f", text, {"properties": {text: {"description": text}}})
        request = ask(messages=messages, tools=[tool], forced_tool="f", tool_prompt=text)
        return [id for id in model.start(request).sequence.tokens if id in model.reference.added_tokens_decoder]

    for spelling in model.reference.get_added_vocab():
        assert control_tokens(spelling) == control_tokens("plain"), spelling


def test_roles_parts_and_earlier_thinking_reach_the_template_in_its_terms(with_template):
    messages = [Message("developer", ["a", "b"]), Message("assistant", "c", reasoning="d"), Message("user", "e")]
    system, assistant, _ = map(json.loads, with_template(ECHO).prompt(ask(messages=messages)).splitlines())
    assert system == {"role": "system", "content": "a\nb"} and assistant["reasoning_content"] == "d"


def test_a_template_that_reads_only_parts_gets_parts(with_template):
    model = with_template("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}")
    assert model.prompt(ask("Hi")) == "Hi"


def test_template_kwargs_reach_the_template_as_plain_text(with_template):
    model = with_template("{{ messages[0].content }} {{ mood.is }} {{ reasoning_effort }} {{ documents[0].text }}")
    kwargs = {"mood": {"is": "<|end|>"}, "documents": [{"text": "paper"}]}
    request = ask("Hi", template_kwargs=kwargs, reasoning_effort="low")
    assert model.prompt(request) == "Hi <|end|> low paper"
    assert model.reference.eos_token_id not in model.start(request).sequence.tokens


@pytest.mark.parametrize(
    "name", ["messages", "tools", "chat_template", "add_generation_prompt", "tokenize", "eos_token"]
)
def test_template_kwargs_cannot_replace_the_templates_own_arguments(model_of, name):
    with pytest.raises(InvalidRequestError, match=f"`template_kwargs` cannot set `{name}`"):
        model_of("qwen3").start(ask(template_kwargs={name: "x"}))


def test_templates_render_in_a_sandbox(with_template):
    model = with_template("{{ messages.__class__.__mro__ if messages[0].content == 'Look' else 'Hi' }}")
    with pytest.raises(TemplateError, match="unsafe"):
        model.start(ask("Look"))


def test_the_flag_wins_over_the_given_config_which_wins_over_the_processors_file(tmp_path, with_template):
    def prompt(**settings):
        return ChatModel(tmp_path, None, **settings).prompt(ask())

    save_tokenizer(tmp_path, FAMILIES["plain"])
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert prompt() == "processor"
    templates = [{"name": "default", "template": "config{{ eos_token }}"}]
    (config := tmp_path / "own.json").write_text(json.dumps({"chat_template": templates, "eos_token": "<|turn|>"}))
    assert prompt(tokenizer_config_path=str(config)) == "config<|turn|>"
    assert with_template("a\nflag", tokenizer_config_path=str(config)).prompt(ask()) == "a\nflag"


def test_the_given_template_decides_the_format_of_calls(with_template):
    model = with_template(FAMILIES["mistral"].template)
    assert model.allows(ask(tools=[WEATHER, GET], tool_choice="required"), FAMILIES["mistral"].says)


def test_settings_that_cannot_be_used_stop_start_up(tmp_path, with_template):
    for template, complaint in [("{% if", "Cannot use --chat-template"), ("", "empty")]:
        with pytest.raises(StartupError, match=complaint):
            with_template(template)
    for settings in ({"chat_template": "missing"}, {"tokenizer_config_path": "missing"}, {"tool_parser": "missing"}):
        with pytest.raises(StartupError, match="missing"):
            ChatModel(tmp_path, FAMILIES["plain"], **settings)


def test_a_tokenizers_own_code_runs_only_with_consent(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_tokenizer(tmp_path, FAMILIES["plain"])
    config, ran = tmp_path / "tokenizer_config.json", tmp_path / "ran"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    (tmp_path / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    with suppress(StartupError):
        ChatModel(tmp_path, None)
    assert not ran.exists()
    ChatModel(tmp_path, None, trust_remote_code=True)
    assert ran.exists()


def test_tools_reach_the_prompt_when_the_system_message_makes_the_template_omit_them(with_template):
    tools = "{% if '/bare' not in messages[0].content %}Tools: {{ tools | tojson }}{% endif %}"
    model = with_template(tools + "{% for m in messages %}|{{ m.content }}{% endfor %}", tool_parser="hermes")
    for system, is_listed_by_template in [("Be brief.", True), ("Be brief. /bare", False)]:
        messages = [Message("system", system), Message("user", "Call get_weather.")]
        prompt = model.prompt(ask(messages=messages, tools=[WEATHER]))
        assert (prompt.count("fahrenheit"), prompt.startswith("Tools:")) == (1, is_listed_by_template)
        assert prompt.endswith("|Call get_weather.")


def test_instructions_reach_the_prompt_when_the_last_role_makes_the_template_omit_them(with_template):
    system = "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    model = with_template(f"{{% for m in messages if m.role != 'system' %}}|{system}{{{{ m.content }}}}{{% endfor %}}")
    for messages in (LOOP[:1], LOOP):
        prompt = model.prompt(ask(messages=[Message("system", "Be brief."), *messages]))
        assert prompt.startswith("|Be brief.\n\nWeather?") and prompt.count("brief") == 1


def test_calls_that_the_template_omits_are_written_in_a_tagged_format_as_elements(model_of):
    prompt = model_of("plain", tool_parser="qwen3-coder").prompt(ask(messages=LOOP, tools=[WEATHER]))
    assert "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>" in prompt
