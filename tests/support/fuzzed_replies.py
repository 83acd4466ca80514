"""What the fuzzers of a model's output share."""

import tempfile
from functools import cache
from pathlib import Path

from chat_models import FAMILIES, ChatModel

MARKUP_FRAGMENTS = [
    *("\n", "\n\n", " ", " " * 17, '"', "\\", "\\u", "\\ud800", "{", "}", "[", "]", ",", ":", "<", ">"),
    *("<think>", "</think>", "</thi", "[THINK]", "[/THINK]", "<response>", "</response>", "<|turn|>"),
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<function=get>", "</function>", "<parameter=a>\n", "\n</parameter>", '{"name": "get", "arguments": '),
    *("é", "🐟", "\0", "None", "NaN", "1e999", "9" * 5000, "[" * 3000),
]  # fmt: skip
_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def load_model(family, **settings):
    return ChatModel(Path(tempfile.mkdtemp(dir=_DIRECTORY.name)), FAMILIES[family], **settings)


def summarize_events(events):
    """What a client has after reading a choice's events."""
    calls = {}
    for delta in (delta for event in events for delta in event.tool_calls):
        assert (delta.name is None) == (delta.index in calls) and delta.index >= len(calls) - 1
        name, arguments = calls.get(delta.index, (delta.name, ""))
        calls[delta.index] = name, arguments + delta.arguments
    reasoning, text = ("".join(getattr(event, field) for event in events) for field in ("reasoning", "text"))
    # A surrogate could not be sent.
    "".join([reasoning, text, *(arguments for _, arguments in calls.values())]).encode()
    return reasoning, text, list(calls.values()), events[-1].finish, events[-1].stop_string


def check_streaming(rng, model, request, text):
    """Returns the whole reply to `text`, and asserts that other tokens and steps stream the same reply."""
    tokens = model.encode(text)
    reply = model.reply(request, tokens, tokens_per_step=len(tokens))
    added_tokens, pieces = model.reference.added_tokens_encoder, []
    for piece in model.reference.convert_ids_to_tokens(tokens):
        pieces += [piece] if piece in added_tokens or rng.random() < 0.5 else piece
    model.reply(request, model.reference.convert_tokens_to_ids(pieces), tokens_per_step=rng.choice([1, 1, 2, 7]))
    assert summarize_events(model.events) == summarize_events([reply]), text
    return reply
