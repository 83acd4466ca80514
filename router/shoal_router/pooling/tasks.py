"""From texts to vectors, ranks and labels. Shards give a vector or logits for each text, and the rest is done here."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from shoal_proto.errors import InvalidRequestError
from shoal_proto.pooling import PoolingDescription, describe_pooling
from shoal_router.pooling.texts import Text, Texts, Truncation
from shoal_router.request import Chat
from shoal_router.service import Service

Floats: TypeAlias = NDArray[np.float32]


class Embeddings(Struct, frozen=True):
    # A row for each input, in little-endian float32.
    vectors: Floats
    num_tokens: int


class Ranked(Struct, frozen=True):
    index: int
    relevance_score: float


class Ranking(Struct, frozen=True):
    # The most relevant first.
    results: list[Ranked]
    num_tokens: int


class Classification(Struct, frozen=True, omit_defaults=True):
    index: int
    label: str
    # In the order of `Classifications.labels`.
    probs: list[float]
    # The one output of a reward model or a reranker, as it is.
    score: float | None = None


class Classifications(Struct, frozen=True):
    results: list[Classification]
    labels: Sequence[str]
    num_tokens: int


class Pooling:
    """Exists for every model. A call that the model cannot serve raises an InvalidRequestError that names its task."""

    def __init__(self, service: Service) -> None:
        self._engine, self._intake = service.engine, service.intake
        if service.model.task != "generate":
            self._description: PoolingDescription = describe_pooling(service.launch.model_folder, service.model)
            self._texts = Texts(service, self._description)

    async def embed(
        self,
        inputs: Sequence[Text],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: Truncation = False,
        normalize: bool = False,
    ) -> Embeddings:
        """`normalize` gives unit vectors even if the model's own modules do not."""
        self._engine.require("embed", "Embedding")
        if dimensions is not None and dimensions < 1:
            raise InvalidRequestError(f"`dimensions` must be at least 1, but is {dimensions}.", "dimensions")
        vectors, num_tokens = await self._pool("input", inputs, prompt_name, truncate)
        if (dimensions or 0) > (width := vectors.shape[1]):
            raise InvalidRequestError(f"`dimensions` must be at most {width}, but is {dimensions}.", "dimensions")
        vectors = vectors[:, : dimensions or self._description.dimensions]
        # A model that normalizes has done so already, unless dimensions were dropped.
        if vectors.shape[1] < width if self._description.normalizes else normalize:
            norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
            vectors = np.divide(vectors, norms, dtype=np.float32)
        return Embeddings(vectors, num_tokens)

    async def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: Truncation = False
    ) -> Ranking:
        self._engine.require("classify", "Reranking")
        if (count := len(self._description.labels)) != 1:
            raise InvalidRequestError(
                f"Reranking needs a model with one output, but this model's task is `classify` with {count} labels."
            )
        if top_n is not None and top_n < 1:
            raise InvalidRequestError(f"`top_n` must be at least 1, but is {top_n}.", "top_n")
        logits, num_tokens = await self._pool("documents", [(query, each) for each in documents], None, truncate)
        scores = (_sigmoid(logits) if self._description.squashes_scores else logits)[:, 0].tolist()
        # By logit, since a sigmoid rounds the best ones to the same score.
        order = np.argsort(-logits[:, 0], kind="stable")[:top_n].tolist()
        return Ranking([Ranked(index, scores[index]) for index in order], num_tokens)

    async def classify(self, inputs: Sequence[Text] | Chat, *, truncate: Truncation = False) -> Classifications:
        """A chat is one text, by the model's template: this is what most reward models judge."""
        self._engine.require("classify", "Classifying")
        field = "input"
        if isinstance(inputs, Chat):
            field, inputs = "messages", [(await self._intake.tokenize(replace(inputs, is_whole=True))).ids]
        logits, num_tokens = await self._pool(field, inputs, None, truncate)
        labels = self._description.labels
        is_exclusive = len(labels) > 1 and self._description.problem_type != "multi_label_classification"
        probs = (_softmax(logits) if is_exclusive else _sigmoid(logits)).tolist()
        results = [
            Classification(index, labels[row.argmax()], probs[index], row.item() if len(labels) == 1 else None)
            for index, row in enumerate(logits)
        ]
        return Classifications(results, labels, num_tokens)

    async def _pool(
        self, field: str, texts: Sequence[Text], prompt_name: str | None, truncate: Truncation
    ) -> tuple[Floats, int]:
        encoded = await self._texts.encode(field, texts, self._prompt(prompt_name), truncate)
        pooled = await self._engine.pool(encoded)
        rows = np.frombuffer(b"".join(pooled), "<f4").reshape(len(pooled), -1)
        return rows, sum(len(tokens) for tokens, _ in encoded)

    def _prompt(self, name: str | None) -> str:
        prompts = self._description.prompts
        if name is None:
            return self._description.default_prompt
        if name not in prompts:
            choices = f"one of {', '.join(prompts)}" if prompts else "left out, since the model has no prompts"
            raise InvalidRequestError(f"`prompt_name` must be {choices}.", "prompt_name")
        return prompts[name]


def _sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _softmax(logits: Floats) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
