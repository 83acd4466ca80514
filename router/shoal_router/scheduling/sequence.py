"""The router's record of one sequence: all that a shard needs to take it up, or to take it up again."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from msgspec import msgpack

from shoal_proto.shard_pb2 import Image, Sampling

# A token, with the digest of an image if one starts there.
Cue = int | tuple[int, bytes]


class Content(NamedTuple):
    """What a full page holds."""

    key: bytes
    previous_key: bytes
    cues: list[Cue]


class GrammarCost(NamedTuple):
    """What a grammar worker measured, and so what the grammar costs each shard."""

    compile_s: float = 0
    memory_bytes: int = 0
    # For each running sequence.
    matcher_bytes: int = 0


def page_key(previous_key: bytes, cues: list[Cue]) -> bytes:
    """Names a full page by its own cues and, through the key of the page before it, by all earlier ones."""
    return sha256(msgpack.encode((previous_key, cues))).digest()


@dataclass(eq=False, slots=True)
class Sequence:
    # The prompt, then the output as far as replies have confirmed it.
    tokens: list[int]
    max_length: int
    end_tokens: list[int]
    sampling: Sampling
    scores_prompt: bool = False
    grammar: str = ""
    grammar_cost: GrammarCost = field(default=GrammarCost(), kw_only=True)
    images: list[Image] = field(default_factory=list)
    cache_salt: str | None = None
    token_types: list[int] = field(default_factory=list)
    prompt_length: int = field(init=False)
    has_logprobs: bool = field(init=False)
    # Whether a client watches its tokens come.
    is_streamed: bool = True
    # Prompt tokens in whole pages of the prefix cache, known once it is first admitted.
    num_cached: int | None = None
    # Prompt logprobs received so far. The first token has none.
    num_scored: int = 0
    _page_keys: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.has_logprobs = bool(self.sampling.logprobs)

    @property
    def awaits_scores(self) -> bool:
        return self.scores_prompt and self.num_scored < self.prompt_length - 1

    def next_image(self, position: int) -> int:
        """The first position from this one on that is part of an image, or else the length."""
        return next((max(image.start, position) for image in self.images if image.end > position), len(self.tokens))

    def cues(self, start: int, end: int) -> list[Cue]:
        """Tokens as the prefix cache tells them apart: an image's first placeholder comes with its digest."""
        cues: list[Cue] = [*self.tokens[start:end]]
        for image in self.images:
            if start <= image.start < end:
                cues[image.start - start] = self.tokens[image.start], image.digest
        return cues

    def page_key(self, index: int, page_tokens: int) -> bytes:
        """The key of a full page, or at -1 of the empty start. Each is hashed once."""
        keys = self._page_keys
        if not keys:
            keys.append(sha256(msgpack.encode(self.cache_salt)).digest())
        while len(keys) <= index + 1:
            start = (len(keys) - 1) * page_tokens
            keys.append(page_key(keys[-1], self.cues(start, start + page_tokens)))
        return keys[index + 1]

    def page_content(self, index: int, page_tokens: int) -> Content:
        cues = self.cues(index * page_tokens, (index + 1) * page_tokens)
        return Content(self.page_key(index, page_tokens), self.page_key(index - 1, page_tokens), cues)
