"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec import Raw

from shoal_proto.errors import ShoalError
from shoal_router.api.answering import generating_route
from shoal_router.api.blocks import Block, BlockReply
from shoal_router.api.errors import openai_error
from shoal_router.api.info import served_name
from shoal_router.api.logprobs import logprob_entries
from shoal_router.api.reply import named_event
from shoal_router.api.responses_bodies import ResponsesBody
from shoal_router.api.route import Route
from shoal_router.request import Event, Finish, Token
from shoal_router.service import Service

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# What a block's content is called in the types of events.
_CONTENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


@dataclass
class Responses(BlockReply[ResponsesBody]):
    body_type = ResponsesBody
    error = openai_error

    _created_s: float = field(default_factory=time.time)
    _numbers: Iterator[int] = field(default_factory=count)
    # Tokens with logprobs, how many of them are sent or were thinking, and the logprobs of each block of text.
    _tokens: list[Token] = field(default_factory=list)
    _num_passed: int = 0
    _logprobs: dict[int, list[Raw]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.id = self.body.request_id or self.id

    @property
    def hides_reasoning(self) -> bool:
        return self.body.hides_reasoning

    @property
    def _is_cut(self) -> bool:
        return self.finish is Finish.LENGTH

    def so_far(self) -> object:
        generation = self.generation
        num_prompt, num_generated = generation.num_prompt_tokens, generation.num_generated_tokens
        return self._response("incomplete" if self._is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": [self._item(block, self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": num_prompt,
                "input_tokens_details": {"cached_tokens": generation.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": num_generated,
                "output_tokens_details": {"reasoning_tokens": generation.num_reasoning_tokens},
                "total_tokens": num_prompt + num_generated,
            },
        }

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def chunks(self, event: Event) -> bytes:
        if self.generation.request.logprobs:
            self._tokens += event.tokens
            self._num_passed = max(self._num_passed, self.generation.num_reasoning_tokens)
        return super().chunks(event)

    def block_start(self, block: Block) -> bytes:
        data = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        return data if block.call else data + self._block_event("content_part.added", block, part=self._part(block))

    def block_delta(self, block: Block, piece: str) -> bytes:
        if block.kind != "text":
            return self._block_event(f"{_CONTENTS[block.kind]}.delta", block, delta=piece)
        tokens = [token for token in self._tokens[self._num_passed :] if not token.special]
        logprobs = logprob_entries(self.service.tokenizer, tokens, bool(self.body.return_tokens_as_token_ids))
        self._num_passed = len(self._tokens)
        self._logprobs.setdefault(block.index, []).extend(logprobs)
        return self._block_event("output_text.delta", block, delta=piece, logprobs=logprobs)

    def block_stop(self, block: Block) -> bytes:
        done = f"{_CONTENTS[block.kind]}.done"
        if block.call:
            data = self._block_event(done, block, name=block.call.name, arguments=block.text)
        else:
            data = self._block_event(done, block, text=block.text, logprobs=self._logprobs.get(block.index, []))
            data += self._block_event("content_part.done", block, part=self._part(block))
        item = self._item(block, self._status(block))
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> bytes:
        return self._event("incomplete" if self._is_cut else "completed", response=self.so_far())

    def failure(self, error: ShoalError) -> bytes:
        details = {"code": "server_error", "message": str(error)}
        # The second `error` is what makes OpenAI's client raise.
        return self._event("failed", response=self._response("failed") | {"error": details}, error=details)

    def _response(self, status: str) -> dict[str, object]:
        body = self.body
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(self._created_s),
            "model": served_name(self.service.launch.settings),
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": body.tool_choice or "auto",
            "tools": [tool.describe() for tool in body.tools or []],
        }

    def _status(self, block: Block) -> str:
        return "incomplete" if self._is_cut and block is self.blocks[-1] else "completed"

    def _item(self, block: Block, status: str) -> dict[str, object]:
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return {"type": "function_call", **item, "call_id": call.id, "name": call.name, "arguments": block.text}
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, block: Block) -> dict[str, object]:
        part: dict[str, object] = {"type": _CONTENTS[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": self._logprobs.get(block.index, [])}
        return part

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _block_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        if not block.call:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


def routes(service: Service) -> list[Route]:
    return [generating_route(service, Responses, "/v1/responses", "OpenAI: responses")]
