"""Writes each kind of Format as an llguidance grammar, and refuses grammars that do not compile."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from shoal_proto.errors import InvalidRequestError
from shoal_proto.grammar import GrammarCompiler
from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.request import Format
from shoal_router.schema_numbers import round_schema_numbers

# Room for indentation. With no bound, a model that is denied what it wants to say fills its output with spaces.
JSON_WHITESPACE = r"[ ]|\n[ \t]{0,32}"
_MAX_ERROR_CHARS = 500
_SCHEMA_ERROR = re.compile(r"failed to compile JSON schema: (.*?)(\n *\d+ \| |$)", re.DOTALL)
_LARK_START = re.compile(r"^[ \t]*[?!]?start\b[^:\n]*:(?!:=)", re.MULTILINE)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._compiler = GrammarCompiler(vocabulary)
        self._compile = lru_cache(1)(self._compiler.matcher)
        self.end_tokens = self._compiler.end_tokens

    def check(self, grammar: str, field: str) -> LLMatcher:
        """Returns a matcher at the grammar's start. It can crash the process, so call it only in a grammar worker."""
        if fault := self._compiler.fault:
            raise InvalidRequestError(f"`{field}` cannot be used with this model's tokenizer: {fault}", field)
        matcher = self._compile(grammar)
        if matcher.is_error():
            raise InvalidRequestError(f"`{field}` does not compile: {_describe_error(matcher.get_error())}", field)
        return matcher.deep_copy()


def _describe_error(error: str) -> str:
    """Omits llguidance's internals, and its excerpt of a grammar that was generated from a schema."""
    if error.startswith("NoExtension"):
        return "no text matches it, as with a rule or `$ref` that refers only to itself."
    if schema_error := _SCHEMA_ERROR.search(error):
        error = schema_error[1]
    return error.removesuffix("\n<non-verbose/>")[:_MAX_ERROR_CHARS]


def grammar_of(format: Format) -> str:
    return as_lark(format, "start")


def as_lark(format: Format, name: str) -> str:
    """Lark rules that define the rule `name`."""
    match format.kind, format.value:
        case "json", dict(schema):
            return f"{name}: %json {json.dumps(_with_options(schema))}\n"
        case "regex", str(pattern):
            # As in JSON Schema, \d and \w stand for ASCII alone.
            return f"{name}: /{regex_to_lark(pattern, 'dw') or '(?:)'}/\n"
        case "choice", list(choices) if choices:
            # One terminal, since thousands of alternatives in a rule would pass the parser's limits.
            alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            alternatives = alternatives.replace("\x7f", r"\u007f")  # JSON allows it bare, but Lark's lexer does not.
            return f"{name}: {name.upper()}_CHOICE\n{name.upper()}_CHOICE: {alternatives}\n"
        case "grammar", str(text):
            return f"{name}: %lark {{\n{_to_lark(text)}\n}}\n"
    raise InvalidRequestError(f"A format of the kind `{format.kind}` cannot have this value.")


def _with_options(schema: dict[str, Any]) -> dict[str, Any]:
    """In place of the schema's own options, which could let output through that does not fit it."""
    return round_schema_numbers(schema) | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}


def _to_lark(text: str) -> str:
    """From Lark or from llama.cpp's GBNF."""
    text = text.removeprefix("\ufeff")
    if _LARK_START.search(text):
        return text
    try:
        return gbnf_to_lark(text)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # The converter raises plain Exceptions.
        raise InvalidRequestError(f"The grammar is neither Lark nor GBNF: {str(error)[:_MAX_ERROR_CHARS]}") from None
