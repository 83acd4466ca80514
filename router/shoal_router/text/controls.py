"""Keeps the spellings of control tokens in a request's text from being read as those tokens."""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

# A Unicode noncharacter, set inside a control token's spelling so that the tokenizer does not recognise it.
# The pre-tokenizer, which runs after control tokens have been picked out, takes it away again.
BREAK = "\ufdd0"
# A search holds the GIL, so a long text is searched in chunks.
_CHUNK_CHARS = 1 << 16


class Controls:
    def __init__(self, spellings: Iterable[str], keys_become_tags: bool = False) -> None:
        # Only first letters are matched, so that overlapping occurrences are too.
        spellings = sorted(set(spellings))
        self._max_spelling_chars = max(map(len, spellings), default=0)
        choices = [f"{letter}(?={rest})" for letter, rest in _branches(spellings)]
        self._first_letters = re.compile("|".join(choices) or "(?!)")
        self._keys_become_tags = keys_become_tags

    def in_text(self, text: str) -> str:
        return "".join([self._escape_chunk(text, start) for start in range(0, len(text), _CHUNK_CHARS)])

    def in_json(self, value: Any) -> Any:
        match value:
            case str():
                return self.in_text(value)
            case list():
                return list(map(self.in_json, value))
            case dict():
                return {self._in_key(key): self.in_json(part) for key, part in value.items()}
        return value

    def _escape_chunk(self, text: str, start: int) -> str:
        stop, pieces = start + _CHUNK_CHARS, []
        # A spelling that starts in this chunk can end in the next.
        for match in self._first_letters.finditer(text, start, stop + self._max_spelling_chars):
            if match.end() <= stop:
                pieces.append(text[start : (start := match.end())])
        return BREAK.join([*pieces, text[start:stop]])

    def _in_key(self, key: str) -> str:
        return self.in_text(f"<{key}>")[1:-1] if self._keys_become_tags else self.in_text(key)


def _branches(texts: list[str]) -> list[tuple[str, str]]:
    """For sorted texts, a pattern of each first letter and one of what may follow it.

    A search holds the GIL, and a model may have a thousand control tokens: as a tree, they are not each tried in turn.
    """
    groups = groupby(texts, itemgetter(0))
    return [(re.escape(letter), _any_of([text[1:] for text in group])) for letter, group in groups]


def _any_of(texts: list[str]) -> str:
    if len(texts) == 1 or not texts[0]:  # One that starts all the others is found wherever they are.
        return re.escape(texts[0])
    return f"(?:{'|'.join(map(''.join, _branches(texts)))})"
