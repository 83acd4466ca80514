import openai
import pytest
from fake_server import reference_tokenizer
from fake_shard import NOT_FINITE

from shoal_router.api.body import parse
from shoal_router.api.responses_bodies import ResponsesBody
from shoal_router.api.route import to_json
from shoal_router.request import Image


def ask(router, **options):
    return router.openai.responses.create(**{"model": "any", "input": "Hello", "max_output_tokens": 6} | options)


def test_instructions_and_input_reach_the_shards_as_a_chat(router, admitted):
    response = ask(router, instructions="Be brief.", metadata={"a": "b"})
    ask(
        router, instructions="Be brief.", input=[{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    expected = reference_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [list(admission.tokens) for admission in admitted] == [expected, expected]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(expected), 6)
    assert (response.incomplete_details.reason, response.metadata) == ("max_output_tokens", {"a": "b"})


def test_logprobs_cover_the_text_streamed_or_not(router):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "max_output_tokens": 20}
    with router.saying("A fish 🐟", 2):
        (whole,) = ask(router, **options).output[0].content
        events = list(ask(router, stream=True, **options))
    assert b"".join(bytes(entry.bytes) for entry in whole.logprobs).decode() == whole.text == "A fish 🐟"
    streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    assert [entry.logprob for entry in streamed] == [entry.logprob for entry in whole.logprobs]
    assert events[-1].response.output[0].content == [whole]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("truncation", "auto"),
        ("prompt", {"id": "p"}),
        ("tools", [{"type": "web_search"}]),
        ("input", []),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"type": "function_call"}]),
        ("input", [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]),
        ("input", "word " * 2000),
        ("max_output_tokens", 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_honoured_is_refused_by_name(router, field, value):
    with pytest.raises(openai.BadRequestError, match=f"`{field}`") as refused:
        ask(router, stream=True, **{field: value})
    assert refused.value.param == field


def test_a_failure_in_a_stream_is_raised_by_the_client(router):
    with router.saying("One", NOT_FINITE), pytest.raises(openai.APIError, match="not finite"):
        list(ask(router, stream=True))


def test_messages_of_one_turn_do_not_run_together(router, admitted):
    said = [{"role": "assistant", "content": text} for text in ("One.", "", "Two.")]
    ask(router, input=[{"role": "user", "content": "Count."}, {"type": "reasoning", "summary": []}, *said])
    assert "assistant\nOne.\n\nTwo.<|im_end|>" in reference_tokenizer().decode(list(admitted[0].tokens))


def test_images_are_translated():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "auto"}
    parts = [{"type": "input_text", "text": "Look."}, image]
    (chat,) = parse(to_json({"input": [{"role": "user", "content": parts}]}), ResponsesBody).request().prompts
    assert chat.messages[0].content == ["Look.", Image("data:image/png;base64,AA")]
