"""Turns a request into its choices, and keeps the slow parts of that off the event loop."""

import math
import secrets
from collections.abc import Callable

import msgspec

from shoal_proto.launch import Launch
from shoal_proto.model import ModelDescription
from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.capacity import Capacity
from shoal_router.choice import Choice
from shoal_router.generation_defaults import apply_generation_defaults
from shoal_router.grammar_workers.pool import GrammarWorkerPool
from shoal_router.grammar_workers.protocol import CompiledGrammar
from shoal_router.images import Images, LoadedImage
from shoal_router.prompts import Encoded, Prompts
from shoal_router.request import Chat, Prompt, Request, Tokenized
from shoal_router.response_memory import (
    MAX_REQUEST_BYTES,
    ResponseMemoryBudget,
    estimate_tokenized_bytes,
    limit_output_lengths,
)
from shoal_router.sampling import shard_sampling
from shoal_router.scheduling.sequence import GrammarCost, Sequence
from shoal_router.text.tokenizer import Tokenizer
from shoal_router.thread_pools import CHARS_PER_MS, MAX_INLINE_MS, run_by_cost
from shoal_router.tools.layout import Layout
from shoal_router.validation import Validator, count_chars

# Counting the characters of more would take too long on the event loop.
_MAX_COUNTED_MESSAGES = 4096
_TEMPLATE_CHARS_PER_MESSAGE = 32
_NO_GRAMMAR = CompiledGrammar("", GrammarCost(), None)


class Intake:
    def __init__(self, launch: Launch, tokenizer: Tokenizer, model: ModelDescription, capacity: Capacity) -> None:
        self._settings = settings = launch.settings
        self._tokenizer = tokenizer
        self._model = model
        self._capacity = capacity
        self._end_tokens = {id for id in model.end_tokens | tokenizer.end_tokens if 0 <= id < model.vocab_size}
        self._images = Images(launch, model) if model.takes_images else None
        self._prompts = Prompts(tokenizer, self._images, capacity.max_input_tokens)
        self.response_memory = ResponseMemoryBudget()

        # What shards need to follow a grammar.
        self.vocabulary: Vocabulary | None = None
        if model.task == "generate" and not settings.disable_grammar_support:
            # llguidance refuses a tokenizer along with an end token that only the model has.
            ends = sorted(id for id in self._end_tokens if id < tokenizer.size)
            self.vocabulary = Vocabulary(tokenizer=tokenizer.to_json(), size=model.vocab_size, end_tokens=ends)
        self._grammar_workers = self.vocabulary and GrammarWorkerPool(self.vocabulary, tokenizer.template.markup)

    def start(self) -> None:
        """Starts the grammar fork server, so that the first request with a grammar does not wait for it."""
        if self._grammar_workers:
            self._grammar_workers.start()

    def close(self) -> None:
        if self._grammar_workers:
            self._grammar_workers.close()

    def check(self, request: Request) -> None:
        self._validator(request).check_options()

    async def make_choices(self, request: Request) -> list[Choice]:
        """The request must have passed `check`."""
        if self._settings.generation_defaults and request.dialect.takes_model_defaults:
            request = apply_generation_defaults(request, self._model)
        validator = self._validator(request)
        pictures = [await self._load(request, validator, prompt) for prompt in request.prompts]
        cost_ms = _estimate_cost_ms(request, request.prompts)
        prompts = await run_by_cost(cost_ms, self._prompts.encode, request, validator, pictures)
        prompt_lengths = [len(prompt.tokens) for prompt in prompts]
        output_lengths = limit_output_lengths(request, prompt_lengths, self._capacity.max_total_tokens)
        grammars: dict[Layout, tuple[Layout, CompiledGrammar]] = {}
        for layout in {prompt.layout for prompt in prompts}:
            if self._grammar_workers and layout.is_constrained:
                grammars[layout] = await self._grammar_workers.compile(layout, request.dialect)
        cost_ms = sum(prompt_lengths) * request.n / CHARS_PER_MS
        return await run_by_cost(cost_ms, self._make_choices, request, prompts, output_lengths, grammars)

    async def tokenize(self, prompt: str | Chat, request: Request | None = None) -> Tokenized:
        """The tokens that the model would be given, alone or as part of a request, even if they do not fit."""
        request = request or Request(prompts=[prompt])
        validator = self._validator(request)
        loaded = await self._load(request, validator, prompt)
        with self.response_memory.reserve(_estimate_tokenize_bytes(prompt)):
            cost_ms = _estimate_cost_ms(request, [prompt])
            return await run_by_cost(cost_ms, self._prompts.tokenize, request, validator, prompt, loaded)

    async def _load(self, request: Request, validator: Validator, prompt: Prompt) -> list[LoadedImage]:
        if not isinstance(prompt, Chat) or not (images := prompt.images):
            return []
        validator.check_images()
        assert self._images
        return await self._images.load([image.url for image in images], salt=request.cache_salt)

    def _make_choices(
        self,
        request: Request,
        prompts: list[Encoded],
        output_lengths: list[int],
        grammars: dict[Layout, tuple[Layout, CompiledGrammar]],
    ) -> list[Choice]:
        end_tokens = sorted({*request.stop_token_ids, *(() if request.ignore_eos else self._end_tokens)})
        choices: list[Choice] = []
        for prompt, encoded, output_length in zip(request.prompts, prompts, output_lengths, strict=True):
            layout, grammar = grammars.get(encoded.layout, (encoded.layout, _NO_GRAMMAR))
            # 53 bits, so that a JavaScript client can send back the seed that it was told.
            seed = secrets.randbits(53) if request.seed is None else request.seed
            for choice in range(request.n):
                sequence = Sequence(
                    list(encoded.tokens),
                    len(encoded.tokens) + output_length,
                    end_tokens,
                    shard_sampling(request, self._model.vocab_size, seed, choice),
                    scores_prompt=request.echo and request.logprobs,
                    grammar=grammar.text,
                    grammar_cost=grammar.cost,
                    images=encoded.images,
                    cache_salt=request.cache_salt,
                )
                choices.append(Choice(len(choices), request, prompt, sequence, self._tokenizer, layout))
        return choices

    def _validator(self, request: Request) -> Validator:
        return Validator(request, self._settings, self._model, self._capacity)


