"""The body of Anthropic's Messages API, and the Request that it means."""

import base64
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from shoal_router.api.errors import refusal
from shoal_router.api.formats import TypedFormat
from shoal_router.api.openai_bodies import Thinking, check_allowed_callers, clear_reasoning
from shoal_router.api.options import Options
from shoal_router.api.refused import Refused, RefusedIfSet, refuse_unsupported
from shoal_router.api.route import to_json
from shoal_router.request import Chat, Image, Message, Request, Tool, ToolCall
from shoal_router.text.parts import concatenate_contents

_FIELD_NAMES = {"max_thinking_tokens": "thinking.budget_tokens", "reasoning_effort": "output_config.effort"}
_SIGNATURE_PREFIX = "shoal:"


class Base64Source(Struct, tag="base64"):
    media_type: str
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class TextSource(Struct, tag="text"):
    data: str


class TextBlock(Struct, tag="text"):
    text: str

    def part(self) -> str:
        return self.text


class ImageTransformations(Struct):
    oversized_image: Refused = "downsize"


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource
    transformations: ImageTransformations | None = None

    def part(self) -> Image:
        refuse_unsupported(self.transformations or ImageTransformations(), "transformations.")
        source = self.source
        return Image(source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}")


class Citations(Struct):
    enabled: bool | None = None


class DocumentBlock(Struct, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    def part(self) -> str:
        if self.citations and self.citations.enabled:
            raise refusal("messages", "has a document with `citations`, which are not supported")
        return "\n\n".join(filter(None, (self.title, self.context, self.source.data))) + "\n"


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None

    def get_reasoning(self) -> str:
        """A block whose text was omitted from the response has it in the signature."""
        if self.thinking or not (self.signature or "").startswith(_SIGNATURE_PREFIX):
            return self.thinking
        try:
            return base64.b64decode(str(self.signature).removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
        except ValueError:
            raise refusal("messages", "has a thinking block whose `signature` has been modified") from None


def encode_signature(reasoning: str) -> str:
    """Carries omitted reasoning to the next request, since the server stores nothing. It is not encrypted."""
    return _SIGNATURE_PREFIX + base64.b64encode(reasoning.encode()).decode()


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Another model's thoughts, which only it can read."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    toolset_name: Refused = None

    def call(self) -> ToolCall:
        refuse_unsupported(self, "tool_use.")
        return ToolCall(self.id, self.name, to_json(self.input).decode())


_Content = TextBlock | ImageBlock | DocumentBlock


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Content] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    toolset_name: Refused = None

    def message(self) -> Message:
        refuse_unsupported(self, "tool_result.")
        blocks = self.content if isinstance(self.content, list) else [TextBlock(self.content or "")]
        parts = [block.part() for block in blocks]
        if self.is_error or self.status == "failed":  # Chat templates have no field for it.
            parts = concatenate_contents([["Error:"], parts], " ")
        return Message("tool", parts, tool_call_id=self.tool_use_id)


_Block = _Content | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock


class OutputConfig(Struct):
    effort: str | None = None
    format: TypedFormat | None = None
    task_budget: Refused = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None
    # These two belong to system messages.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None

    @property
    def blocks(self) -> list[_Block]:
        if self.content is None:
            raise refusal("messages", f"has a {self.role} message with no `content`")
        return [TextBlock(self.content)] if isinstance(self.content, str) else self.content


class AnthropicTool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    type: str | None = None
    allowed_callers: list[str] | None = None

    def tool(self) -> Tool:
        if self.type not in (None, "custom") or self.input_schema is None:
            raise refusal("tools", f"has {self.name[:40]!r}, but only tools with an `input_schema` are supported")
        check_allowed_callers(self.allowed_callers)
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return Tool(self.name, self.description, self.input_schema | examples, bool(self.strict))


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"parallel_tool_calls": not self.disable_parallel_tool_use}
        if self.type != "tool":
            return options | {"tool_choice": "required" if self.type == "any" else self.type}
        if not self.name:
            raise refusal("tool_choice", "needs a `name`")
        return options | {"forced_tool": self.name}


