"""Tool calls in every format: what the grammar allows, and what the parser makes of it."""

import json
import random

import jsonschema
import pytest
from chat_models import END, GET, WEATHER, ask, calls_of

from shoal_proto.errors import InvalidRequestError, ToolError
from shoal_router.request import Finish, Format, Tool
from shoal_router.validation import MAX_TOOLS

TOOLS = [WEATHER, GET]
CALLS = [("get_weather", {"city": "Oslo", "days": [1]}), ("get", {})]
ANSWER = Format("json", {"type": "object", "properties": {"note": {"const": 1}}, "required": ["note"]})
UNIQUE = {"type": "object", "properties": {"ids": {"type": "array", "not": {"maxItems": 0}}}, "required": ["ids"]}


def with_tools(**options):
    return ask(**{"tools": TOOLS, "thinks": False} | options)


def expected_calls(model):
    return CALLS[: 1 if "parameters" in model.family.says else 2]


def outline(reply):
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls], reply.finish


def test_a_familys_own_way_to_call_is_allowed_and_read(model):
    request = with_tools(tool_choice="required")
    assert model.allows(request, model.family.says)
    reply = model.reply(request, model.family.says + END)
    assert (reply.text, calls_of(reply), reply.finish) == ("", expected_calls(model), Finish.TOOL_CALLS)
    assert not model.allows(request, "Hello") and not model.allows(request, "")
    assert not model.allows(request, model.family.says.replace("[1]", "[7]"))


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"format": ANSWER}], ids=range(3))
@pytest.mark.parametrize("family", ["qwen3", "tags as text", "qwen3-coder", "mistral"])
def test_a_newline_after_the_calls_does_not_force_another(model_of, family, options):
    model, request = model_of(family), with_tools(**options)
    assert model.allows(request, model.family.says + "\n")
    reply = model.reply(request, model.family.says + "\n" + END)
    assert (reply.text, calls_of(reply), reply.finish) == ("", CALLS, Finish.TOOL_CALLS)


def test_each_streamed_call_has_its_own_index_and_id_and_its_arguments_come_in_pieces(calling_model):
    reply = calling_model.reply(with_tools(), calling_model.family.says + END)
    pieces = [piece for event in calling_model.events for piece in event.tool_calls]
    firsts = [piece for piece in pieces if piece.id]
    assert [(piece.index, piece.name) for piece in firsts] == list(enumerate(dict(expected_calls(calling_model))))
    assert len({piece.id for piece in firsts}) == len(firsts) < len(pieces) - 2
    for call in reply.tool_calls:
        assert "".join(piece.arguments for piece in pieces if piece.index == call.index) == call.arguments


def test_a_call_cut_anywhere_finishes_as_length(model):
    tokens = model.encode(model.family.says)
    whole = model.reply(with_tools(tool_choice="required"), model.family.says + END).tool_calls
    for cut in range(1, len(tokens) + 1, 2):
        reply = model.reply(with_tools(tool_choice="required"), tokens[:cut])
        assert (reply.finish, reply.text) == (Finish.LENGTH, "")
        assert all(whole[call.index].arguments.startswith(call.arguments) for call in reply.tool_calls)


def test_a_call_that_the_model_abandons_is_not_a_finished_one(model_of):
    model = model_of("qwen3", disable_grammar_support=True)
    assert model.reply(with_tools(), '<tool_call>{"name": "get", "arguments": {"a' + END).finish is Finish.END_TOKEN


@pytest.mark.parametrize(
    "text",
    ["", "Sunny. ", " <tool", '{"name": "Ada", "parameters": {}}', '[{"name": "get_w', "a<|turn|>b", "🐟 {[\n\n"],
)
def test_plain_text_is_free_under_auto(calling_model, text):
    assert calling_model.allows(with_tools(), text)
    reply = calling_model.reply(with_tools(), text + END)
    assert outline(reply) == ("", text.replace("<|turn|>", ""), [], Finish.END_TOKEN)


def test_under_auto_text_may_come_first_and_a_call_once_begun_must_fit(calling_model):
    says = calling_model.family.says
    says = f"<|python_tag|>{says}" if says.startswith("{") else says
    assert calling_model.allows(with_tools(), f"I will look.\n\n{says}")
    reply = calling_model.reply(with_tools(), f"I will look.\n\n{says}{END}")
    assert (reply.text, calls_of(reply)) == ("I will look.", expected_calls(calling_model))
    assert not calling_model.allows(with_tools(), calling_model.family.says.replace("[1]", "[7]"))
    assert not calling_model.allows(with_tools(), says.replace("get_weather", "get_rain"))


def test_the_letters_of_a_tag_are_not_the_tag(model_of):
    model = model_of("qwen3")
    text = '<tool_call>{"name": "get", "arguments": {}}'
    reply = model.reply(with_tools(), model.encode(text[:3]) + model.encode(text[3:] + END))
    assert (reply.text, reply.tool_calls) == (text, ())


