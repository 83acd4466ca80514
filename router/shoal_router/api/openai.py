"""OpenAI's API: /v1/completions, /v1/chat/completions and /v1/models."""

import time
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from aiohttp import web
from msgspec.structs import replace

from shoal_router.api.answering import generating_route
from shoal_router.api.errors import openai_error
from shoal_router.api.info import VERSION, served_name
from shoal_router.api.logprobs import format_token_id, logprob_entries, mean_logprob
from shoal_router.api.openai_bodies import ChatBody, CompletionBody, StreamOptions
from shoal_router.api.reply import Reply
from shoal_router.api.route import Route, json_response, to_json
from shoal_router.request import Event, Finish, Token, ToolDelta
from shoal_router.service import Service

_Body = TypeVar("_Body", CompletionBody, ChatBody)

_DONE = b"data: [DONE]\n\n"


class _Choices(Reply[_Body]):
    """The envelope that completions and chat share."""

    error = openai_error
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __post_init__(self) -> None:
        self._stream_options = self.body.stream_options or StreamOptions()
        # All of a chunk that is the same for every token, up to its choices.
        self._chunk_start = b'data: %b,"choices":[' % to_json(self._envelope(self.chunk_object))[:-1]

    @abstractmethod
    def _choice(self, event: Event) -> dict[str, object]: ...

    def _get_prompt_token_ids(self, choice_index: int) -> list[int]:
        sequence = self.generation.choices[choice_index].sequence
        return sequence.tokens[: sequence.prompt_length]

    def whole(self, results: list[Event]) -> dict[str, object]:
        choices = [self._choice(result) | {"index": index} for index, result in enumerate(results)]
        return self._envelope(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def chunks(self, event: Event) -> bytes:
        has_output = event.text or event.reasoning or event.tool_calls or event.prompt_tokens
        if not (has_output or event.finish or self.generation.request.logprobs or self.body.return_token_ids):
            return b""
        usage = b""
        if self._stream_options.continuous_usage_stats:
            choice = self.generation.choices[event.index]
            usage = b',"usage":%b' % to_json(_counts(choice.sequence.prompt_length, choice.num_generated))
        return b"%b%b]%b}\n\n" % (self._chunk_start, to_json(self._choice(event)), usage)

    def closing(self) -> bytes:
        if not self._stream_options.include_usage:
            return _DONE
        return b'%b],"usage":%b}\n\n%b' % (self._chunk_start, to_json(self._usage()), _DONE)

    def _envelope(self, kind: str) -> dict[str, object]:
        return {
            "id": f"{self.id_prefix}-{self.body.request_id or self.id}",
            "object": kind,
            "created": int(time.time()),
            "model": served_name(self.service.launch.settings),
            "system_fingerprint": f"shoal-{VERSION}",
        }

    def _usage(self) -> dict[str, object]:
        generation = self.generation
        return _counts(generation.num_prompt_tokens, generation.num_generated_tokens) | {
            "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
        }


@dataclass
class Completions(_Choices[CompletionBody]):
    body_type = CompletionBody
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    # How many characters each choice has reported so far.
    _offsets: Counter[int] = field(default_factory=Counter)
    # The choices whose `prompt_token_ids` have been sent.
    _prompt_sent: set[int] = field(default_factory=set)

    def whole(self, results: list[Event]) -> dict[str, object]:
        if self.body.picks_best:
            best_of, n = self.generation.request.n, self.body.n or 1
            groups = (results[start : start + best_of] for start in range(0, len(results), best_of))
            results = [best for group in groups for best in sorted(group, key=mean_logprob, reverse=True)[:n]]
        return super().whole(results)

    def _choice(self, event: Event) -> dict[str, object]:
        echo, request = "", self.generation.request
        if event.prompt_tokens:
            prompt = request.prompts[event.index // request.n]
            is_whole = isinstance(prompt, str) and not request.truncate
            echo = str(prompt) if is_whole else "".join(token.text for token in event.prompt_tokens)
        choice: dict[str, object] = {
            "index": event.index,
            "text": echo + event.text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(event, echo),
            "finish_reason": event.finish and event.finish.reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
            if event.index not in self._prompt_sent:
                self._prompt_sent.add(event.index)
                choice["prompt_token_ids"] = self._get_prompt_token_ids(event.index)
        return choice

    def _logprobs(self, event: Event, echo: str) -> dict[str, object]:
        offsets = []
        offset = self._offsets[event.index]
        for token in event.prompt_tokens:
            offsets.append(min(offset, len(echo)))
            # The tokenizer may have added special tokens that the prompt's text does not hold.
            offset += 0 if token.special and not echo.startswith(token.text, offset) else len(token.text)
        offset = len(echo) or offset
        for token in event.tokens:
            offsets.append(offset)
            offset += 0 if token.special else len(token.text)
        self._offsets[event.index] = offset

        tokens = event.prompt_tokens + event.tokens
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: Token) -> dict[str, float | None]:
        """The likeliest tokens and the chosen one. Where two have one spelling, the likelier keeps it."""
        top: dict[str, float | None] = {}
        for other in (*token.top, token):
            top.setdefault(self._label(other), other.logprob)
        return top

    def _label(self, token: Token) -> str:
        """A token's text, or OpenAI's spelling of its bytes if they are not whole characters."""
        if self.body.return_tokens_as_token_ids:
            return format_token_id(token)
        data = self.service.tokenizer.token_bytes(token.id)
        is_whole = data.decode(errors="ignore").encode() == data
        return token.text if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


@dataclass
class ChatCompletions(_Choices[ChatBody]):
    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    # The choices whose role has been sent.
    _begun: set[int] = field(default_factory=set)
    # With hidden reasoning, for each choice: how many tokens were dropped, and those that may yet be part of a tag.
    _dropped_counts: Counter[int] = field(default_factory=Counter)
    _pending_tokens: dict[int, list[Token]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._hides_reasoning = self.body.hides_reasoning

    def whole(self, results: list[Event]) -> dict[str, object]:
        response = super().whole(list(map(self._remove_reasoning, results)) if self._hides_reasoning else results)
        if self.body.return_token_ids:
            response["prompt_token_ids"] = self._get_prompt_token_ids(0)
        return response

    def chunks(self, event: Event) -> bytes:
        is_first = not self._begun
        data = super().chunks(self._remove_reasoning(event) if self._hides_reasoning else event)
        if is_first and self.body.return_token_ids:
            prompt_token_ids = to_json(self._get_prompt_token_ids(0))
            return b'%b,"prompt_token_ids":%b}\n\n' % (data.removesuffix(b"}\n\n"), prompt_token_ids)
        return data

    def _remove_reasoning(self, event: Event) -> Event:
        """Removes its tokens too, since their logprobs and ids would reveal the text."""
        index = event.index
        tokens = self._pending_tokens.pop(index, []) + event.tokens
        drop_count = min(len(tokens), self.generation.choices[index].num_reasoning - self._dropped_counts[index])
        self._dropped_counts[index] += drop_count
        tokens = tokens[drop_count:]
        if not (event.text or event.tool_calls or event.finish):
            self._pending_tokens[index], tokens = tokens, []
        return replace(event, reasoning="", tokens=tokens)

    def _choice(self, event: Event) -> dict[str, object]:
        message: dict[str, object] = {"content": event.text}
        reason = event.finish and event.finish.reason
        if event.index not in self._begun:
            self._begun.add(event.index)
            message["role"] = "assistant"
        if event.reasoning:  # Clients read one name or the other.
            message["reasoning_content"] = message["reasoning"] = event.reasoning
        if event.tool_calls:
            message |= {"content": event.text or None} | self._calls(event.tool_calls)
        if event.finish is Finish.TOOL_CALLS and self.body.functions:
            reason = "function_call"
        choice: dict[str, object] = {
            "index": event.index,
            "delta" if self.body.stream else "message": message,
            "logprobs": None,
            "finish_reason": reason,
        }
        if self.body.logprobs:
            as_token_ids = bool(self.body.return_tokens_as_token_ids)
            choice["logprobs"] = {"content": logprob_entries(self.service.tokenizer, event.tokens, as_token_ids)}
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
        return choice

    def _calls(self, deltas: tuple[ToolDelta, ...]) -> dict[str, object]:
        calls: dict[int, dict[str, Any]] = {}
        for delta in deltas:
            if delta.index not in calls:
                call: dict[str, Any] = {"index": delta.index} if self.body.stream else {}
                if delta.name is None:
                    calls[delta.index] = call | {"function": {"arguments": ""}}
                else:
                    function = {"name": delta.name, "arguments": ""}
                    calls[delta.index] = call | {"id": delta.id, "type": "function", "function": function}
            calls[delta.index]["function"]["arguments"] += delta.arguments
        if self.body.functions:
            return {"function_call": calls[deltas[0].index]["function"]}
        return {"tool_calls": list(calls.values())}


def routes(service: Service) -> list[Route]:
    name = served_name(service.launch.settings)
    model = {"id": name, "object": "model", "created": 0, "owned_by": "shoal"}
    # Where vLLM's clients look for the context, and what Anthropic's read on this same path.
    model |= {"max_model_len": service.capacity.max_total_tokens}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}

    async def list_models(*_: object) -> web.Response:
        return json_response({"object": "list", "data": [model], "has_more": False})

    async def get_model(*_: object) -> web.Response:
        return json_response(model)

    return [
        generating_route(service, ChatCompletions, "/v1/chat/completions", "OpenAI: chat"),
        generating_route(service, Completions, "/v1/completions", "OpenAI: completions"),
        Route("GET", "/v1/models", "The one model served", list_models, error=openai_error),
        Route("GET", "/v1/models/{model:.+}", "That model, under any name", get_model, error=openai_error),
    ]


def _counts(num_prompt: int, num_generated: int) -> dict[str, object]:
    return {"prompt_tokens": num_prompt, "completion_tokens": num_generated, "total_tokens": num_prompt + num_generated}
