"""The grammar and the parser start after the final assistant message, which the model continues."""

import json

import pytest
from chat_models import END, FAMILIES, GET, WEATHER, ChatModel, ask, calls_of

from shoal_proto.errors import InvalidRequestError
from shoal_router.prompts import MAX_PREFILL_CHARS
from shoal_router.request import Dialect, Finish, Format, Message

CITY = Format(
    "json",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "rank": {"type": "integer"}},
        "required": ["city", "rank"],
        "additionalProperties": False,
    },
)


def continue_message(prefill, **options):
    return ask(messages=[Message("user", "Hi"), Message("assistant", prefill)], **options)


@pytest.mark.parametrize(
    ("format", "prefill", "valid", "invalid"),
    [
        (CITY, '{"city": "', 'Lima", "rank": 1}', '{"city": "Lima", "rank": 1}'),
        (CITY, "{", '"city": "Lima", "rank": 1}', '"rank": 1, "city": "Lima"}'),
        (CITY, '{"rank": 1', '2, "city": "Lima"}', "2}"),
        (CITY, '\n{\r\n\r\n  "city"  :   "é\\u00e9 \\"  ', '", "rank": 1}', '"}'),
        (CITY, '{"city": "Lima", "rank": 1}\n', "", "}"),
        (Format("regex", r"[A-Z]{2}-\d{3}"), "AB-1", "23", "AB-123"),
        (Format("choice", ["New York", "New Delhi", "Newark"]), "New ", "York", "ark"),
        (Format("grammar", 'start: "(" start ")" | "x"'), "((", "x))", "x"),
        (Format("grammar", 'root ::= "a" root "b" | "c"'), "aac", "bb", "c"),
    ],
)
@pytest.mark.parametrize(("family", "thinking"), [("plain", ""), ("qwen3", "<think>\nHm.\n</think>\n\n")])
def test_the_prefill_and_the_continuation_together_fit_the_format(
    model_of, family, thinking, format, prefill, valid, invalid
):
    model, request = model_of(family), continue_message(thinking + prefill, format=format)
    assert model.allows(request, valid) and not model.allows(request, invalid)
    assert model.reply(request, valid + END).text == valid


def test_a_prefill_that_cannot_start_the_answer_is_refused(model_of):
    dialect = Dialect(field_names={"messages": "input", "format": "text.format"})
    with pytest.raises(InvalidRequestError, match=r"`input` ends with an assistant message.*`text.format`"):
        model_of("plain").start(continue_message("Here it is: ", format=CITY, dialect=dialect))


def test_a_prefill_inside_the_thinking_is_no_part_of_the_answer(model_of):
    request = continue_message("<think>So", format=Format("choice", ["yes"]), max_thinking_tokens=9)
    assert model_of("qwen3").allows(request, " a</think>yes")
    assert model_of("qwen3").allows(
        continue_message("<think>So", format=Format("choice", ["yes"]), thinks=False), "yes"
    )


def test_the_model_sees_trailing_whitespace_that_the_grammar_has_consumed(tmp_path):
    (template := tmp_path / "trim.jinja").write_text("{% for m in messages %}|{{ m.content | trim }}{% endfor %}")
    model = ChatModel(tmp_path, FAMILIES["plain"], chat_template=str(template))
    assert model.prompt(continue_message("New ", format=Format("choice", ["New York"]))) == "|Hi|New "


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"format": CITY}], ids=str)
def test_a_call_that_the_prefill_starts_is_completed_and_returned_whole(calling_model, options):
    model = calling_model
    prefill, _, rest = model.family.says.partition("slo")
    request = continue_message(prefill, tools=[WEATHER, GET], **options)
    assert model.allows(request, "slo" + rest) and not model.allows(request, "slo")
    reply = model.reply(request, "slo" + rest + END)
    assert (reply.text, reply.finish) == ("", Finish.TOOL_CALLS)
    assert calls_of(reply)[0] == ("get_weather", {"city": "Oslo", "days": [1]})


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_prose_may_lead_up_to_a_call(model_of, tool_choice):
    model = model_of("qwen3")
    request = continue_message("I will look. ", tools=[WEATHER, GET], tool_choice=tool_choice)
    assert model.allows(request, model.family.says)
    reply = model.reply(request, model.family.says + END)
    assert (reply.text, len(reply.tool_calls)) == ("", 2)


@pytest.mark.parametrize("prefill", ["It is ", "a <tool", "[", json.dumps({"name": "Ada"})])
def test_no_text_of_the_prefill_is_returned(calling_model, prefill):
    request = continue_message(prefill, tools=[WEATHER])
    assert calling_model.allows(request, "sunny.")
    assert calling_model.reply(request, "sunny." + END).text == "sunny."


def test_a_long_call_in_the_prefill_is_one_call_and_a_longer_prefill_is_refused(model_of):
    model, city = model_of("qwen3"), 'a "b" ' * 2000
    prefill = '<tool_call>{"name": "get_weather", "arguments": {"city": ' + json.dumps(city)
    reply = model.reply(continue_message(prefill, tools=[WEATHER], truncate=16), "}}</tool_call>" + END, 100)
    assert calls_of(reply) == [("get_weather", {"city": city})]
    with pytest.raises(InvalidRequestError, match="must have at most 524,288 characters"):
        model.start(continue_message("a" * (MAX_PREFILL_CHARS + 1), tools=[WEATHER], truncate=16))
