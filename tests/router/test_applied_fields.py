"""The results of fields that filter the reasoning, return token ids, or edit the history."""

import anthropic
import pytest
from fake_server import reference_tokenizer

from shoal_proto.errors import InvalidRequestError
from shoal_router.api.openai_bodies import CompletionBody
from shoal_router.response_memory import limit_output_lengths

END = 2
QUESTION = {"role": "user", "content": "Why?"}
REASONING, ANSWER = "Secret plan.", " Yes, indeed."
OUTPUT = (f"<think>{REASONING}</think>", ANSWER, END)


def get_last_prompt(server):
    return reference_tokenizer().decode(list(server.model.admissions[-1].tokens))


def post_for_chunks(server, path, body, stream):
    """The chunks of a stream, or the whole response as the only one."""
    return server.events(path, body | {"stream": True})[:-1] if stream else [server.json(path, body)]


def get_choices(chunks, index):
    return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "option", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}, {"thinking": {"display": "omitted"}}]
)
def test_chat_omits_the_reasoning_with_its_logprobs_and_token_ids(agent, option, stream):
    body = {"messages": [QUESTION], "n": 2, "logprobs": True, "return_token_ids": True} | option
    with agent.slowly(0.002), agent.saying(*OUTPUT):
        chunks = post_for_chunks(agent, "/v1/chat/completions", body, stream)
    assert "Secret" not in str(chunks)
    for choices in (get_choices(chunks, index) for index in range(2)):
        assert "".join(choice["delta" if stream else "message"]["content"] for choice in choices) == ANSWER
        token_ids = [token_id for choice in choices for token_id in choice["token_ids"]]
        assert token_ids == [*reference_tokenizer().encode(ANSWER), END]
        assert sum(len(choice["logprobs"]["content"]) for choice in choices) == len(token_ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "option"),
    [
        ("/v1/responses", {"include_reasoning": False, "top_logprobs": 1}),
        ("/v1/responses", {"reasoning": {"exclude": True}}),
        ("/v1/messages", {"include_reasoning": False, "thinking": {"type": "adaptive"}}),
    ],
)
def test_block_apis_omit_the_reasoning(agent, path, option, stream):
    with agent.saying(*OUTPUT):
        text = agent.fetch(path, {"messages": [QUESTION], "input": "Why?", "stream": stream} | option).text
    assert "indeed" in text and "Secret" not in text and "thinking" not in text and "reasoning_text" not in text