def _estimate_cost_ms(request: Request, prompts: list[Prompt]) -> float:
    """Of checking, rendering and tokenizing `prompts`."""
    format_size = _count_json_bytes(request.format.value) if request.format else 0
    return (format_size + sum(map(_estimate_size, prompts))) / CHARS_PER_MS


def _estimate_size(prompt: Prompt, get_length: Callable[[str], int] = len) -> float:
    """In the unit of `get_length`, or in tokens for a list of ids."""
    if not isinstance(prompt, Chat):
        return get_length(prompt) if isinstance(prompt, str) else len(prompt)
    if len(prompt.messages) > _MAX_COUNTED_MESSAGES:
        return math.inf
    size: float = count_chars(prompt, get_length) + _TEMPLATE_CHARS_PER_MESSAGE * len(prompt.messages)
    if prompt.tools or prompt.template_kwargs or prompt.images:
        # The template can do any amount of work with these, so they are never rendered on the event loop.
        size += MAX_INLINE_MS * CHARS_PER_MS + _count_json_bytes([prompt.tools, prompt.tool_prompt])
        size += _count_json_bytes(prompt.template_kwargs)
    return size


def _count_json_bytes(value: object) -> float:
    try:
        return len(msgspec.json.encode(value))
    except (UnicodeEncodeError, RecursionError):  # The validator refuses it.
        return math.inf


def _estimate_tokenize_bytes(prompt: str | Chat) -> int:
    """An upper bound, from one token for each byte of UTF-8. The tokenizer refuses what exceeds MAX_REQUEST_BYTES."""
    utf8_length = _estimate_size(prompt, lambda text: len(text.encode(errors="replace")))
    return int(min(estimate_tokenized_bytes(utf8_length, utf8_length), MAX_REQUEST_BYTES))