def test_a_named_tool_is_called_once_and_parallel_calls_can_be_turned_off(model_of):
    model = model_of("qwen3")
    weather, get = (f"<tool_call>{call}".strip() for call in model.family.says.split("<tool_call>")[1:])
    named, single = with_tools(forced_tool="get"), with_tools(parallel_tool_calls=False)
    assert [model.allows(named, text) for text in (get, weather, get + get)] == [True, False, False]
    assert [model.allows(single, text) for text in (get, weather, get + get)] == [True, True, False]


def test_with_the_choice_none_there_are_no_tools(model):
    request = with_tools(tool_choice="none")
    assert model.prompt(request) == model.prompt(ask(thinks=False))
    assert not model.reply(request, model.family.says + END).tool_calls


def test_with_a_format_the_model_either_calls_or_answers_in_it(calling_model):
    request = with_tools(format=ANSWER)
    assert calling_model.allows(request, calling_model.family.says) and calling_model.allows(request, '{"note": 1}')
    assert not calling_model.allows(request, "Sunny") and not calling_model.allows(request, '{"note": 2}')
    assert not calling_model.allows(request, calling_model.family.says.replace("[1]", "[7]"))
    assert calls_of(calling_model.reply(request, calling_model.family.says + END)) == expected_calls(calling_model)
    assert calling_model.reply(request, '{"note": 1}' + END).text == '{"note": 1}'


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"format": ANSWER}], ids=["required", "format"])
def test_whatever_the_grammar_allows_parses_and_fits_its_schema(model, options):
    if "format" in options and model.family.says.startswith("[{"):
        options = options | {"forced_tool": "get_weather"}
    request, schemas, num_calls = ask(tools=TOOLS, **options), {"get_weather": WEATHER.parameters}, 0
    for seed in range(12):
        reply = model.reply(request, tokens := model.babble(request, seed))
        said = model.reference.decode(tokens)
        if reply.finish is Finish.END_TOKEN:
            assert "format" in options, said
            jsonschema.validate(json.loads(reply.text), ANSWER.value)
        elif reply.finish is Finish.TOOL_CALLS:
            assert not reply.text, said
            for name, arguments in calls_of(reply):
                jsonschema.validate(arguments, schemas.get(name, {"const": {}}))
                num_calls += 1
    assert num_calls


def test_any_split_into_tokens_and_steps_gives_the_same_reply(calling_model):
    model, rng = calling_model, random.Random(0)
    added = model.reference.get_added_vocab()
    noise = ["\n", " ", '"', "\\", "}", "]", "🐟", "<", "so", "<think>", "</think>", "</response>", "\n</parameter>"]
    for _ in range(15):
        text = rng.choice(["", "<think>\nHm.\n</think>\n\n", "Hm</think><response>\nOk.\n"]) + model.family.says
        for _ in range(rng.randrange(3)):
            text = text[: (at := rng.randrange(len(text)))] + rng.choice(noise) + text[at:]
        tokens = model.encode(text + rng.choice([END, ""]))
        pieces = model.reference.convert_ids_to_tokens(tokens)
        letters = [letter for piece in pieces for letter in ([piece] if piece in added else piece)]
        replies = [
            model.reply(ask(tools=TOOLS), ids, rng.choice([1, 3, 1000]))
            for ids in (tokens, model.reference.convert_tokens_to_ids(letters))
        ]
        assert outline(replies[0]) == outline(replies[1]), text


@pytest.mark.parametrize("start", ["", "<think>", '<tool_call>{"name": "get", "arguments": {"a": "'])
@pytest.mark.parametrize("piece", [" ", "\\", "<tool_call>", '<tool_call>{"name": "'])
def test_the_parser_holds_back_little_however_long_the_reply(model_of, start, piece):
    """What it holds is all that it ever reads twice, so this is what keeps its time linear."""
    model = model_of("tags as text")
    model.reply(ask(tools=TOOLS), model.encode(start) + model.encode(piece) * 200)
    sent = [
        event.reasoning + event.text + "".join(call.arguments for call in event.tool_calls) for event in model.events
    ]
    assert len(sent[-1]) < 64


def test_a_stop_string_ends_the_answer_but_not_a_call(model_of):
    model = model_of("qwen3")
    reply = model.reply(with_tools(stop=["Oslo"]), f"Os{model.family.says}{END}")
    assert (reply.text, calls_of(reply)) == ("Os", CALLS)
    reply = model.reply(with_tools(stop=["Oslo"]), f"In Oslo{model.family.says}{END}", tokens_per_step=1000)
    assert (*outline(reply), reply.stop_string) == ("", "In ", [], Finish.STOP_STRING, "Oslo")


