"""Concatenates message content without losing the boundaries between the client's content parts."""

from collections.abc import Iterable
from itertools import groupby

from shoal_router.request import Image

# Adjacent strings belong to one content part. None is a boundary between two parts.
Fragment = str | Image | None


def split_into_fragments(parts: Iterable[str | Image]) -> list[Fragment]:
    """Empty text parts are dropped."""
    return [fragment for part in parts if part for fragment in (None, part)][1:]


def assemble_parts(fragments: Iterable[Fragment]) -> list[str | Image]:
    return _join_adjacent_strings(fragments, "")


def concatenate_contents(contents: Iterable[list[str | Image]], separator: str = "\n\n") -> list[str | Image]:
    """Merges the contents of several messages. `separator` joins the last part of each to the first of the next."""
    non_empty = filter(None, map(split_into_fragments, contents))
    return assemble_parts([fragment for fragments in non_empty for fragment in (separator, *fragments)][1:])


def join_text_parts(parts: Iterable[str | Image]) -> list[str | Image]:
    """Joins each run of text parts with newlines."""
    return _join_adjacent_strings(filter(None, parts), "\n")


def _join_adjacent_strings(fragments: Iterable[Fragment], separator: str) -> list[str | Image]:
    runs = groupby(fragments, type)
    return [part for kind, run in runs for part in ([separator.join(map(str, run))] if kind is str else run) if part]
