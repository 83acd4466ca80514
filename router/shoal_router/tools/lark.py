"""Spells strings and patterns as terminals of llguidance's Lark."""

import json

from llguidance import regex_to_lark

ANY_TEXT = "/(?s:.*)/"
# What follows it in a rule is compiled, but never matched.
NO_MATCH = r"/[^\s\S]/"


def write_regex(pattern: str) -> str:
    return "/" + regex_to_lark(pattern.replace("\\\n", r"\n"), "") + "/"


def write_literal(text: str) -> str:
    # JSON allows DEL unescaped, but Lark's lexer does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
