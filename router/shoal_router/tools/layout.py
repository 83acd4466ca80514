"""What one reply may hold, in order: thinking, an answer, and tool calls."""

from dataclasses import dataclass, field
from enum import Enum, auto

from shoal_router.request import Chat, Format, Tool
from shoal_router.tools.arguments import Arguments
from shoal_router.tools.markup import Markup


class Thinking(Enum):
    """Where the prompt leaves the model."""

    OVER = auto()
    POSSIBLE = auto()
    BEGUN = auto()


@dataclass(frozen=True, eq=False)
class Layout:
    markup: Markup
    # Of the answer.
    format: Format | None = None
    thinking: Thinking = Thinking.OVER
    max_thinking_tokens: int | None = None
    # The tools that may be called, by name.
    tools: dict[str, Arguments] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = False
    # The part of a continued assistant message that the grammar and the parser read first: text, and ids of tags.
    prefill: tuple[str | int, ...] = ()
    # Whether the properties of a JSON format may come in any order, as those of a tool's arguments do.
    allows_any_key_order: bool = False

    @property
    def has_parts(self) -> bool:
        return bool(self.tools) or self.thinking is not Thinking.OVER

    @property
    def has_free_text(self) -> bool:
        return not (self.format or self.must_call)

    @property
    def is_constrained(self) -> bool:
        return bool(self.format or self.tools) or self.max_thinking_tokens is not None


def chat_layout(chat: Chat, format: Format | None, thinking: Thinking, markup: Markup) -> Layout:
    return Layout(
        markup,
        format,
        thinking,
        None if thinking is Thinking.OVER else chat.max_thinking_tokens,
        {tool.name: Arguments.of(tool, markup.calls.tags_arguments) for tool in callable_tools(chat)},
        must_call=chat.forces_call,
        is_parallel=chat.parallel_tool_calls and not chat.forced_tool and markup.calls.between is not None,
    )


def callable_tools(chat: Chat) -> list[Tool]:
    if chat.forced_tool:
        return [tool for tool in chat.tools if tool.name == chat.forced_tool]
    return [] if chat.tool_choice == "none" else chat.tools