class ThinkingTurns(Struct):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Meta(ge=0)] = 1


class ContextEdit(Struct):
    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | Literal["all"] | None = None

    @property
    def kept_turn_count(self) -> int | None:
        """None keeps the thinking of all turns."""
        keep = self.keep or ThinkingTurns("thinking_turns")
        return None if isinstance(keep, str) or keep.type == "all" else keep.value


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None

    def apply_edits(self, messages: list[Message]) -> list[Message]:
        counts = [count for edit in self.edits or [] if (count := edit.kept_turn_count) is not None]
        if not counts:
            return messages
        # An assistant turn includes its tool calls and their results: it ends at the next user message.
        turn_start, turn_starts = 0, set()
        for index, message in enumerate(messages):
            if message.role == "user":
                turn_start = index
            elif message.reasoning:
                turn_starts.add(turn_start)
        kept_starts = sorted(turn_starts, reverse=True)[: min(counts)]
        return clear_reasoning(messages, min(kept_starts, default=len(messages)))


class Resumption(Struct):
    type: Literal["disabled"]


class MessagesBody(Options, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"stop": "stop_sequences"}

    messages: list[Turn]
    system: str | list[TextBlock] | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: TypedFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    context_management: ContextManagement | None = None
    include_reasoning: bool | None = None
    resumption: Resumption | None = None
    compaction: RefusedIfSet = None
    container: Refused = None
    mcp_servers: Refused = None
    n: Refused = 1
    return_token_ids: Refused = None
    server_timeout_minutes: Refused = None
    thread: Refused = None

    def request(self) -> Request:
        formats = {"output_config.format": (self.output_config or OutputConfig()).format}
        return Request(prompts=[self.chat()], **self.options(_FIELD_NAMES, output_format=self.output_format, **formats))

    def chat(self) -> Chat:
        if not self.messages:
            raise refusal("messages", "must not be empty")
        turns = [Turn("system", self.system if isinstance(self.system, str) else [*self.system])] if self.system else []
        runs = groupby(turns + self._get_visible_turns(), lambda turn: turn.role)
        messages = [message for role, run in runs for message in _messages(role, list(run))]
        return Chat(
            (self.context_management or ContextManagement()).apply_edits(messages),
            tools=[tool.tool() for tool in self.tools or []],
            reasoning_effort=self._get_effort(),
            template_kwargs=self.chat_template_kwargs or {},
            **(self.tool_choice or AnthropicToolChoice()).options(),
            # On this API a model thinks only when it is asked to, and clients read the first block as the answer.
            **(self.thinking or Thinking("disabled")).options(),
        )

    def _get_visible_turns(self) -> list[Turn]:
        """Leaves out the system messages that have been cleared, or that have only an `output_config`."""
        last_user_index = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        return [
            turn
            for index, turn in enumerate(self.messages)
            if turn.role != "system"
            or (turn.content and not (turn.clear_at == "next_user_message" and index < last_user_index))
        ]

    def _get_effort(self) -> str | None:
        """The last system message that sets an effort overrides the request's."""
        configs = list(filter(None, [self.output_config, *(turn.output_config for turn in self.messages)]))
        for config in configs:
            refuse_unsupported(config, "output_config.")
        return next((config.effort for config in reversed(configs) if config.effort), None)


def _messages(role: str, turns: list[Turn]) -> list[Message]:
    """Turns of one role that follow each other are one turn. Each result of a tool in it is a message of its own."""
    blocks = [block for turn in turns for block in turn.blocks]
    parts = concatenate_contents(
        [block.part() for block in turn.blocks if isinstance(block, _Content)] for turn in turns
    )
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    calls = [block.call() for block in blocks if isinstance(block, ToolUseBlock)]
    if (results and role != "user") or (calls and role != "assistant"):
        raise refusal("messages", "may have `tool_use` only from the assistant, and `tool_result` only from the user")
    if results and not parts:
        return results
    reasoning = "\n".join(filter(None, (block.get_reasoning() for block in blocks if isinstance(block, ThinkingBlock))))
    return [*results, Message(role, parts, reasoning=reasoning or None, tool_calls=calls)]