@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_returns_to_the_model_through_its_signature(agent, stream):
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{agent.port}", api_key="none")
    options = {"model": "any", "max_tokens": 50, "thinking": {"type": "adaptive", "display": "omitted"}}
    with client, agent.saying(*OUTPUT):
        if stream:
            with client.messages.stream(messages=[QUESTION], **options) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(messages=[QUESTION], **options)
        assert (message.content[0].thinking, message.content[1].text) == ("", ANSWER)
        history = [QUESTION, {"role": "assistant", "content": message.content}, QUESTION]
        client.messages.create(messages=history, **options)
        assert f"<think>{REASONING}</think>{ANSWER}" in get_last_prompt(agent)

        message.content[0].signature += "?"
        with pytest.raises(anthropic.BadRequestError, match="`signature`"):
            client.messages.create(messages=history, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_returns_token_ids(agent, stream):
    body = {"messages": [QUESTION], "n": 2, "return_token_ids": True}
    with agent.saying("🐟", *OUTPUT) as script:
        chunks = post_for_chunks(agent, "/v1/chat/completions", body, stream)
    prompt_token_ids = list(agent.model.admissions[-1].tokens)
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [prompt_token_ids] + [None] * (len(chunks) - 1)
    for index in range(2):
        assert [token_id for choice in get_choices(chunks, index) for token_id in choice["token_ids"]] == script


@pytest.mark.parametrize("stream", [False, True])
def test_completions_return_token_ids_for_each_prompt(agent, stream):
    prompts = [[300, 301], [302]]
    with agent.saying("🐟 swims", END) as script:
        chunks = post_for_chunks(agent, "/v1/completions", {"prompt": prompts, "return_token_ids": True}, stream)
    for index, prompt in enumerate(prompts):
        choices = get_choices(chunks, index)
        assert [choice.get("prompt_token_ids") for choice in choices] == [prompt] + [None] * (len(choices) - 1)
        assert [token_id for choice in choices for token_id in choice["token_ids"]] == script


def test_returned_prompt_token_ids_count_against_the_memory_budget():
    def limit_lengths(return_token_ids):
        body = CompletionBody(prompt="Hi", n=128, max_tokens=1, return_token_ids=return_token_ids)
        return limit_output_lengths(body.request(), [200_000], 262_144)

    assert limit_lengths(False) == [1]
    with pytest.raises(InvalidRequestError, match="`return_token_ids`"):
        limit_lengths(True)


def test_logprobs_label_tokens_by_id(agent):
    options = {"model": "any", "extra_body": {"return_tokens_as_token_ids": True, "request_id": "mine"}}
    with agent.saying(300, 301):
        chat = agent.openai.chat.completions.create(
            messages=[QUESTION], max_tokens=2, logprobs=True, top_logprobs=2, **options
        )
        completion = agent.openai.completions.create(prompt=[7], max_tokens=2, logprobs=2, echo=True, **options)
        response = agent.openai.responses.create(input="Why?", max_output_tokens=2, top_logprobs=2, **options)
    for entries in (chat.choices[0].logprobs.content, response.output[0].content[0].logprobs):
        assert [entry.token for entry in entries] == ["token_id:300", "token_id:301"]
        assert all(other.token.startswith("token_id:") for other in entries[0].top_logprobs)
    assert completion.choices[0].logprobs.tokens == ["token_id:7", "token_id:300", "token_id:301"]
    assert "token_id:300" in completion.choices[0].logprobs.top_logprobs[1]
    assert (chat.id, completion.id, response.id) == ("chatcmpl-mine", "cmpl-mine", "resp_mine")


@pytest.mark.parametrize(
    ("keep", "expected"),
    [("all", "ABCD"), ({"type": "all"}, "ABCD"), (None, "CD"), ({"type": "thinking_turns", "value": 2}, "BCD")],
)
def test_clear_thinking_keeps_the_last_turns_with_their_tool_loops(agent, keep, expected):
    def make_turn(letter, *blocks):
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": f"Plan {letter}"}, *blocks]}

    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    messages = [QUESTION, make_turn("A"), QUESTION, make_turn("B"), QUESTION]
    messages += [make_turn("C", call), result, make_turn("D"), QUESTION]
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    agent.json("/v1/messages", {"messages": messages, "context_management": {"edits": edits}, "max_tokens": 1})
    assert "".join(letter for letter in "ABCD" if f"Plan {letter}" in get_last_prompt(agent)) == expected


def test_reasoning_context_keeps_only_the_current_turn(agent):
    old, new = ({"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]} for text in ("Old", "New"))
    call = {"type": "function_call", "call_id": "a", "name": "f"}
    items = [QUESTION, old, QUESTION, new, call, {"type": "function_call_output", "call_id": "a", "output": "Done"}]
    for context, has_old in (("all_turns", True), ("current_turn", False)):
        agent.json("/v1/responses", {"input": items, "reasoning": {"context": context}, "max_tokens": 1})
        assert ("Old" in get_last_prompt(agent), "New" in get_last_prompt(agent)) == (has_old, True)


def test_system_messages_expire_and_set_the_effort(agent):
    expired, current = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Old", "New"))
    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [QUESTION, expired, {"role": "assistant", "content": "Hm."}, effort, QUESTION, current]
    agent.json("/v1/messages", {"messages": messages, "output_config": {"effort": "high"}, "max_tokens": 1})
    prompt = get_last_prompt(agent)
    assert "Old" not in prompt and "New" in prompt and "assistantlow|" in prompt


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_tokenize_names_the_field_of_a_vllm_request(agent, field):
    assert f"`{field}` is not supported" in agent.json("/tokenize", {field: "Hi"}, 422)["error"]
