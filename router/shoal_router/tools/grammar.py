"""Writes a Layout as a grammar, in llguidance's Lark.

Its lexer takes the longest match and never goes back. So markup with no token inside is one terminal, and free text is
made to fail exactly where such a terminal is complete.
"""

import re
from contextlib import suppress

from shoal_router.grammar import as_lark
from shoal_router.tools.arguments import Arguments
from shoal_router.tools.formats import IDENTIFIER, NAME, Tags
from shoal_router.tools.json_grammar import write_json_rules
from shoal_router.tools.lark import ANY_TEXT, NO_MATCH, write_literal, write_regex
from shoal_router.tools.layout import Layout, Thinking
from shoal_router.tools.markup import CALL_ID, GAP, MAX_NEWLINES, NEWLINES, atoms
from shoal_router.tools.schema import SchemaExpander, SchemaExpansionError
from shoal_router.tools.tagged_grammar import write_tagged_rules

# Where text is free in any case. Counting spaces would multiply the lexer's work for each tool.
_ANY_SPACE = r"[ \t\n]*"


def reply_grammar(layout: Layout, end_tokens: frozenset[int]) -> str:
    """It starts before the layout's prefill."""
    if layout.format and not layout.has_parts:
        return _write_format_rules(layout, "start")
    return _Writer(layout, end_tokens).grammar()


def arguments_rules(arguments: Arguments, name: str) -> str:
    """Lark rules that define the rule `name`."""
    expander = SchemaExpander(arguments.schema)
    if objects := arguments.find_tagged_objects(expander):
        with suppress(SchemaExpansionError):
            if arguments.is_record:
                return write_tagged_rules(expander, objects, name)
            # Elements may not express all that such a schema allows.
            rules = write_tagged_rules(expander, objects, f"{name}_tags")
            return f"{name}: {name}_tags | {name}_json\n{rules}{write_json_rules(arguments.schema, f'{name}_json')}"
    return write_json_rules(arguments.schema, name)


def _write_format_rules(layout: Layout, name: str) -> str:
    assert layout.format
    if layout.allows_any_key_order and isinstance(layout.format.value, dict):
        return write_json_rules(layout.format.value, name)
    return as_lark(layout.format, name)


