"""Checks one prompt, and turns it into tokens and the Layout of its reply. Safe across threads."""

from dataclasses import dataclass, field

from shoal_proto import shard_pb2
from shoal_proto.errors import InvalidRequestError
from shoal_router.images import Images, LoadedImage
from shoal_router.request import Chat, Prompt, Request, Tokenized
from shoal_router.text.conversation import get_prefill_text
from shoal_router.text.tokenizer import Tokenizer
from shoal_router.tools.layout import Layout, Thinking, chat_layout
from shoal_router.tools.prefill import add_prefill
from shoal_router.validation import Validator, count_chars, field_of

# Of a text that is only tokenised, and so need not fit the context.
MAX_TOKENIZED_CHARS = 1 << 21
# The grammar and the parser read all of a prefill, even if the prompt is truncated.
MAX_PREFILL_CHARS = 1 << 19


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    layout: Layout
    images: list[shard_pb2.Image] = field(default_factory=list)


class Prompts:
    def __init__(self, tokenizer: Tokenizer, images: Images | None, max_input_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._markup = tokenizer.template.markup
        self._images = images
        self._max_chars = max_input_tokens * tokenizer.max_token_chars
        # Twice what can fit, so that a cut through the text is far from the tokens that `truncate` keeps.
        self._enough_tokens = 2 * max_input_tokens

    def encode(self, request: Request, validator: Validator, pictures: list[list[LoadedImage]]) -> list[Encoded]:
        """`pictures` has each prompt's loaded images."""
        if request.format:
            validator.check_format(request.format)
        # One for all plain prompts, so that their grammar is written once.
        plain = Layout(self._markup, request.format)
        pairs = zip(request.prompts, pictures, strict=True)
        return [self._encode(request, validator, prompt, loaded, plain) for prompt, loaded in pairs]

    def tokenize(
        self, request: Request, validator: Validator, prompt: str | Chat, loaded: list[LoadedImage]
    ) -> Tokenized:
        if count_chars(prompt) > MAX_TOKENIZED_CHARS:
            name = field_of(prompt)
            raise InvalidRequestError(f"`{name}` must have at most {MAX_TOKENIZED_CHARS:,} characters.", name)
        if isinstance(prompt, str):
            return self._tokenizer.tokenize(prompt, is_chat=False)
        validator.check_chat(prompt)
        if request.format:
            validator.check_format(request.format)
        return self._tokenizer.tokenize(self._render(request, prompt, loaded)[0], is_chat=True)

    def _encode(
        self, request: Request, validator: Validator, prompt: Prompt, loaded: list[LoadedImage], layout: Layout
    ) -> Encoded:
        validator.check_prompt(prompt, self._max_chars)
        if isinstance(prompt, Chat):
            text, thinking = self._render(request, prompt, loaded)
            validator.check_reply(prompt, self._markup.calls, can_think=thinking is not Thinking.OVER)
            layout = self._build_layout(request, prompt, thinking)
            tokens = self._tokenizer.encode(text, True, self._enough_tokens)
        else:
            tokens = self._tokenizer.encode(prompt, False, self._enough_tokens) if isinstance(prompt, str) else prompt
        if request.truncate:
            tokens = tokens[-request.truncate :]
        validator.check_tokens(prompt, tokens)
        return Encoded(tokens, layout, self._images.place(tokens, loaded) if self._images and loaded else [])

    def _build_layout(self, request: Request, chat: Chat, thinking: Thinking) -> Layout:
        layout, prefill = chat_layout(chat, request.format, thinking, self._markup), get_prefill_text(chat)
        if layout.is_constrained and len(prefill) > MAX_PREFILL_CHARS:
            name = request.dialect.name_of("messages")
            limit = f"at most {MAX_PREFILL_CHARS:,} characters, with a format or tools"
            raise InvalidRequestError(f"The assistant message that ends `{name}` must have {limit}.", name)
        return add_prefill(layout, prefill)

    def _render(self, request: Request, chat: Chat, loaded: list[LoadedImage]) -> tuple[str, Thinking]:
        text, thinking = self._tokenizer.template.render(chat, request.dialect, request.format)
        return self._images.expand(text, loaded) if self._images and loaded else text, thinking
