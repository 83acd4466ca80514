"""Text Generation Inference's native API."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, ClassVar

from aiohttp import web
from msgspec import Raw, Struct

from shoal_router.api import offload
from shoal_router.api.answering import answer, chat_tokens, generating_route
from shoal_router.api.body import decode
from shoal_router.api.errors import refusal, tgi_error
from shoal_router.api.logprobs import mean_logprob
from shoal_router.api.openai import ChatCompletions, Completions
from shoal_router.api.openai_bodies import ChatBody, CompletionBody
from shoal_router.api.reply import Reply, server_event
from shoal_router.api.route import Route, json_response
from shoal_router.api.tgi_bodies import GenerateBody, RootBody, StreamBody, TokenizeBody, VertexBody
from shoal_router.request import Event, Finish, Request, Token, Tokenized
from shoal_router.service import Service

_REASONS = {Finish.END_TOKEN: "eos_token", Finish.STOP_STRING: "stop_sequence", Finish.LENGTH: "length"}


@dataclass
class Generate(Reply[GenerateBody]):
    body_type: ClassVar[type] = GenerateBody
    error = tgi_error
    streams_refusals = True

    _streamed: list[str] = field(default_factory=list)
    _num_streamed: int = 0

    @classmethod
    def request(cls, body: GenerateBody, service: Service) -> Request:
        body.check(service.launch.settings.max_best_of, service.model.takes_images)
        return body.request()

    def whole(self, results: list[Event]) -> object:
        best, *others = sorted(results, key=mean_logprob, reverse=True)
        reply: dict[str, object] = {"generated_text": self._text(best.text)}
        if self.body.options.has_details:
            reply["details"] = details = self._details(best)
            if others:
                details["best_of_sequences"] = [
                    {"generated_text": self._text(other.text)} | self._details(other) for other in others
                ]
        return reply

    def chunks(self, event: Event) -> bytes:
        self._streamed.append(event.text)
        chunks = []
        for token in event.tokens:
            self._num_streamed += 1
            chunk = {"index": self._num_streamed, "token": _token(token), "generated_text": None, "details": None}
            if self.generation.request.top_logprobs:
                chunk["top_tokens"] = [_token(other) for other in token.top]
            chunks.append(chunk)
        if event.finish:
            chunks[-1]["generated_text"] = self._text("".join(self._streamed))
            if self.body.options.has_details:
                chunks[-1]["details"] = self._summary(event) | {"input_length": self.generation.num_prompt_tokens}
        return b"".join(map(server_event, chunks))

    def count_chars(self) -> int:
        return len(self.body.inputs)

    def count_tokens(self, results: list[Event]) -> tuple[int, int]:
        best = self.generation.choices[max(results, key=mean_logprob).index]
        return best.sequence.prompt_length, best.num_generated

    def _text(self, generated: str) -> str:
        return self.body.inputs + generated if self.body.repeats_inputs(self.service.model.takes_images) else generated

    def _details(self, result: Event) -> dict[str, object]:
        details = self._summary(result) | {
            "prefill": [
                {"id": token.id, "text": token.text, "logprob": token.logprob} for token in result.prompt_tokens
            ],
            "tokens": [_token(token) for token in result.tokens],
        }
        if self.generation.request.top_logprobs:
            details["top_tokens"] = [[_token(other) for other in token.top] for token in result.tokens]
        return details

    def _summary(self, last: Event) -> dict[str, object]:
        assert last.finish
        choice = self.generation.choices[last.index]
        # In TGI the length wins when the last token allowed also ends the text.
        is_full = choice.sequence.prompt_length + choice.num_generated == choice.sequence.max_length
        reason = _REASONS[Finish.LENGTH if is_full else last.finish]
        return {"finish_reason": reason, "generated_tokens": choice.num_generated, "seed": choice.seed}


class GenerateStream(Generate):
    body_type = StreamBody


class Root(Generate):
    """The form of Hugging Face's pipelines: a list."""

    body_type = RootBody

    def whole(self, results: list[Event]) -> object:
        return [super().whole(results)]


class _Span(Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int


def routes(service: Service) -> list[Route]:
    kinds: dict[type, type[Reply[Any]]] = {kind.body_type: kind for kind in (Root, ChatCompletions, Completions)}

    async def invoke(http: web.Request, body: RootBody | ChatBody | CompletionBody) -> web.StreamResponse:
        return await answer(service, kinds[type(body)], http, body)

    async def tokenize(_: web.Request, body: TokenizeBody) -> web.Response:
        tokenized = await service.intake.tokenize(body.get_text())
        return await offload.build_json_response(lambda: _spans(tokenized), len(tokenized.ids))

    async def tokenize_chat(http: web.Request, body: ChatBody) -> web.Response:
        tokenized = await chat_tokens(service, http, body.request)
        return await offload.build_json_response(
            lambda: {"tokenize_response": _spans(tokenized), "templated_text": tokenized.text}, len(tokenized.ids)
        )

    async def vertex(http: web.Request, body: VertexBody) -> web.Response:
        most = service.launch.settings.max_client_batch_size
        if not 0 < len(body.instances) <= most:
            raise refusal("instances", f"must have from 1 to {most} entries")
        requests = await offload.from_bytes(
            http.content.total_bytes, lambda: [_vertex_request(service, each) for each in body.instances]
        )
        tasks = [asyncio.create_task(_predict(service, request)) for request in requests]
        try:
            return json_response({"predictions": await asyncio.gather(*tasks)})
        finally:
            for task in tasks:
                task.cancel()

    return [
        generating_route(service, Generate, "/generate", "TGI: generate"),
        generating_route(service, GenerateStream, "/generate_stream", "TGI: generate, as server-sent events"),
        generating_route(service, Root, "/", "TGI: generate, as a list of one or as server-sent events"),
        Route("POST", "/tokenize", "TGI: a text's tokens", tokenize, TokenizeBody),
        Route("POST", "/chat_tokenize", "TGI: a chat's templated text and tokens", tokenize_chat, ChatBody),
        Route("POST", "/invocations", "SageMaker: generate, chat or complete", invoke, tuple(kinds), is_watched=True),
        Route("POST", "/vertex", "Vertex AI: a text for each instance", vertex, VertexBody, is_watched=True),
    ]


def _vertex_request(service: Service, instance: Raw) -> Request:
    body = decode(instance, (GenerateBody, ChatBody))
    return body.request() if isinstance(body, ChatBody) else Generate.request(body, service)


async def _predict(service: Service, request: Request) -> str:
    async with service.engine.generate(request) as generation:
        best = max(await generation.collect(), key=mean_logprob)
    return best.text or "".join(call.arguments for call in best.tool_calls)


def _spans(tokenized: Tokenized) -> list[_Span]:
    data = tokenized.text.encode()
    return [
        _Span(id, data[start:stop].decode(errors="replace"), start, stop)
        for id, (start, stop) in zip(tokenized.ids, tokenized.offsets, strict=True)
    ]


def _token(token: Token) -> dict[str, object]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