class _Writer:
    def __init__(self, layout: Layout, end_tokens: frozenset[int]) -> None:
        self._layout = layout
        self._calls = layout.markup.calls
        self._ids = layout.markup.ids
        self._end_tokens = end_tokens
        self._rules: list[str] = []
        # Terminals that free text may not start with.
        self._reserved: list[str] = []

    def grammar(self) -> str:
        layout = self._layout
        thinking = self._thinking(layout.markup.thinking) if layout.markup.thinking else ""
        replies = self._replies_with_calls() if layout.tools else []
        if layout.has_free_text:
            self._define_text()
            replies.append("text")
        elif layout.format and not layout.must_call:
            self._rules.append(_write_format_rules(layout, "answer"))
            replies.append("answer")
        # llguidance allows only 255 subgrammars after a rule with `max_tokens`. It compiles in order of first mention.
        start = f"{thinking} reply" if layout.max_thinking_tokens is None else f"{NO_MATCH} reply | {thinking} reply"
        return "\n".join([f"start: {start}", f"reply: {' | '.join(replies)}", *self._rules])

    def _thinking(self, tags: Tags) -> str:
        layout = self._layout
        if layout.thinking is Thinking.OVER:
            return ""
        # Free text may start with newlines in any case.
        newlines = "" if layout.has_free_text else write_regex(NEWLINES)
        if tags.close in self._ids:
            options, body, closing = [], ANY_TEXT, f"{self._tag(tags.close)} {newlines}"
        else:
            options, body, closing = ["lazy"], f"{ANY_TEXT} {self._tag(tags.close)}", newlines
        if layout.max_thinking_tokens is None:
            self._rules.append(f"thought{'[lazy]' if options else ''}: {body}")
            # A thought may mention a tag such as <tool_call>. A cap, which counts within one terminal, rules that out.
            mentions = {id for id, token in layout.markup.added_tokens.items() if not token.special}
            mentions -= {*self._end_tokens, self._ids.get(tags.close)}
            thinking = f"{_write_text_with_tokens(ANY_TEXT, mentions)} thought {closing}"
        else:
            cap = f"max_tokens={max(1, layout.max_thinking_tokens)}"
            # At the cap, the lexer keeps only the first of the two terminals. After a tag with no newlines around it,
            # a model that was cut off in the middle of a sentence does not go on to answer.
            after_close = write_regex(rf"\n{{{len(tags.after_close)},{MAX_NEWLINES}}}")
            forced_closing = f"{write_literal(tags.before_close)} {self._tag(tags.close)} {after_close}"
            self._rules += [
                f"thinking: %lark {{\nstart: cut_thought {forced_closing} | thought {closing}",
                f"cut_thought[{cap}]: /(?s:.+)/\nthought[{', '.join([*options, cap])}]: {body}\n}}",
            ]
            thinking = "thinking"
        if layout.thinking is Thinking.BEGUN:
            return thinking
        if tags.open not in self._ids:
            self._reserved.append(self._tag(tags.open))
        return f"({self._tag(tags.open)} {thinking})?"

    def _replies_with_calls(self) -> list[str]:
        layout, calls = self._layout, self._calls
        self._rules += [
            arguments_rules(arguments, f"arguments_{at}") for at, arguments in enumerate(layout.tools.values())
        ]
        # What precedes the name is written once for all tools, which keeps the lexer small.
        pieces = atoms(calls.head)
        at_name = next(at for at, atom in enumerate(pieces) if NAME in atom)
        before_name = " ".join(pieces[:at_name])
        heads = [" ".join(atoms(head)[at_name:]) for head in calls.heads]
        self._rules.append(f"named: {write_regex(GAP)} {self._each_call(heads)}")
        more = f"({self._markup(f'{calls.between} {before_name}')} named)*" if layout.is_parallel else ""
        # Where nothing closes the calls, a newline after one must not commit the model to another.
        self._rules.append(f"rest: {more} {self._markup(calls.last) or write_regex(GAP)}")

        triggered = f"{self._markup(calls.first + before_name)} named rest"
        replies = [f"{self._up_to(trigger, at)} {triggered}" for at, trigger in enumerate(calls.triggers)]
        if not calls.may_be_bare:
            return replies
        if layout.must_call:
            return [*replies, triggered]
        if layout.format:
            return replies if calls.first else replies + self._calls_as_json()
        # Bare JSON may be a plain answer, until it has named a tool.
        head = calls.first + calls.head
        self._reserved.append(self._markup(head, *layout.tools, gap=_ANY_SPACE))
        return [*replies, f"{self._each_call([head], _ANY_SPACE)} rest"]

    def _up_to(self, trigger: str, number: int) -> str:
        if not self._layout.has_free_text:
            return self._tag(trigger)
        if trigger in self._ids:
            return f"text {self._tag(trigger)}"
        self._rules.append(f"up_to_{number}[lazy]: TEXT {self._tag(trigger)}")
        return f"earlier_text up_to_{number}"

    def _each_call(self, heads: list[str], gap: str = GAP) -> str:
        calls = (
            f"{self._markup(head, name, gap=gap)} arguments_{at}"
            for at, name in enumerate(self._layout.tools)
            for head in heads
        )
        tails = (self._markup(tail) or '""' for tail in self._calls.tails)
        return f"({' | '.join(calls)}) ({' | '.join(tails)})"

    def _calls_as_json(self) -> list[str]:
        """A bare call starts as a JSON answer does, so it must be split into the same terminals."""
        for index, (name, arguments) in enumerate(self._layout.tools.items()):
            head = [atom.replace(NAME, name) for atom in atoms(self._calls.head)]
            self._rules.append(write_json_rules(arguments.schema, f"call_{index}", head, atoms(self._calls.tail)))
        return [f"call_{index}" for index in range(len(self._layout.tools))]

    def _define_text(self) -> None:
        """Anything that the model could say with no grammar, short of starting a call or a thought."""
        markup = self._layout.markup
        starters = list(self._calls.triggers) if self._layout.tools else []
        starters += [markup.thinking.open] if markup.thinking else []
        others = markup.added_tokens.keys() - self._end_tokens - {self._ids.get(tag) for tag in starters}
        unreserved = f" & ~(({' | '.join(self._reserved)}) {ANY_TEXT})" if self._reserved else ""
        self._rules.append(f"TEXT: {ANY_TEXT}{unreserved}")
        self._rules.append(f"earlier_text: {_write_text_with_tokens('TEXT', others)}")
        self._rules.append("text: earlier_text TEXT")

    def _tag(self, tag: str) -> str:
        return f"<[{self._ids[tag]}]>" if tag in self._ids else write_literal(tag)

    def _markup(self, text: str, *names: str, gap: str = GAP) -> str:
        """With a gap before each atom but a leading name. Markup with a name has one at its end too, for arguments."""
        items, any_name = [], f"({'|'.join(map(re.escape, names))})"
        pattern = "" if names and NAME in atoms(text)[0] else gap
        for atom in atoms(text):
            if atom in self._ids:
                items += [write_regex(pattern), self._tag(atom)]
                pattern = gap
            else:
                pattern += re.escape(atom).replace(IDENTIFIER, CALL_ID).replace(NAME, any_name) + gap
        pattern = pattern if names else pattern.removesuffix(gap)
        return " ".join([*items, write_regex(pattern)] if pattern else items)


def _write_text_with_tokens(text: str, token_ids: set[int]) -> str:
    """Any number of `text`, each followed by one of the tokens. To llguidance, added tokens are no part of any text."""
    return f"({text} <[{','.join(map(str, sorted(token_ids)))}]>)*" if token_ids else ""
