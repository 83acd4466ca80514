"""Splits a reply, as it streams, into thinking, the answer and tool calls."""

import json
import secrets
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from operator import attrgetter

import regex
from msgspec.structs import replace

from shoal_router.request import Token, ToolDelta
from shoal_router.tools.formats import IDENTIFIER, NAME, PARAMETER_CLOSE, PARAMETER_OPEN
from shoal_router.tools.layout import Layout, Thinking
from shoal_router.tools.markup import CALL_ID, GAP, NEWLINES, PARAMETER_KEY, WORD, Markup, atoms
from shoal_router.tools.scanner import Scanner, Waiting
from shoal_router.tools.schema import Branch, SchemaExpander
from shoal_router.tools.tagged_values import CONSTANTS, convert_to_json, expand_parameter

# Decoded text never holds a surrogate. So those stand for the reply's end, and for each tag that is a token.
_END = "\ud800"
_NEVER = "(?!)"
_PREFILL_CHUNK_CHARS = 256
_GAP = regex.compile(GAP)
_NEWLINES = regex.compile(NEWLINES)
_JSON_MARK = regex.compile(r'["{}\[\]]')
_STRING_MARK = regex.compile(r'(?s)\\.|"')
_PARAMETER_OPEN = regex.compile(GAP + PARAMETER_OPEN.format(f"({PARAMETER_KEY})"))
_PARAMETER_CLOSE = regex.compile(PARAMETER_CLOSE)
_OBJECT_START = regex.compile(GAP + r"\{")
_NON_STRING_START = regex.compile(rf"[-0-9\[{{]|(?:{'|'.join(CONSTANTS)}){PARAMETER_CLOSE}")


class _Patterns:
    def __init__(self, markup: Markup) -> None:
        self.letters = {id: chr(ord(_END) + number) for number, id in enumerate(markup.ids.values(), 1)}
        tokens = {letter: markup.added_tokens[id] for id, letter in self.letters.items()}
        # A tag that turns out to be no markup is shown as any other token is.
        self.spellings = str.maketrans(
            {_END: ""} | {letter: "" if token.special else token.content for letter, token in tokens.items()}
        )
        self._letter_of_tag = {token.content: letter for letter, token in tokens.items()}

        calls, thinking, answer = markup.calls, markup.thinking, markup.answer
        self.thinking_open = regex.compile(self._pattern(thinking.open) if thinking else _NEVER)
        self.thinking_close = regex.compile(self._pattern(thinking.close) if thinking else _NEVER)
        self.answer_open = regex.compile(self._pattern(answer.open) if answer else _NEVER)
        answer_close = self._pattern(answer.close) if answer else _NEVER

        head = f"(?:{'|'.join(map(self._pattern, calls.heads))})" + ("" if calls.tags_arguments else rf"(?={GAP}\{{)")
        first = self._pattern(calls.first) + head
        trigger = f"(?:{'|'.join(map(self._pattern, calls.triggers)) or _NEVER})"
        self.opening_call = regex.compile(f"{trigger}?{first}" if calls.may_be_bare else trigger + first)
        self.call_close = regex.compile(self._pattern(calls.tail))
        self.next_call = regex.compile(self._pattern(calls.between) + head if calls.between else _NEVER)
        self.text_close = regex.compile(f"{answer_close}|{trigger}{first}")
        self.answer_close = regex.compile(answer_close)

    def _pattern(self, text: str) -> str:
        escaped = (self._letter_of_tag.get(atom) or regex.escape(atom) for atom in atoms(text))
        return "".join(GAP + atom.replace(IDENTIFIER, CALL_ID).replace(NAME, f"(?P<name>{WORD})") for atom in escaped)


_patterns_of = cache(_Patterns)


