"""The body of OpenAI's Responses API, and the Request that it means."""

from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from shoal_router.api.errors import refusal
from shoal_router.api.formats import TypedFormat
from shoal_router.api.openai_bodies import Part, Reasoning, allow_only, check_allowed_callers, content_of
from shoal_router.api.options import Options, RequestId, given
from shoal_router.api.refused import Refused, refuse_unsupported
from shoal_router.request import Chat, Message, Request, Tool, ToolCall
from shoal_router.text.parts import concatenate_contents

_FIELD_NAMES = {
    "messages": "input",
    "max_thinking_tokens": "reasoning.max_tokens",
    "reasoning_effort": "reasoning.effort",
}


class Item(Struct):
    """Of a message, a function's call or output, or reasoning. A message need not give its type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None
    summary: list[Part] | None = None
    namespace: Refused = None

    def message(self) -> Message:
        refuse_unsupported(self, "input[].")
        match self:
            case Item("message", role=str(role), content=str() | list()):
                return Message(role, content_of(self.content, "input"))
            case Item("function_call", call_id=str(id), name=str(name)):
                return Message("assistant", "", tool_calls=[ToolCall(id, name, self.arguments or "{}")])
            case Item("function_call_output", call_id=str()) | Item("function_call_output", name=str()):
                return Message("tool", content_of(self.output, "input"), self.name, tool_call_id=self.call_id)
            case Item("reasoning", content=list() | None as parts):
                return Message("assistant", "", reasoning=_join_texts(parts) or _join_texts(self.summary))
            case Item("message" | "function_call" | "function_call_output" | "reasoning"):
                raise refusal("input", f"has a {self.type} item that lacks a field which it needs")
        raise refusal("input", f"has an item of type {self.type[:40]!r}, which is not supported")


class ResponsesTool(Struct, omit_defaults=True, rename={"is_async": "async"}):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    is_async: Refused = None

    def describe(self) -> dict[str, Any]:
        """The tool as a response repeats it."""
        return {name: getattr(self, name) for name in ("type", "name", "description", "parameters", "strict")}

    def tool(self) -> Tool:
        if self.type != "function" or self.name is None:
            raise refusal("tools", f"has one of type {self.type[:40]!r}: only functions with a `name` are supported")
        refuse_unsupported(self, "tools[].")
        check_allowed_callers(self.allowed_callers)
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponsesTool] = []


class Text(Struct):
    format: TypedFormat | None = None


class ImageOptions(Struct):
    context_compression: Literal["auto", "disabled"] | None = None


class PromptCacheOptions(Struct):
    prewarm: Refused = None


class ResponsesBody(Options, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"max_tokens": "max_output_tokens"}

    input: str | list[Item] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: Text | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    return_tokens_as_token_ids: bool | None = None
    metadata: dict[str, Any] | None = None
    request_id: RequestId | None = None
    image: ImageOptions | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    previous_response_id: Refused = None
    conversation: Refused = None
    background: Refused = None
    background_options: Refused = None
    context_management: Refused = None
    enable_response_messages: Refused = None
    moderation: Refused = None
    n: Refused = 1
    previous_input_messages: Refused = None
    prompt: Refused = None
    return_token_ids: Refused = None
    truncation: Refused = "disabled"

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    def request(self) -> Request:
        for field in given(self, "previous_response_id", "conversation"):
            raise refusal(field, "is not supported, since nothing is stored. Send the whole conversation as `input`")
        refuse_unsupported(self.prompt_cache_options or PromptCacheOptions(), "prompt_cache_options.")
        reasoning, field_names = self.reasoning or Reasoning(), _FIELD_NAMES
        if self.thinking_token_budget is not None:
            reasoning = replace(reasoning, max_tokens=self.thinking_token_budget)
            field_names = field_names | {"max_thinking_tokens": "thinking_token_budget"}
        options = self.options(field_names, **{"text.format": (self.text or Text()).format})
        chat = Chat(
            reasoning.apply_context(self._messages()),
            template_kwargs=self.chat_template_kwargs or {},
            # Agents pass one another their finished turns, and expect an answer to those.
            continues=isinstance(self.input, list) and self.input[-1].status in ("in_progress", "incomplete"),
            **self._tool_options(),
            **reasoning.options(),
        )
        return Request(
            prompts=[chat],
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or []),
            top_logprobs=self.top_logprobs or 0,
            **options,
        )

    def _messages(self) -> list[Message]:
        if self.input in (None, []):
            raise refusal("input", "must not be empty")
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = self.input if isinstance(self.input, list) else [Item(role="user", content=self.input)]
        for role, run in groupby((item.message() for item in items), attrgetter("role")):
            same_role = list(run)
            messages += [_merge_assistant_items(same_role)] if role == "assistant" else same_role
        return messages

    def _tool_options(self) -> dict[str, Any]:
        tools = [tool.tool() for tool in self.tools or []]
        options = {"tools": tools, **given(self, "parallel_tool_calls")}
        match self.tool_choice or "auto":
            case str(choice):
                return options | {"tool_choice": choice}
            case ResponsesToolChoice("function", name=str(name)):
                return options | {"forced_tool": name}
            case ResponsesToolChoice("allowed_tools", mode=mode, tools=allowed):
                return options | allow_only(tools, [tool.name for tool in allowed], mode or "auto")
        raise refusal("tool_choice", "needs a `name`")


def _merge_assistant_items(items: list[Message]) -> Message:
    """The reasoning, text and tool calls of one assistant turn arrive as separate items."""
    return Message(
        "assistant",
        concatenate_contents(item.parts for item in items),
        reasoning="\n".join(item.reasoning for item in items if item.reasoning) or None,
        tool_calls=[call for item in items for call in item.tool_calls],
    )


def _join_texts(parts: list[Part] | None) -> str | None:
    return "\n".join(part.text for part in parts or [] if part.text) or None