def test_tagged_parameters_become_json(model_of):
    model = model_of("qwen3-coder")
    city = 'a "b"\\\n</c>\n'
    says = model.family.says.replace("Oslo", f"{city}\n</parameter>\n<parameter=unit>\ncelsius")
    assert model.allows(with_tools(), says) and not model.allows(with_tools(), says.replace("celsius", "kelvin"))
    assert calls_of(model.reply(with_tools(), says + END))[0][1] == {"city": city, "unit": "celsius", "days": [1]}


@pytest.mark.parametrize(("written", "meant"), [("null", None), ("None", None), ("nullify", "nullify"), ("", "")])
def test_a_tagged_parameter_is_null_only_where_it_may_be(model_of, written, meant):
    model, properties = model_of("qwen3-coder"), {"a": {"type": ["string", "null"]}, "b": {"type": "string"}}
    request = ask(tools=[Tool("f", parameters={"properties": properties})])
    elements = "".join(f"<parameter={key}>\n{written}\n</parameter>\n" for key in properties)
    says = f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"
    assert model.allows(request, says)
    assert calls_of(model.reply(request, says + END)) == [("f", {"a": meant, "b": written})]


def test_a_schema_that_tags_cannot_express_is_written_as_json(model_of):
    model = model_of("qwen3-coder")
    request = ask(tools=[Tool("f", parameters={"anyOf": [{"required": ["a"]}, {"required": ["b"]}]})], forced_tool="f")
    says = '<tool_call>\n<function=f>\n{"b": 1}\n</function>\n</tool_call>'
    assert model.allows(request, says) and calls_of(model.reply(request, says + END)) == [("f", {"b": 1})]


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_hold(model_of):
    model = model_of("qwen3")
    offered = with_tools(tools=[WEATHER, Tool("f", parameters=UNIQUE)])
    says = '<tool_call>{"name": "f", "arguments": {"ids": []}}</tool_call>'
    assert model.allows(offered, says) and not model.allows(offered, says.replace("[]", "1"))
    assert not model.allows(offered, model.family.says.replace("[1]", "[7]"))
    for tool, choice in [(Tool("f", parameters=UNIQUE), "required"), (Tool("f", None, UNIQUE, strict=True), "auto")]:
        with pytest.raises(ToolError, match="tool 'f' cannot be enforced"):
            model.start(ask(tools=[WEATHER, tool], tool_choice=choice))


def test_auto_with_no_known_format_is_refused_until_a_parser_is_named(model_of):
    with pytest.raises(ToolError, match=r"`tool_choice`.*--tool-parser"):
        model_of("plain").start(with_tools())
    model, says = model_of("plain", tool_parser="Hermes"), model_of("qwen3").family.says
    assert "get_weather" in (prompt := model.prompt(with_tools())) and "<tool_call>" in prompt
    assert model.allows(with_tools(), says) and calls_of(model.reply(with_tools(), says + END)) == CALLS


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [GET, GET]}, "tools"),
        ({"tools": [Tool('a"b')]}, "tools"),
        ({"tools": [Tool("")]}, "tools"),
        ({"tools": [Tool("f", parameters={"type": "string"})]}, "tools"),
        ({"forced_tool": "missing"}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused(model_of, options, field):
    with pytest.raises(ToolError) as refusal:
        model_of("qwen3").start(with_tools(**options))
    assert refusal.value.field == field


def test_without_grammars_calls_are_still_read_but_cannot_be_forced(model_of):
    model = model_of("qwen3", disable_grammar_support=True)
    assert not model.start(with_tools()).sequence.grammar
    assert calls_of(model.reply(with_tools(), model.family.says + END)) == CALLS
    assert calls_of(model.reply(with_tools(parallel_tool_calls=False), model.family.says + END)) == CALLS[:1]
    unknown = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'
    assert model.reply(with_tools(), unknown + END).text == unknown
    for request in (with_tools(tool_choice="required"), ask(format=ANSWER), ask(max_thinking_tokens=5)):
        with pytest.raises(InvalidRequestError, match="--disable-grammar-support"):
            model.start(request)


def test_granite_may_spell_its_trigger_and_must_then_give_the_name_first(model_of):
    model = model_of("granite")
    says = model.family.says.replace("<|tool_call|>", "<tool_call>")
    for request in (with_tools(), with_tools(format=ANSWER)):
        assert model.allows(request, says) and calls_of(model.reply(request, says + END)) == CALLS
        assert not model.allows(request, '<tool_call>[{"arguments": {}, "name": "get"}]')
    assert model.allows(with_tools(), f"So.<|turn|> {says}") and not model.allows(with_tools(), "So. <tool_call>[]")
    assert calls_of(model.reply(with_tools(), f"So. {says}{END}")) == CALLS


@pytest.mark.parametrize("family", ["granite", "qwen3-coder"])
def test_the_most_tools_that_a_request_may_have_compile(model_of, family):
    tools = [Tool(f"tool_{number}", None, WEATHER.parameters) for number in range(MAX_TOOLS - 2)]
    model = model_of(family)
    assert model.allows(with_tools(tools=tools + TOOLS, truncate=10), model.family.says)
