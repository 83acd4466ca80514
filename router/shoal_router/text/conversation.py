"""A Chat as a template takes it: plain data, with whatever the template would leave out written into the text."""

import hashlib
import json
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import msgspec
from msgspec.structs import replace

from shoal_router.request import Chat, Format, Image, Message, Tool, ToolCall
from shoal_router.text.controls import Controls
from shoal_router.text.parts import (
    Fragment,
    assemble_parts,
    concatenate_contents,
    join_text_parts,
    split_into_fragments,
)
from shoal_router.tools.formats import CallFormat
from shoal_router.tools.layout import callable_tools

Turn = dict[str, Any]

_TOOL_PROMPT = "You can call these tools:"
_FORMAT_PROMPTS = {
    "json": "JSON that fits this schema",
    "regex": "text that matches this pattern",
    "choice": "one of these",
    "grammar": "text that fits this grammar",
}


@dataclass(frozen=True)
class Habits:
    """What a template does with what it is given."""

    wants_parts: bool = False
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    shows_later_systems: bool = True
    shows_system: bool = True
    # Whether the model was trained on a list of tools, though the template omits it from this chat.
    expects_tools: bool = False
    # The roles for which it iterates over a list of text parts, and so decides what separates them.
    roles_with_parts: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Conversation:
    habits: Habits
    calls: CallFormat
    controls: Controls
    # The model's own turns may hold markup that it wrote, such as the tags around its thinking.
    assistant_controls: Controls

    def tools(self, chat: Chat) -> list[Any] | None:
        if not callable_tools(chat) or not self.habits.shows_tools:
            return None
        return [{"type": "function", "function": self._tool(tool)} for tool in chat.tools]

    def turns(self, chat: Chat, format: Format | None) -> list[Turn]:
        names = {call.id: call.name for message in chat.messages for call in message.tool_calls}
        turns: list[Turn] = []
        follows_result = False
        messages = chat.messages if self.habits.shows_later_systems else _with_one_system(chat.messages)
        for message in messages if self.habits.shows_system else _move_system_to_user(messages):
            turn = self._turn(message, names.get(message.tool_call_id or ""))
            is_result = message.role == "tool" and not self.habits.shows_results
            if is_result:
                turn = {"role": "user", "content": [f"Result of {turn.get('name', 'the call')}: ", *turn["content"]]}
            # A template with no role for results may still demand that user and assistant alternate.
            if follows_result and turn["role"] == "user":
                turns[-1]["content"] += ["\n\n", *turn["content"]]
            else:
                turns += self._with_calls(turn, message.tool_calls)
            follows_result = is_result
        if tools := callable_tools(chat):
            self._add_tools(turns, tools, chat.tool_prompt)
            if format and not chat.forces_call and chat.messages[-1].role == "tool":
                turns[-1]["content"].append(self._format_prompt(format))
        return [turn | {"content": self._content(turn["content"])} for turn in turns]

    def _turn(self, message: Message, called: str | None) -> Turn:
        controls = self.assistant_controls if message.role == "assistant" else self.controls
        role = "system" if is_system(message) else message.role
        parts = message.parts
        if role not in self.habits.roles_with_parts or _splits_control_token(parts, controls):
            parts = join_text_parts(parts)
        optional = {
            "name": message.name or called,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
        }
        return {
            "role": role,
            "content": split_into_fragments(
                controls.in_text(part) if isinstance(part, str) else part for part in parts
            ),
            **{key: self.controls.in_text(text) for key, text in optional.items() if text},
        }

    def _with_calls(self, turn: Turn, calls: list[ToolCall]) -> list[Turn]:
        if not calls:
            return [turn]
        if len(calls) > 1 and self.calls.between is None:
            later = (self._with_calls({"role": "assistant", "content": []}, [call]) for call in calls[1:])
            return [*self._with_calls(turn, calls[:1]), *(turn for (turn,) in later)]
        functions = [{"name": self.controls.in_text(call.name), "arguments": self._arguments(call)} for call in calls]
        if self.habits.shows_calls:
            ids = (self.controls.in_text(self._call_id(call.id)) for call in calls)
            pairs = zip(ids, functions, strict=True)
            return [turn | {"tool_calls": [{"id": id, "type": "function", "function": call} for id, call in pairs]}]
        written = self.calls.write([(call["name"], call["arguments"]) for call in functions])
        return [turn | {"content": [*turn["content"], written]}]

    def _arguments(self, call: ToolCall) -> Any:
        try:
            return self.controls.in_json(msgspec.json.decode(call.arguments or "{}"))
        except (msgspec.DecodeError, RecursionError):  # Agents send a broken call back, for the model to mend.
            return self.controls.in_text(call.arguments)

    def _call_id(self, id: str) -> str:
        length = self.calls.id_length
        if length is None or (len(id) == length and id.isalnum()):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:length]

    def _tool(self, tool: Tool) -> dict[str, Any]:
        parameters = tool.parameters or {"type": "object", "properties": {}}
        return self.controls.in_json(
            {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        )

    def _add_tools(self, turns: list[Turn], tools: list[Tool], tool_prompt: str | None) -> None:
        text = self.controls.in_text(tool_prompt or "")
        if not self.habits.shows_tools:
            listed = _to_json(list(map(self._tool, tools)))
            example = self.calls.write([("tool_name", {"parameter": "value"})])
            instructions = f"{listed}\nWrite a call like this: {example}"
            if self.calls.tools_in_system_message:
                if turns[0]["role"] != "system":
                    turns.insert(0, {"role": "system", "content": ["You are a helpful assistant with some tools."]})
                turns[0]["tools"] = listed
            elif self.habits.expects_tools and turns[0]["role"] == "system":
                # Given them in the user's message, SmolLM3 describes a call instead of making one.
                turns[0]["content"].append(f"\n\n{_TOOL_PROMPT}\n{instructions}")
            else:
                text = f"{text or _TOOL_PROMPT}\n{instructions}"
        if not text:
            return
        if question := next((turn for turn in reversed(turns) if turn["role"] == "user"), None):
            question["content"].append(f"\n\n{text}")
        else:
            turns.insert(turns[0]["role"] == "system", {"role": "user", "content": [text]})

    def _format_prompt(self, format: Format) -> str:
        """A model that knows of no way to answer but prose, which the grammar forbids, calls a tool again instead."""
        value = format.value if isinstance(format.value, str) else _to_json(format.value)
        text = f"\n\nIf that is all you need, answer now with {_FORMAT_PROMPTS[format.kind]}:\n{value}"
        return self.controls.in_text(text)

    def _content(self, fragments: list[Fragment]) -> str | list[dict[str, str]]:
        parts = assemble_parts(fragments) or [""]
        if len(parts) == 1 and isinstance(parts[0], str) and not self.habits.wants_parts:
            return parts[0]
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


def get_prefill_text(chat: Chat) -> str:
    """The text of the final assistant message, if the model continues it."""
    parts = join_text_parts(chat.messages[-1].parts) if chat.is_continued else []
    return "".join(part for part in parts if isinstance(part, str))


def is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _with_one_system(messages: list[Message]) -> list[Message]:
    contents = [message.parts for message in filter(is_system, messages)]
    others = list(filterfalse(is_system, messages))
    return [Message("system", concatenate_contents(contents)), *others] if contents else others


def _move_system_to_user(messages: list[Message]) -> list[Message]:
    """Puts the instructions at the start of the last user message."""
    system, *others = _with_one_system(messages)
    index = max((index for index, message in enumerate(others) if message.role == "user"), default=None)
    if index is None:
        return [Message("user", system.content), *others]
    others[index] = replace(others[index], content=concatenate_contents([system.parts, others[index].parts]))
    return others


def _splits_control_token(parts: list[str | Image], controls: Controls) -> bool:
    """Whether a template that concatenates the parts, trimmed or not, would form a control token across two."""
    texts = [part.strip() for part in parts if isinstance(part, str)]
    return len(texts) > 1 and controls.in_text("".join(texts)) != "".join(map(controls.in_text, texts))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
