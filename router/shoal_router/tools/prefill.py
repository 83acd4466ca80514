"""Finds the part of a continued assistant message that a reply's grammar and parser must read first."""

import re
from dataclasses import replace

from shoal_router.tools.formats import Tags
from shoal_router.tools.layout import Layout, Thinking
from shoal_router.tools.markup import atoms

# A JSON string, which may be unterminated, or whitespace outside one.
_JSON_STRING_OR_WHITESPACE = re.compile(r'(?s)("(?:[^"\\]|\\.)*+"?)|[ \t\r\n]+')


def add_prefill(layout: Layout, message_text: str) -> Layout:
    """`message_text` is the text of the assistant message that the model continues, if there is one."""
    if not message_text or layout.thinking is not Thinking.OVER or not (layout.format or layout.tools):
        return layout
    answer = _remove_thinking(message_text, layout.markup.thinking)
    calls = layout.markup.calls
    triggers = calls.triggers if layout.tools else ()
    call_start = min((answer.find(tag) for tag in triggers if tag in answer), default=len(answer))
    text, call_text = answer[:call_start], answer[call_start:]
    if layout.must_call:
        # Prose may lead up to a forced call, whose grammar has no rule for it.
        is_bare_call = calls.may_be_bare and text.lstrip().startswith(atoms(calls.first + calls.head)[0])
        text, call_text = ("", answer) if is_bare_call else ("", call_text)
    elif layout.format and call_text and not text.strip():
        text = ""
    elif layout.format:
        text, call_text = _normalize_whitespace(answer) if layout.format.kind == "json" else answer, ""
    return replace(layout, prefill=tuple(piece for piece in [text, *_split_at_tags(call_text, layout)] if piece != ""))


def _remove_thinking(text: str, tags: Tags | None) -> str:
    if tags and text.rfind(tags.open) > text.rfind(tags.close):
        return ""
    if tags and tags.close in text:
        return text.rpartition(tags.close)[2].lstrip("\n")
    return text


def _normalize_whitespace(json_text: str) -> str:
    """The grammar limits whitespace only to keep the model from stalling in it. A client may write any."""

    def shorten_whitespace(match: re.Match[str]) -> str:
        follows_value = match.start() == 0 or json_text[match.start() - 1] in '"]}'
        return match[1] or ("" if follows_value else "\n" if "\n" in match[0] else " ")

    return _JSON_STRING_OR_WHITESPACE.sub(shorten_whitespace, json_text)


def _split_at_tags(call_text: str, layout: Layout) -> list[str | int]:
    """With the id of each tag of a call that is a token."""
    ids = layout.markup.ids
    tags = {atom for text in layout.markup.calls.markup_texts for atom in atoms(text)} & ids.keys()
    pieces = re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", call_text)
    return [ids[piece] if piece in tags else piece for piece in pieces]
