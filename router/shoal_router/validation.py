"""The checks that every request passes, whichever API brought it."""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
import regex

from shoal_proto.errors import ContextLengthError, InvalidRequestError, ToolError
from shoal_proto.limits import MAX_LOGIT_BIASES
from shoal_proto.model import ModelDescription
from shoal_proto.sampling import BOUNDS
from shoal_proto.settings import Settings
from shoal_router.capacity import Capacity
from shoal_router.request import Chat, Format, Message, Prompt, Request
from shoal_router.tools.formats import CALL_FORMATS, CallFormat
from shoal_router.tools.layout import callable_tools
from shoal_router.tools.markup import WORD

MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 1024
MAX_SALT_CHARS = 1024
MAX_TOOLS = 512
# For a format, for all of a chat's tools together, and for its template's arguments.
MAX_SCHEMA_BYTES = 1 << 20
MAX_SCHEMA_DEPTH = 64
ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_FORMAT_VALUES = {
    "json": (dict, "a JSON Schema object"),
    "regex": (str, "a pattern"),
    "choice": (list, "a list of at least one string"),
    "grammar": (str, "a grammar's text"),
}
_NO_GRAMMARS = "needs a grammar, but the server was started with --disable-grammar-support"


class Validator:
    def __init__(self, request: Request, settings: Settings, model: ModelDescription, capacity: Capacity) -> None:
        self._request = request
        self._settings = settings
        self._model = model
        self._capacity = capacity

    def check_options(self) -> None:
        """Those that are quick to check."""
        request, settings = self._request, self._settings
        for field, (least, most) in BOUNDS.items():
            self._check_range(field, getattr(request, field), least, most)
        self._check_range("seed", request.seed, -(2**63), 2**64 - 1)
        self._check_range("n", request.n, 1, settings.max_best_of)
        self._check_range("top_logprobs", request.top_logprobs, 0, settings.max_top_n_tokens)
        self._check_range("truncate", request.truncate, 1, self._capacity.max_input_tokens)
        # Echoing with no output is how a text is scored.
        if request.max_tokens is not None and request.max_tokens < (0 if request.echo else 1):
            raise self._refusal("max_tokens", "must be at least 1")
        if len(request.cache_salt or "") > MAX_SALT_CHARS:
            raise self._refusal("cache_salt", f"must have at most {MAX_SALT_CHARS} characters")

        self._check_count("stop", request.stop, settings.max_stop_sequences)
        if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in request.stop):
            raise self._refusal("stop", f"strings must have from 1 to {MAX_STOP_CHARS} characters")
        self._check_count("stop_token_ids", request.stop_token_ids, MAX_STOP_TOKENS)
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_count("logit_bias", request.logit_bias, MAX_LOGIT_BIASES)
        self._check_ids("logit_bias", request.logit_bias)
        for bias in request.logit_bias.values():
            self._check_range("logit_bias", bias, -100, 100)

        if not request.prompts:
            raise self._refusal("prompt", "must not be empty")
        self._check_count("prompts", request.prompts, settings.max_client_batch_size)
        if (count := len(request.prompts) * request.n) > (most := self._capacity.max_sequences):
            field = "n" if request.n > 1 else "prompts"
            raise self._refusal(field, f"asks for {count} sequences, but the server takes at most {most} at once")

    def check_format(self, format: Format) -> None:
        if self._settings.disable_grammar_support:
            raise self._refusal("format", _NO_GRAMMARS)
        kind, description = _FORMAT_VALUES[format.kind]
        is_choice = isinstance(format.value, list) and {*map(type, format.value)} == {str}
        if not isinstance(format.value, kind) or (kind is list and not is_choice):
            raise self._refusal("format", f"must hold {description}")
        self._check_json("format", format.value)

    def check_prompt(self, prompt: Prompt, max_chars: int) -> None:
        """What can be told without tokenising. No text of more than `max_chars` can fit."""
        if isinstance(prompt, Chat):
            self.check_chat(prompt)
        elif not prompt:
            raise self._refusal("prompt", "must not be empty")
        if (num_chars := count_chars(prompt)) > max_chars and not self._request.truncate:
            raise self._too_long(prompt, f"{num_chars} characters")

    def check_chat(self, chat: Chat) -> None:
        if not chat.messages:
            raise self._refusal("messages", "must not be empty")
        if sum(1 + len(message.tool_calls) for message in chat.messages) > self._capacity.max_input_tokens:
            raise self._too_long(chat, "more messages and calls than that")
        if any(message.role not in ROLES for message in chat.messages):
            raise self._refusal("messages", f"has a `role` that is none of {', '.join(ROLES)}")
        if any(message.tool_calls and message.role != "assistant" for message in chat.messages):
            raise self._refusal("messages", "has tool calls in a message that is not the assistant's")
        self._check_range("max_thinking_tokens", chat.max_thinking_tokens, 0, 2**31 - 1)
        if chat.reasoning_effort not in (None, *EFFORTS):
            raise self._refusal("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        if chat.template_kwargs:
            self._check_json("template_kwargs", chat.template_kwargs)
        if chat.tools or chat.forces_call:
            self._check_tools(chat)

    def check_images(self) -> None:
        if not self._model.takes_images:
            raise self._refusal("messages", "has an image, but this model takes only text")
        if self._request.truncate:
            raise self._refusal("truncate", "cannot be used with images")

    def check_reply(self, chat: Chat, calls: CallFormat, can_think: bool) -> None:
        """Whether this model and server can give the reply that a chat asks for."""
        if callable_tools(chat) and not chat.forces_call and not calls.triggers:
            complaint = (
                "leaves it to the model whether to call a tool, but this model's chat template shows no known format "
                f"for calls. Require a call, name a tool, or start the server with --tool-parser "
                f"{'|'.join(sorted(CALL_FORMATS))}"
            )
            raise self._refusal("tool_choice", complaint, ToolError)
        if self._settings.disable_grammar_support:
            if chat.forces_call:
                raise self._refusal("tool_choice", _NO_GRAMMARS, ToolError)
            if any(tool.strict for tool in callable_tools(chat)):
                raise self._refusal("tools", f"has a strict tool, which {_NO_GRAMMARS}", ToolError)
            if can_think and chat.max_thinking_tokens is not None:
                raise self._refusal("max_thinking_tokens", _NO_GRAMMARS)

    def check_tokens(self, prompt: Prompt, tokens: list[int]) -> None:
        if not tokens:
            raise self._refusal(field_of(prompt), "must have at least one token")
        if len(tokens) > (most := self._capacity.max_input_tokens):
            # Past twice the limit, tokens are no longer counted.
            raise self._too_long(prompt, f"{len(tokens)} tokens" if len(tokens) <= 2 * most else f"over {2 * most}")
        self._check_ids(field_of(prompt), tokens)

    def _check_tools(self, chat: Chat) -> None:
        self._check_count("tools", chat.tools, MAX_TOOLS)
        self._check_json("tools", [[tool.description, tool.parameters] for tool in chat.tools], chat.tool_prompt)
        names: set[str] = set()
        for tool in chat.tools:
            if not regex.fullmatch(WORD, tool.name):
                complaint = f"has the name {tool.name[:40]!r}, but a name is 1 to 128 letters, digits and _-.:/"
            elif tool.name in names:
                complaint = f"has two tools with the name {tool.name!r}"
            elif (tool.parameters or {}).get("type", "object") != "object":
                complaint = f"has parameters for {tool.name!r} whose type is not `object`"
            else:
                names.add(tool.name)
                continue
            raise self._refusal("tools", complaint, ToolError)
        if chat.forced_tool is not None and chat.forced_tool not in names:
            complaint = f"names {chat.forced_tool[:128]!r}, which is not one of the tools"
            raise self._refusal("tool_choice", complaint, ToolError)
        if not callable_tools(chat) and chat.forces_call:
            raise self._refusal("tool_choice", "requires a call, but there are no tools", ToolError)

    def _check_json(self, field: str, *values: Any) -> None:
        try:
            size = sum(len(msgspec.json.encode(value)) for value in values)
        except UnicodeEncodeError:
            raise self._refusal(field, "has text that is not valid Unicode") from None
        except RecursionError:
            size = 0  # Refused below.
        if size > MAX_SCHEMA_BYTES:
            raise self._refusal(field, f"must have at most {MAX_SCHEMA_BYTES:,} bytes of JSON, but has {size:,}")
        level: Collection[Any] = values
        for _ in range(MAX_SCHEMA_DEPTH):
            nested = (value for value in level if isinstance(value, dict | list))
            level = [part for value in nested for part in (value.values() if isinstance(value, dict) else value)]
        if any(isinstance(value, dict | list) for value in level):
            raise self._refusal(field, f"must be nested at most {MAX_SCHEMA_DEPTH} deep")

    def _check_range(self, field: str, value: float | None, least: float, most: float) -> None:
        if value is not None and not least <= value <= most:
            raise self._refusal(field, f"must be from {least} to {most}, but is {value}")

    def _check_count(self, field: str, values: Collection[object], most: int) -> None:
        if len(values) > most:
            raise self._refusal(field, f"must have at most {most} entries, but has {len(values)}")

    def _check_ids(self, field: str, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._model.vocab_size:
            raise self._refusal(field, f"must hold only token ids from 0 to {self._model.vocab_size - 1}")

    def _too_long(self, prompt: Prompt, size: str) -> InvalidRequestError:
        most = self._capacity.max_input_tokens
        return self._refusal(field_of(prompt), f"must have at most {most} tokens, but has {size}", ContextLengthError)

    def _refusal(
        self, field: str, complaint: str, kind: type[InvalidRequestError] = InvalidRequestError
    ) -> InvalidRequestError:
        name = self._request.dialect.name_of(field)
        return kind(f"`{name}` {complaint}.", name)


def count_chars(prompt: Prompt, get_length: Callable[[str], int] = len) -> int:
    if isinstance(prompt, Chat):
        return sum(_count_message_chars(message, get_length) for message in prompt.messages)
    return get_length(prompt) if isinstance(prompt, str) else 0


def _count_message_chars(message: Message, get_length: Callable[[str], int]) -> int:
    calls = (text for call in message.tool_calls for text in (call.id, call.name, call.arguments))
    texts = (*message.parts, *calls, message.name, message.reasoning, message.tool_call_id)
    return sum(get_length(text) for text in texts if isinstance(text, str))


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
