"""From an input row to an HTTP request, and from the reply to an output row that depends on neither time nor chance."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import msgspec

from shoal.batch.fields import CHAT, COMPLETIONS, EMBEDDINGS, ROUTE_FIELDS, check_envelope, check_spelling, prepare_body
from shoal.batch.source import Line

Json = dict[str, Any]


@dataclass(frozen=True)
class Defaults:
    seed: int
    # What the flags give, by their names in a request.
    options: Json
    # Whether the file's rows are OpenAI's, which decides the form of a row that cannot be read.
    is_openai: bool


class Row(ABC):
    def __init__(self, line: Line, fields: Json, defaults: Defaults, fault: str | None) -> None:
        self._line, self._fields, self._defaults, self._fault = line, fields, defaults, fault

    @property
    @abstractmethod
    def ids(self) -> Json:
        """The fields that its output row starts with."""

    def request(self) -> tuple[str, Json]:
        """The path and the body. Raises a ValueError that says what is wrong with the row."""
        if self._fault:
            raise ValueError(self._fault)
        path, fields = self._route()
        body = {name: _whole(value) for name, value in prepare_body(path, fields).items()}
        if path == EMBEDDINGS:
            return path, body
        defaults = self._defaults.options | {"seed": int.from_bytes(self._derive("seed", 6))}
        return path, defaults | body | {"stream": False, "stream_options": None}

    @abstractmethod
    def answered(self, reply: Json) -> Json: ...

    @abstractmethod
    def failed(self, message: str, status: int | None = None, reply: Json | None = None) -> Json: ...

    @abstractmethod
    def _route(self) -> tuple[str, Json]: ...

    def _derive(self, purpose: str, num_bytes: int) -> bytes:
        return hashlib.sha256(f"{self._defaults.seed}/{self._line.row_number}/{purpose}".encode()).digest()[:num_bytes]

    def _id(self, prefix: str, *place: object) -> str:
        return prefix + self._derive("/".join(map(str, (prefix, *place))), 12).hex()

    def _settle_tool_calls(self, reply: Json) -> None:
        for choice in reply.get("choices", ()):
            for place, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
                call["id"] = self._id("call_", choice["index"], place)


class PlainRow(Row):
    @property
    def ids(self) -> Json:
        id = self._fields.get("id")
        return {"id": f"row-{self._line.row_number}" if id is None else id}

    def answered(self, reply: Json) -> Json:
        self._settle_tool_calls(reply)
        choices = [_plain_choice(choice) for choice in reply["choices"]]
        counts = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
        extras = {
            "prompt_token_ids": reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids"),
            "choices": choices if len(choices) > 1 else None,
        }
        return self.ids | choices[0] | counts | {name: value for name, value in extras.items() if value}

    def failed(self, message: str, status: int | None = None, reply: Json | None = None) -> Json:
        return self.ids | {"line": self._line.line_number, "error": message}

    def _route(self) -> tuple[str, Json]:
        check_spelling(self._fields, ("id", "prompt", "messages"))
        prompt, messages = self._fields.get("prompt"), self._fields.get("messages")
        if (prompt is None) == (messages is None):
            raise ValueError("The row must have `prompt` or `messages`, and only one of them.")
        if isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt):
            raise ValueError("`prompt` must be one text, or a list of token ids. A conversation goes in `messages`.")
        # The output has no response id, so a `request_id` is the user's own data.
        return COMPLETIONS if messages is None else CHAT, self._fields | {"request_id": None}


class OpenAIRow(Row):
    @property
    def ids(self) -> Json:
        id = self._fields.get("custom_id")
        return {"id": self._id("batch_req_"), "custom_id": f"row-{self._line.row_number}" if id is None else id}

    def answered(self, reply: Json) -> Json:
        self._settle_tool_calls(reply)
        for place, item in enumerate([reply, *reply.get("output", ())]):
            for name in item.keys() & {"id", "call_id"}:
                item[name] = self._id(item[name].rstrip("0123456789abcdef"), name, place)
        reply |= {name: 0 for name in ("created", "created_at", "completed_at") if name in reply}
        reply.pop("system_fingerprint", None)
        for name in reply["usage"].keys() & {"prompt_tokens_details", "input_tokens_details"}:
            reply["usage"][name] = dict.fromkeys(reply["usage"][name], 0)
        return self.ids | {"response": self._response(200, reply), "error": None}

    def failed(self, message: str, status: int | None = None, reply: Json | None = None) -> Json:
        details = (reply or {}).get("error")
        code = (details.get("code") or details.get("type")) if isinstance(details, dict) else None
        return self.ids | {
            "response": self._response(status, reply) if status else None,
            "error": {"code": code or "invalid_request_error", "message": message, "line": self._line.line_number},
            "line": self._line.line_number,
        }

    def _response(self, status: int, body: Json | None) -> Json:
        return {"status_code": status, "request_id": self._id("req_"), "body": body}

    def _route(self) -> tuple[str, Json]:
        path, body = self._fields.get("url"), self._fields.get("body")
        if str(self._fields.get("method", "POST")).upper() != "POST":
            raise ValueError("`method` must be POST.")
        if not isinstance(path, str) or path not in ROUTE_FIELDS:
            raise ValueError(f"`url` must be one of {', '.join(ROUTE_FIELDS)}.")
        if not isinstance(body, dict):
            raise ValueError("`body` must be a JSON object.")
        check_envelope(self._fields)
        return path, body


def row_of(line: Line, defaults: Defaults) -> Row:
    try:
        fields = line.fields()
    except ValueError as error:
        return (OpenAIRow if defaults.is_openai else PlainRow)(line, {}, defaults, str(error))
    return (OpenAIRow if is_openai(fields) else PlainRow)(line, fields, defaults, None)


def is_openai(fields: Json) -> bool:
    is_plain = "prompt" in fields or "messages" in fields
    return not is_plain and ("custom_id" in fields or ("url" in fields and "body" in fields))


def encode(output: Json) -> bytes:
    """One line, even for readers that also break lines where Unicode does."""
    data = msgspec.json.encode(output)
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"


def _whole(value: Any) -> Any:
    """pandas writes 64 as 64.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _plain_choice(choice: Json) -> Json:
    message = choice.get("message", {})
    extras = {
        "reasoning": message.get("reasoning_content"),
        "tool_calls": message.get("tool_calls"),
        "function_call": message.get("function_call"),
        "logprobs": choice.get("logprobs"),
        "token_ids": choice.get("token_ids"),
    }
    basics = {"text": choice.get("text") or message.get("content") or "", "finish_reason": choice["finish_reason"]}
    return basics | {name: value for name, value in extras.items() if value}
