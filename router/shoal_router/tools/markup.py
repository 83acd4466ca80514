"""One model's markup for calls and thinking, and which parts of it are tokens of their own."""

import re
from collections.abc import Mapping

from tokenizers import AddedToken

from shoal_router.tools.formats import ANSWER_TAGS, find_call_format, find_thinking_tags

# The space allowed between atoms. Bounded, so that a forced model cannot stall in it and a parser holds little back.
GAP = r"[ \t\n]{0,16}"
# What sets thinking and the answer off from their tags.
MAX_NEWLINES = 2
NEWLINES = rf"\n{{0,{MAX_NEWLINES}}}"
WORD = r"[\w.:/-]{1,128}"
CALL_ID = r"[0-9A-Za-z]{1,64}"
PARAMETER_KEY = r"[^<>\n]{1,128}"
_ATOM = re.compile(r'<[^<>]+>|\[/?[A-Z_]+\]|"\w+"|\w+|\S')


def atoms(text: str) -> list[str]:
    """The pieces of markup that hold no space: tags, words and punctuation."""
    return _ATOM.findall(text)


class Markup:
    def __init__(self, template: str, added_tokens: Mapping[int, AddedToken], tool_parser: str | None) -> None:
        self.calls = calls = find_call_format(template, tool_parser)
        self.thinking = find_thinking_tags(template)
        self.answer = ANSWER_TAGS if self.thinking and ANSWER_TAGS.open in template else None

        texts = calls.markup_texts + [
            tag for tags in (self.thinking, self.answer) if tags for tag in (tags.open, tags.close)
        ]
        tags = {atom for text in texts for atom in atoms(text) if len(atom) > 2 and atom[0] in "<["}
        self.added_tokens = added_tokens
        # Where a tag is a token, only that token counts: the same letters in other tokens are text.
        self.ids = {token.content: id for id, token in added_tokens.items() if token.content in tags}
