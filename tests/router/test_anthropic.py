import shutil

import anthropic
import pytest
from fake_server import FakeServer, reference_tokenizer, tokenizer_folder
from fake_shard import NOT_FINITE
from server import MODEL

from shoal_router.api.anthropic_bodies import MessagesBody
from shoal_router.api.body import parse
from shoal_router.api.route import to_json
from shoal_router.request import Image, Message

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def client(router):
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{router.port}", api_key="none", max_retries=0) as client:
        yield client


def ask(client, streams=False, **options):
    options = {"model": "any", "messages": HELLO, "max_tokens": 6} | options
    if not streams:
        return client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()


def test_a_system_prompt_and_turns_reach_the_shards_and_are_counted(client, admitted):
    options = {"model": "any", "system": [{"type": "text", "text": "Be brief."}], "messages": HELLO * 2}
    ask(client, **options)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello\n\nHello"}]
    expected = reference_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(admitted[0].tokens) == expected
    assert client.messages.count_tokens(**options).input_tokens == len(expected)
    assert [model.id for model in client.models.list()] == [MODEL]


@pytest.mark.parametrize("streams", [False, True])
def test_input_tokens_leave_out_the_cached(client, streams):
    messages = [{"role": "user", "content": f"{streams}: a question that is asked twice. " * 8}]
    total = client.messages.count_tokens(model="any", messages=messages).input_tokens
    _, usage = (ask(client, streams, messages=messages).usage for _ in range(2))
    assert usage.cache_read_input_tokens > usage.input_tokens > 0
    assert (usage.cache_read_input_tokens + usage.input_tokens, usage.output_tokens) == (total, 6)


@pytest.mark.parametrize("streams", [False, True])
def test_the_stop_sequence_is_named_and_an_empty_answer_has_a_block(router, client, streams):
    with router.saying("One two"):
        message = ask(client, streams, stop_sequences=["three", "One"])
    assert (message.stop_reason, message.stop_sequence, message.content[0].text) == ("stop_sequence", "One", "")


def test_a_stop_string_of_the_model_ends_the_turn(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tokenizer_folder()}/{name}", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"stop_strings": " two"}')
    with FakeServer(model_folder=tmp_path) as server, server.saying("One two three"):
        message = server.json("/v1/messages", {"messages": HELLO})
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)
    assert message["content"][0]["text"] == "One"


def test_the_events_come_in_order(router):
    with router.saying("One", 2):
        text = router.fetch("/v1/messages", {"messages": HELLO, "stream": True}).text
    names = [line.removeprefix("event: ") for line in text.splitlines() if line.startswith("event: ")]
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert names == ["message_start", *blocks, "message_delta", "message_stop"]


def test_errors_are_raised_by_the_client(router, client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, streams=True, messages=[{"role": "user", "content": "word " * 2000}])
    with pytest.raises(anthropic.BadRequestError, match="`tools` has 'web_search'"):
        ask(client, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    with router.saying("One", NOT_FINITE), pytest.raises(anthropic.APIStatusError, match="not finite"):
        ask(client, streams=True)


def test_images_documents_and_failed_tools_are_translated():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Tides."}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image], "is_error": True}
    linked = {"type": "image", "source": {"type": "url", "url": "https://site.example/a.png"}}
    body = parse(to_json({"messages": [{"role": "user", "content": [result, document, linked]}]}), MessagesBody)
    assert body.chat().messages == [
        Message("tool", ["Error: ", Image("data:image/png;base64,AAAA")], tool_call_id="a"),
        Message("user", ["Notes\n\nTides.\n", Image("https://site.example/a.png")]),
    ]
