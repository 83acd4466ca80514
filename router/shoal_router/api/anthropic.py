"""Anthropic's API: /v1/messages, and counting its tokens."""

import msgspec
from aiohttp import web

from shoal_proto.errors import ShoalError
from shoal_router.api.answering import chat_tokens, generating_route
from shoal_router.api.anthropic_bodies import MessagesBody, encode_signature
from shoal_router.api.blocks import Block, BlockReply
from shoal_router.api.errors import anthropic_error
from shoal_router.api.info import served_name
from shoal_router.api.reply import named_event
from shoal_router.api.route import Route, json_response
from shoal_router.request import Finish
from shoal_router.service import Service

_REASONS = {
    Finish.END_TOKEN: "end_turn",
    Finish.STOP_STRING: "stop_sequence",
    Finish.LENGTH: "max_tokens",
    Finish.TOOL_CALLS: "tool_use",
}
# A delta's type, and the field that holds its piece.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(BlockReply[MessagesBody]):
    body_type = MessagesBody
    error = anthropic_error
    keep_alive = named_event({"type": "ping"})

    @property
    def hides_reasoning(self) -> bool:
        return self.body.include_reasoning is False

    def so_far(self) -> object:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": served_name(self.service.launch.settings),
            "content": [self._format_block(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> bytes:
        return named_event({"type": "message_start", "message": self.so_far()})

    def block_start(self, block: Block) -> bytes:
        content = self._format_block(block)
        return named_event({"type": "content_block_start", "index": block.index, "content_block": content})

    def block_delta(self, block: Block, piece: str) -> bytes:
        return b"" if self._is_omitted(block) else _format_delta(block, *_DELTAS[block.kind], piece)

    def block_stop(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if self._is_omitted(block):
            return _format_delta(block, "signature_delta", "signature", encode_signature(block.text)) + stop
        return stop

    def closing(self) -> bytes:
        delta = named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return delta + named_event({"type": "message_stop"})

    def failure(self, error: ShoalError) -> bytes:
        return named_event(anthropic_error(error)[1])

    def _is_omitted(self, block: Block) -> bool:
        return block.kind == "reasoning" and bool(self.body.thinking and self.body.thinking.is_omitted)

    def _format_block(self, block: Block) -> dict[str, object]:
        if self._is_omitted(block):
            return {"type": "thinking", "thinking": "", "signature": block.text and encode_signature(block.text)}
        return _content(block)

    def _ending(self) -> dict[str, object]:
        # To the client, a stop string from the model's generation_config.json is the model ending its turn.
        if self.stop_string and self.stop_string not in self.generation.request.stop:
            return {"stop_reason": "end_turn", "stop_sequence": None}
        return {"stop_reason": self.finish and _REASONS[self.finish], "stop_sequence": self.stop_string}

    def _usage(self) -> dict[str, int]:
        """Here `input_tokens` leaves out those that were cached."""
        num_cached = self.generation.num_cached_tokens
        return {
            "input_tokens": self.generation.num_prompt_tokens - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generation.num_generated_tokens if self.finish else 0,
        }


def routes(service: Service) -> list[Route]:
    async def count(http: web.Request, body: MessagesBody) -> web.Response:
        tokenized = await chat_tokens(service, http, body.request)
        return json_response({"input_tokens": len(tokenized.ids)})

    return [
        generating_route(service, Messages, "/v1/messages", "Anthropic: messages"),
        Route("POST", "/v1/messages/count_tokens", "Anthropic: count tokens", count, MessagesBody, anthropic_error),
    ]


def _format_delta(block: Block, delta_type: str, field: str, value: str) -> bytes:
    delta = {"type": delta_type, field: value}
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _content(block: Block) -> dict[str, object]:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """The model's own JSON, digit for digit. A call that is only begun, or that the token limit cut, has none."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {}
