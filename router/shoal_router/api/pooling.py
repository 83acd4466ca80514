"""The routes of models that do not generate: OpenAI's embeddings, reranking as Cohere and Jina word it, and labels."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from shoal_proto.errors import InvalidRequestError
from shoal_router.api import offload
from shoal_router.api.errors import openai_error
from shoal_router.api.info import served_name
from shoal_router.api.pooling_bodies import ClassifyBody, Document, EmbeddingsBody, RerankBody
from shoal_router.api.route import Route, json_response
from shoal_router.pooling import Embeddings, Pooling, Text
from shoal_router.service import Service


def routes(service: Service) -> list[Route]:
    api = _PoolingApi(Pooling(service), served_name(service.launch.settings))
    table = (
        ("/v1/embeddings", "Embed texts.", api.embed, EmbeddingsBody),
        ("/v1/rerank", "Rank documents by their relevance to a query.", api.rerank, RerankBody),
        ("/classify", "Label texts, or score them with a reward model.", api.classify, ClassifyBody),
    )
    return [
        Route("POST", path, summary, handler, body, openai_error, is_watched=True)
        for path, summary, handler, body in table
    ]


class _PoolingApi:
    def __init__(self, pooling: Pooling, model_name: str) -> None:
        self._pooling, self._model_name = pooling, model_name

    async def embed(self, _: web.Request, body: EmbeddingsBody) -> web.Response:
        body.check_fields()
        embeddings = await self._pooling.embed(
            _texts(body.input),
            dimensions=body.dimensions,
            prompt_name=body.prompt_name,
            truncate=body.truncation,
            normalize=bool(body.use_activation or body.normalize),
        )

        def build_body() -> dict[str, object]:
            return self._build_body(
                embeddings.num_tokens, object="list", data=_entries(embeddings, body.encoding_format)
            )

        return await offload.build_json_response(build_body, float_count=embeddings.vectors.size)

    async def rerank(self, _: web.Request, body: RerankBody) -> web.Response:
        body.check_fields()
        documents = [document if isinstance(document, str) else document.text for document in body.documents]
        ranking = await self._pooling.rerank(body.query, documents, top_n=body.top_n, truncate=body.truncation)
        results = msgspec.to_builtins(ranking.results)
        if body.return_documents:
            results = [result | {"document": Document(documents[result["index"]])} for result in results]
        return json_response(self._build_body(ranking.num_tokens, results=results))

    async def classify(self, _: web.Request, body: ClassifyBody) -> web.Response:
        body.check_fields()
        inputs = body.to_chat() if body.input is None else _texts(body.input)
        classified = await self._pooling.classify(inputs, truncate=body.truncation)
        results, labels = classified.results, classified.labels
        reply = self._build_body(classified.num_tokens, object="list", data=results, labels=labels)
        return await offload.build_json_response(lambda: reply, float_count=len(results) * len(labels))

    def _build_body(self, num_tokens: int, **fields: object) -> dict[str, object]:
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        return fields | {"model": self._model_name, "usage": usage}


def _texts(given: str | Sequence[Any] | None) -> list[Text]:
    """`input` is one text or a list of texts, and a list of token ids is a text."""
    if given is None:
        raise InvalidRequestError("`input` is required.", "input")
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    return [_text(each) for each in ([given] if is_one else given)]


def _text(given: Any) -> Text:
    match given:
        case str():
            return given
        case [str(first), str(second)]:
            return first, second
        case list() if set(map(type, given)) <= {int}:
            return given
    raise InvalidRequestError(
        "Each text of `input` must be a string, a list of token ids or a pair of strings.", "input"
    )


def _entries(embeddings: Embeddings, encoding: str | None) -> list[msgspec.Raw]:
    """One at a time, so that other threads get their turns."""
    entries = []
    for index, vector in enumerate(embeddings.vectors):
        embedding = base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector.tolist()
        entries.append(
            msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": embedding}))
        )
    return entries
