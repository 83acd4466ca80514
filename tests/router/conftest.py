import pytest
from fake_server import FakeServer

# It shows all that it is given, and has Hermes's form of tool calls and the usual tags for thinking.
AGENT_TEMPLATE = """\
{% if tools %}Tools: {% for tool in tools %}{{ tool.function | tojson }} {% endfor %}\
Call one as <tool_call>{"name": ..., "arguments": ...}</tool_call>.{% endif %}\
{% for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }}|\
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content or "" }}\
{% for call in message.tool_calls or [] %}\
[{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}]\
{% endfor %}<|im_end|>{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant{{ mood }}{{ reasoning_effort }}|\
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def router():
    """Two fake shards, with a context of 1,024 tokens."""
    with FakeServer(shards=[{}, {}], max_total_tokens=1024, payload_limit=1 << 20) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def admitted(router):
    """What the shards are told of each sequence that the test starts."""
    router.model.admissions.clear()
    return router.model.admissions


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """One fake shard, behind a template with tools and thinking, and the default limits."""
    template = tmp_path_factory.mktemp("agent") / "template.jinja"
    template.write_text(AGENT_TEMPLATE)
    with FakeServer(chat_template=str(template), served_model_name="agent") as server:
        yield server
        assert "Traceback" not in server.log
