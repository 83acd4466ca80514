"""The model's own tokenizer, behind the few calls that the router needs. Safe across threads."""

import re
import sys
from codecs import utf_8_decode
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from jinja2 import TemplateSyntaxError
from tokenizers import Encoding, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from shoal_proto.errors import StartupError, TemplateError
from shoal_proto.settings import Settings
from shoal_router.request import Chat, Dialect, Message, Tokenized
from shoal_router.response_memory import MAX_REQUEST_BYTES, build_size_error, estimate_tokenized_bytes
from shoal_router.text.controls import BREAK
from shoal_router.text.loading import load_pretrained
from shoal_router.text.template import ChatTemplate

_USUAL_TOKEN_CHARS = 6
# A longer text is counted in chunks first, which doubles its time but bounds its memory.
_MAX_UNCOUNTED_CHARS = 1 << 20
_COUNTED_CHUNK_CHARS = 1 << 16
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


def load_tokenizer(folder: str, settings: Settings) -> "Tokenizer":
    tokenizer = Tokenizer(load_pretrained(folder, settings), settings.tool_parser)
    # A model's own template may be broken, and plain prompts still served. One that was asked for must compile.
    if settings.chat_template:
        try:
            tokenizer.template.render(Chat([Message("user", "Hello")]), Dialect())
        except TemplateError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError | None):
                reason = f"line {cause.lineno}: {cause.message}" if cause else "it is empty."
                raise StartupError(f"Cannot use --chat-template {settings.chat_template}: {reason}") from error
    return tokenizer


class Tokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, tool_parser: str | None) -> None:
        self.template = ChatTemplate(tokenizer, tool_parser)
        self._backend = backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        remove_breaks = pre_tokenizers.Split(BREAK, "removed")
        backend.pre_tokenizer = pre_tokenizers.Sequence([remove_breaks, *filter(_is_set, [backend.pre_tokenizer])])

        self.special_ids = frozenset(id for id, token in tokenizer.added_tokens_decoder.items() if token.special)
        self.end_tokens = frozenset(filter(_is_set, [tokenizer.eos_token_id]))
        vocabulary = backend.get_vocab()
        self.size, self.max_token_chars = 1 + max(vocabulary.values()), max(map(len, vocabulary))
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self._interned_ids: dict[int, int] = {}
        self.token_bytes = cache(self._token_bytes)
        self.token_text = cache(self._token_text)

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, is_chat: bool = False, enough_tokens: int = sys.maxsize) -> list[int]:
        """Of a huge text, only an end is tokenised: one with more than `enough_tokens`."""
        num_chars = _USUAL_TOKEN_CHARS * enough_tokens
        if min(num_chars, len(text)) > _MAX_UNCOUNTED_CHARS:
            num_chars, _ = self._count_suffix_tokens(text, enough_tokens)
        while True:
            # The batch call is the one that lets go of the GIL. A template writes its own start token.
            (encoding,) = self._backend.encode_batch_fast([text[-num_chars:]], add_special_tokens=not is_chat)
            if num_chars >= len(text) or len(encoding) > enough_tokens:
                return self.intern_ids(encoding.ids)
            num_chars *= 2

    def tokenize(self, text: str, is_chat: bool) -> Tokenized:
        self._check_tokenized_size(text)
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=not is_chat)
        # `encoding.offsets` would hold the GIL until it had made them all.
        offsets = [encoding.token_to_chars(index) or (0, 0) for index in range(len(encoding))]
        if text.isascii():
            return Tokenized(text, encoding.ids, offsets)
        starts = list(accumulate((0 if letter == BREAK else len(letter.encode()) for letter in text), initial=0))
        offsets = [(starts[start], starts[stop]) for start, stop in offsets]
        return Tokenized(text.replace(BREAK, ""), encoding.ids, offsets)

    def intern_ids(self, ids: list[int]) -> list[int]:
        """With one int object for each id, a list takes 8 bytes for a token in place of 40."""
        intern = self._interned_ids.setdefault
        return [intern(id, id) for id in ids]

    def _check_tokenized_size(self, text: str) -> None:
        utf8_length = len(text.encode())
        if estimate_tokenized_bytes(utf8_length, token_count=utf8_length) > MAX_REQUEST_BYTES:
            _, token_count = self._count_suffix_tokens(text, sys.maxsize)
            if (required_bytes := estimate_tokenized_bytes(utf8_length, token_count)) > MAX_REQUEST_BYTES:
                raise build_size_error(required_bytes, f"The text has about {token_count:,} tokens: send it in parts.")

    def _count_suffix_tokens(self, text: str, max_tokens: int) -> tuple[int, int]:
        """Returns the length and the approximate token count of the shortest suffix with more than `max_tokens`.

        It tokenizes one chunk at a time, since the backend takes hundreds of bytes for each token of a call.
        """
        start, token_count = len(text), 0
        while start and token_count <= max_tokens:
            start, stop = max(0, start - _COUNTED_CHUNK_CHARS), start
            token_count += len(self._backend.encode_batch_fast([text[start:stop]], add_special_tokens=False)[0])
        return len(text) - start, token_count

    def encode_texts(self, inputs: Sequence[str | tuple[str, str]]) -> list[Encoding]:
        """Encodes texts and pairs for a pooling model, with the tokenizer's special tokens."""
        return self._backend.encode_batch_fast(list(inputs))

    def count_added_tokens(self, is_pair: bool) -> int:
        return self._backend.num_special_tokens_to_add(is_pair)

    def _token_text(self, token: int) -> str:
        """The whole characters that a token adds after a whole character, or a special token's spelling."""
        return utf_8_decode(self.token_bytes(token, token in self.special_ids), "replace")[0]

    def _token_bytes(self, token: int, starts_text: bool = False) -> bytes:
        """What a token adds to a text. At a text's start, SentencePiece drops the space before a word."""
        before = [] if starts_text else self._anchor
        decode = self._backend.decode
        text = decode([*before, token], skip_special_tokens=False).removeprefix(decode(before))
        if "\ufffd" in text:  # Part of a character, in one of the two ways that vocabularies spell bytes.
            piece = str(self._backend.id_to_token(token))
            if match := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()


def _is_set(value: object) -> bool:
    return value is not None
