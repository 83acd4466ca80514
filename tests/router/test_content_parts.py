"""Text parts are joined by newlines on every API, unless the chat template iterates over them."""

import pytest
from chat_models import FAMILIES, ChatModel, ask
from fake_server import reference_tokenizer

from shoal import Client
from shoal_router.request import Message, ToolCall

TEXTS = ["Order number 12", "", "34 boxes are missing"]
JOINED = "Order number 12\n34 boxes are missing"
QUESTION = {"role": "user", "content": "Why?"}
# It iterates over the parts of a user message, reads only the first of a system message, and prints any other list.
MIXED_TEMPLATE = """\
{% for m in messages %}<{{ m.role }}>\
{% if m.content is string %}{{ m.content }}\
{% elif m.role == "user" %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}\
{% elif m.role == "system" %}{{ m.content[0].text }}\
{% else %}{{ m.content }}{% endif %}{% endfor %}"""


def make_parts(part_type="text"):
    return [{"type": part_type, "text": text} for text in TEXTS]


def make_cases():
    for role in ("system", "user", "assistant", "tool"):
        yield "chat/completions", {"messages": [{"role": role, "content": make_parts()}, QUESTION]}
    yield "chat/completions", {"messages": [QUESTION, {"role": "assistant", "content": make_parts()}]}
    for item in (
        {"role": "developer", "content": make_parts("input_text")},
        {"role": "user", "content": make_parts("input_text")},
        {"role": "assistant", "content": make_parts("output_text")},
        {"type": "function_call_output", "call_id": "a", "output": make_parts("input_text")},
        {"type": "reasoning", "content": make_parts("reasoning_text")},
    ):
        yield "responses", {"input": [item, QUESTION]}
    yield "messages", {"system": make_parts(), "messages": [QUESTION]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": make_parts()}
    for content in (make_parts(), [result], [result | {"is_error": True}]):
        yield "messages", {"messages": [{"role": "user", "content": content}]}
    thinking = [{"type": "thinking", "thinking": text} for text in TEXTS]
    yield "messages", {"messages": [{"role": "assistant", "content": thinking}, QUESTION]}


def get_last_prompt(server):
    return reference_tokenizer().decode(list(server.model.admissions[-1].tokens))


@pytest.mark.parametrize(("path", "body"), list(make_cases()))
def test_http_apis_join_text_parts_with_a_newline(agent, path, body):
    agent.json(f"/v1/{path}", body | {"max_tokens": 1})
    assert JOINED in get_last_prompt(agent)


def test_grpc_joins_text_parts_with_a_newline(agent):
    with Client(f"http://127.0.0.1:{agent.port}") as client:
        client.chat([{"role": "user", "content": make_parts()}], max_tokens=1)
    assert JOINED in get_last_prompt(agent)


@pytest.fixture(scope="module")
def mixed_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    (directory / "mixed.jinja").write_text(MIXED_TEMPLATE)
    return ChatModel(directory, FAMILIES["qwen3"], chat_template=str(directory / "mixed.jinja"))


def test_a_template_gets_separate_parts_only_for_the_roles_where_it_iterates_over_them(mixed_model):
    messages = [Message(role, TEXTS) for role in ("system", "user", "assistant")]
    messages += [Message("assistant", "", tool_calls=[ToolCall("a", "f", "{}")]), Message("tool", TEXTS)]
    prompt = mixed_model.prompt(ask(messages=messages))
    user_text = mixed_model.reference.apply_chat_template(
        [{"role": "user", "content": make_parts()}], chat_template=MIXED_TEMPLATE, tokenize=False
    )
    assert prompt.startswith(f"<system>{JOINED}{user_text}<assistant>{JOINED}<assistant>")
    assert prompt.endswith(f"<tool>{JOINED}")


@pytest.mark.parametrize("parts", [["<|e", "nd|>"], ["<| ", "\ne", "nd|>"], ["<|end|>", "a"]])
def test_separate_parts_cannot_form_a_control_token(mixed_model, parts):
    tokens = mixed_model.start(ask(messages=[Message("user", parts)])).sequence.tokens
    assert mixed_model.reference.eos_token_id not in tokens
