"""Checks a request's texts, and turns them into the tokens that the model was trained to see."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, chain

from shoal_proto.errors import ContextLengthError, InvalidRequestError
from shoal_proto.pooling import PROMPT_TYPE, PoolingDescription
from shoal_router.pooling.truncation import truncate_encoding
from shoal_router.response_memory import MAX_REQUEST_BYTES, POOLED_TOKEN_BYTES, build_size_error
from shoal_router.service import Service
from shoal_router.thread_pools import CHARS_PER_MS, THREADS_PER_CLASS, run_by_cost

# A text, a pair of texts, or token ids that are taken as they are.
Text = str | tuple[str, str] | list[int]
# Token ids, and their types unless all are 0.
Encoded = tuple[list[int], list[int]]
# False refuses a text past the model's limit, True truncates it to that limit, and an int to that many tokens.
Truncation = bool | int

# More than any real text spends on a token. It bounds the work that a huge text costs.
_MOST_TOKEN_CHARS = 64
# Requests take turns on the workers, and one that fails or is cancelled takes no more.
_MAX_PART_TEXTS = 64
_MAX_PART_CHARS = 1 << 16


class Texts:
    def __init__(self, service: Service, description: PoolingDescription) -> None:
        self._tokenizer, self._description = service.tokenizer, description
        self._vocab_size = service.model.vocab_size
        self._max_texts = service.launch.settings.max_client_batch_size
        self._max_tokens = description.input_limit(service.launch.settings)
        self._max_chars = self._max_tokens * _MOST_TOKEN_CHARS

    async def encode(self, field: str, texts: Sequence[Text], prompt: str, truncate: Truncation) -> list[Encoded]:
        """`field` is what the request calls the texts."""
        if not 1 <= len(texts) <= self._max_texts:
            raise InvalidRequestError(
                f"`{field}` must have from 1 to {self._max_texts} texts (--max-client-batch-size), "
                f"but has {len(texts)}.",
                field,
            )
        encode = partial(self._encode, field, texts, prompt, self._get_truncation_length(texts, truncate))
        sizes = [len(prompt) + min(_size(text), 2 * self._max_chars) for text in texts]
        parts, encoded, token_count = list(_split_into_parts(sizes)), list[Encoded](), 0
        if len(parts) == 1:
            return await run_by_cost(sum(sizes) / CHARS_PER_MS, encode, parts[0])
        for turn in batched(parts, THREADS_PER_CLASS):
            calls = (run_by_cost(sum(sizes[part.start : part.stop]) / CHARS_PER_MS, encode, part) for part in turn)
            for tokens, types in chain.from_iterable(await asyncio.gather(*calls)):
                encoded.append((tokens, types))
                token_count += len(tokens)
            if (required_bytes := POOLED_TOKEN_BYTES * token_count) > MAX_REQUEST_BYTES:
                raise build_size_error(required_bytes, f"Send fewer than {len(encoded):,} texts in `{field}`.", field)
        return encoded

    def _get_truncation_length(self, texts: Sequence[Text], truncate: Truncation) -> int | None:
        if isinstance(truncate, bool):
            return self._max_tokens if truncate else None
        # At least one token of each text must remain beside the special tokens.
        text_counts = {1 + isinstance(text, tuple) for text in texts if not isinstance(text, list)}
        minimum = max((count + self._tokenizer.count_added_tokens(count == 2) for count in text_counts), default=1)
        if not minimum <= truncate <= self._max_tokens:
            raise InvalidRequestError(
                f"`truncate_prompt_tokens` must be -1, or from {minimum} to {self._max_tokens}, but is {truncate}.",
                "truncate_prompt_tokens",
            )
        return truncate

    def _encode(
        self, field: str, texts: Sequence[Text], prompt: str, truncation_length: int | None, part: range
    ) -> list[Encoded]:
        strings = [self._prepared(text, prompt) for index in part if not isinstance(text := texts[index], list)]
        tokenized = iter(self._tokenize(strings, truncation_length))
        encoded: list[Encoded] = []
        for index in part:
            text, name = texts[index], f"`{field}[{index}]`" if len(texts) > 1 else f"`{field}`"
            tokens, types = (text, []) if isinstance(text, list) else next(tokenized)
            if truncation_length:
                tokens = tokens[:truncation_length]
            else:
                self._check_length(field, name, text, tokens)
            if not tokens:
                raise InvalidRequestError(f"{name} must have at least one token.", field)
            if not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
                raise InvalidRequestError(f"{name} must hold only ids from 0 to {self._vocab_size - 1}.", field)
            if prompt and isinstance(text, str) and not self._description.pools_prompt:
                types = self._mark_prompt(prompt, tokens)
            encoded.append((tokens, types if any(types) else []))
        return encoded

    def _tokenize(self, texts: Sequence[str | tuple[str, str]], truncation_length: int | None) -> list[Encoded]:
        encodings = self._tokenizer.encode_texts(texts)
        encoded = [truncate_encoding(encoding, truncation_length or len(encoding)) for encoding in encodings]
        intern_ids, has_types = self._tokenizer.intern_ids, self._tokenizer.has_token_types
        return [(intern_ids(tokens), types if has_types else []) for tokens, types in encoded]

    def _prepared(self, text: str | tuple[str, str], prompt: str) -> str | tuple[str, str]:
        if isinstance(text, tuple):
            return self._cleaned(prompt + text[0]), self._cleaned(text[1])
        return self._cleaned(prompt + text)

    def _cleaned(self, text: str) -> str:
        text = text[: self._max_chars]
        return text.lower() if self._description.lowers_case else text

    def _check_length(self, field: str, name: str, text: Text, tokens: list[int]) -> None:
        if isinstance(text, list) or _size(text) <= self._max_chars:
            if len(tokens) <= self._max_tokens:
                return
            size = f"{len(tokens)} tokens"
        else:
            size = f"{_size(text)} characters"
        size += ", counting both texts of the pair" if isinstance(text, tuple) else ""
        raise ContextLengthError(
            f"{name} must have at most {self._max_tokens} tokens, but has {size}. Shorten it, or set `truncate`.", field
        )

    def _mark_prompt(self, prompt: str, tokens: list[int]) -> list[int]:
        alone = self._tokenizer.encode_texts([self._cleaned(prompt)])[0].ids
        # The token that closes a text is not the prompt's.
        length = min(len(alone) - (alone[-1] in self._tokenizer.special_ids), len(tokens) - 1)
        return [PROMPT_TYPE] * length + [0] * (len(tokens) - length)


def _split_into_parts(sizes: list[int]) -> Iterator[range]:
    """Ranges of consecutive texts within the limits of a part. A larger text is a part by itself."""
    start = part_size = 0
    for index, size in enumerate(sizes):
        if index > start and (index - start == _MAX_PART_TEXTS or part_size + size > _MAX_PART_CHARS):
            yield range(start, index)
            start, part_size = index, 0
        part_size += size
    yield range(start, len(sizes))


def _size(text: Text) -> int:
    return sum(map(len, text)) if isinstance(text, tuple) else len(text)
