"""Tokens to text, one at a time and in constant time."""

from codecs import utf_8_decode
from copy import copy

from shoal_router.text.tokenizer import Tokenizer

# A character has at most this many bytes, and so at most this many tokens.
_CONTEXT_TOKENS = 4


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: list[int], keeps_first_space: bool = False) -> None:
        """`context` is the text that the tokens continue; with none, they start a text of their own."""
        self._token_bytes, self._token_text = tokenizer.token_bytes, tokenizer.token_text
        self._special_ids = tokenizer.special_ids
        self._tag_ids = tokenizer.template.markup.ids.values()
        # The start of a character that a later token may complete.
        self._pending = b""
        self._at_start = not keeps_first_space
        for token in context[-_CONTEXT_TOKENS:]:
            self.add(token)

    def add(self, token: int) -> str:
        """The characters that a token completes, or a special token's spelling."""
        if token in self._special_ids:
            if token in self._tag_ids:  # A cap can cut a thought inside a character, which must not start the answer.
                self._pending = b""
            return self._token_text(token)
        data = self._pending + self._token_bytes(token, self._at_start)
        text, num_used = utf_8_decode(data, "replace")
        self._pending, self._at_start = data[num_used:], False
        return text

    def peek(self, tokens: list[int]) -> list[str]:
        """What `add` would return, for each of the tokens that could have come next."""
        if not (self._pending or self._at_start):
            return list(map(self._token_text, tokens))
        return [copy(self).add(token) for token in tokens]