class ReplyParser:
    """What it has found gathers in `reasoning`, `text` and `calls`, for the caller to empty."""

    def __init__(self, layout: Layout) -> None:
        self.reasoning = self.text = ""
        self.calls: list[ToolDelta] = []
        self.is_thinking = layout.thinking is Thinking.BEGUN
        self._num_begun = self._num_ended = 0
        self._layout = layout
        self._patterns = _patterns_of(layout.markup)
        self._scanner = Scanner()
        # By the name of a tool whose arguments have been read as elements.
        self._tagged_schemas: dict[str, tuple[SchemaExpander, list[Branch]]] = {}
        self._steps = self._read_reply()
        # Characters of the prefill that the scanner holds. If they turn out to be text, the client has them already.
        self._held_prefill_length = 0
        if layout.prefill:
            self._read_prefill()

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._num_begun == self._num_ended

    def feed(self, token: Token) -> None:
        self._scanner.unread += self._patterns.letters.get(token.id) or ("" if token.special else token.text)
        next(self._steps)

    def finish(self) -> None:
        """Lets go of text that was held back for markup that never came."""
        if self._num_begun == self._num_ended:
            self._scanner.unread += _END
            next(self._steps)

    def _read_prefill(self) -> None:
        """A call that the prefill starts is reported whole."""
        letters = self._patterns.letters
        text = "".join(letters[piece] if isinstance(piece, int) else piece for piece in self._layout.prefill)
        deltas = []
        # The scanner copies what is unread at each match, so one piece would take quadratic time.
        for start in range(0, len(text), _PREFILL_CHUNK_CHARS):
            self._scanner.unread += text[start : start + _PREFILL_CHUNK_CHARS]
            next(self._steps)
            deltas += self.calls
            self.text, self.calls = "", []
        self.calls, self._held_prefill_length = merge_tool_deltas(deltas), len(self._scanner.unread)

    def _read_reply(self) -> Waiting[None]:
        scanner, patterns, layout = self._scanner, self._patterns, self._layout
        if layout.thinking is Thinking.POSSIBLE:
            self.is_thinking = bool((yield from scanner.take(patterns.thinking_open)))
        if self.is_thinking:
            yield from scanner.take(_NEWLINES)
            yield from scanner.until(patterns.thinking_close, self._add_reasoning)
            self.is_thinking = False
            yield from scanner.take(_NEWLINES)

        name = yield from self._read_answer()
        while True:
            if name in layout.tools:
                yield from self._read_call(name)
            if not layout.is_parallel:
                yield from scanner.rest(_drop)
            name = (yield from scanner.until(patterns.next_call, _drop))["name"]

    def _read_answer(self) -> Waiting[str]:
        """Up to the first call, whose name it returns."""
        scanner, patterns, layout = self._scanner, self._patterns, self._layout
        if layout.tools and (call := (yield from scanner.peek(patterns.opening_call))) and call["name"] in layout.tools:
            scanner.unread = scanner.unread[call.end() :]
            return call["name"]
        if not layout.has_free_text or not (layout.tools or layout.markup.answer):
            # A forced call gets here only if it was cut before its arguments.
            yield from scanner.rest(_drop if layout.must_call else self._add_text)

        if (yield from scanner.take(patterns.answer_open)):
            yield from scanner.take(_NEWLINES)
        while True:
            match = yield from scanner.until(
                patterns.text_close if layout.tools else patterns.answer_close, self._add_text
            )
            if (name := match.groupdict().get("name")) is None:
                yield from scanner.take(_NEWLINES)
            elif name in layout.tools:
                return name
            else:
                self._add_text(match[0])

    def _read_call(self, name: str) -> Waiting[None]:
        self.calls.append(ToolDelta(self._num_begun, "", f"call_{secrets.token_hex(12)}", name))
        self._num_begun += 1
        is_json = not self._layout.tools[name].prefers_tags or (yield from self._scanner.peek(_OBJECT_START))
        yield from self._read_json() if is_json else self._read_parameters(name)
        self._num_ended += 1

    def _read_json(self) -> Waiting[None]:
        yield from self._scanner.take(_GAP)
        depth, is_in_string = 0, False
        while True:
            mark = (yield from self._scanner.until(_STRING_MARK if is_in_string else _JSON_MARK, self._add_json))[0]
            self._add_json(mark)
            is_in_string ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if depth <= 0:
                return

    def _read_parameters(self, name: str) -> Waiting[None]:
        if name not in self._tagged_schemas:
            expander = SchemaExpander((arguments := self._layout.tools[name]).schema)
            self._tagged_schemas[name] = expander, arguments.find_tagged_objects(expander)
        scanner, separator, (expander, objects) = self._scanner, "", self._tagged_schemas[name]
        self._add_json("{")
        # The grammar has a gap after the name, and another before each element.
        yield from scanner.take(_GAP)
        while match := (yield from scanner.take(_PARAMETER_OPEN)):
            key = self._spell(match[1])
            self._add_json(f"{separator}{_quote(key)}: ")
            separator, branches = ", ", expand_parameter(expander, objects, key)
            types = {name for branch in branches for name in branch.types}
            if types == {"string"} or ("string" in types and not (yield from scanner.peek(_NON_STRING_START))):
                self._add_json('"')
                yield from scanner.until(_PARAMETER_CLOSE, lambda text: self._add_json(_quote(self._spell(text))[1:-1]))
                self._add_json('"')
            else:
                pieces: list[str] = []
                yield from scanner.until(_PARAMETER_CLOSE, pieces.append)
                self._add_json(convert_to_json(expander, branches, self._spell("".join(pieces))))
        # Closed only by the model, so that arguments that were cut short never look whole.
        yield from scanner.until(self._patterns.call_close, _drop)
        self._add_json("}")

    def _add_reasoning(self, text: str) -> None:
        self.reasoning += self._spell(text)

    def _add_text(self, text: str) -> None:
        self.text += self._spell(text[self._held_prefill_length :])
        self._held_prefill_length = max(0, self._held_prefill_length - len(text))

    def _add_json(self, text: str) -> None:
        if not (text := self._spell(text)):
            return
        if not self.calls:
            self.calls.append(ToolDelta(self._num_ended, ""))
        self.calls[-1].arguments += text

    def _spell(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._patterns.spellings)


def merge_tool_deltas(deltas: Iterable[ToolDelta]) -> list[ToolDelta]:
    """One for each call."""
    calls = (list(call) for _, call in groupby(deltas, attrgetter("index")))
    return [replace(call[0], arguments="".join(delta.arguments for delta in call)) for call in calls]


def _drop(text: str) -> None:
    pass


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
