"""How each family of models writes tool calls and thinking, as data."""

import json
from dataclasses import dataclass
from typing import Any

from shoal_proto.errors import StartupError

NAME = "NAME"
ARGUMENTS = "ARGUMENTS"
IDENTIFIER = "IDENTIFIER"
PARAMETER_OPEN = "<parameter={}>\n"
PARAMETER_CLOSE = "\n</parameter>"
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as a trigger, first, call, between, call, ..., last. A model may space them otherwise."""

    # A chat template with all of these in its source has this format.
    signs: tuple[str, ...]
    # Any one of these starts the calls.
    triggers: tuple[str, ...]
    # Whether calls need no trigger at the start of the answer.
    may_be_bare: bool = False
    first: str = ""
    call: str
    # A call as the template writes it, if that has its id. The model may write either, and its id is discarded.
    call_with_id: str | None = None
    # None if the model makes one call at a time.
    between: str | None
    last: str = ""
    # Whether arguments are written as <parameter=key> elements, in place of a JSON object.
    tags_arguments: bool = False
    # The template refuses call ids of any other length.
    id_length: int | None = None
    # Whether the template looks for the tools in the system message.
    tools_in_system_message: bool = False

    @property
    def head(self) -> str:
        return self.call.partition(ARGUMENTS)[0]

    @property
    def heads(self) -> list[str]:
        """Each way to write what precedes the arguments. They differ only after the name."""
        return list(dict.fromkeys(call.partition(ARGUMENTS)[0] for call in (self.call, self.call_with_id) if call))

    @property
    def tail(self) -> str:
        return self.call.partition(ARGUMENTS)[2]

    @property
    def tails(self) -> list[str]:
        return list(dict.fromkeys(call.partition(ARGUMENTS)[2] for call in (self.call, self.call_with_id) if call))

    @property
    def markup_texts(self) -> list[str]:
        return [*self.triggers, self.first, *self.heads, *self.tails, self.between or "", self.last]

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """From each call's name and its decoded arguments."""
        texts = (self.head.replace(NAME, name) + self._write_arguments(values) + self.tail for name, values in calls)
        return "".join(self.triggers[:1]) + self.first + (self.between or "").join(texts) + self.last

    def _write_arguments(self, arguments: Any) -> str:
        if not self.tags_arguments or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        texts = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in arguments.values()
        )
        pairs = zip(arguments, texts, strict=True)
        return "".join(f"{PARAMETER_OPEN.format(key)}{text}{PARAMETER_CLOSE}\n" for key, text in pairs)


# The first whose signs fit is the template's.
CALL_FORMATS = {
    "qwen3-coder": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        triggers=("<tool_call>",),
        call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n<tool_call>",
        tags_arguments=True,
    ),
    "hermes": CallFormat(
        signs=("<tool_call>", '"arguments'),
        triggers=("<tool_call>",),
        call=f"\n{_JSON_CALL}\n</tool_call>",
        between="\n<tool_call>",
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        triggers=("[TOOL_CALLS]",),
        call="NAME[ARGS]ARGUMENTS",
        call_with_id="NAME[CALL_ID]IDENTIFIER[ARGS]ARGUMENTS",
        between="[TOOL_CALLS]",
        id_length=9,
    ),
    "mistral-json": CallFormat(
        signs=("[TOOL_CALLS]",),
        triggers=("[TOOL_CALLS]",),
        first="[",
        call=_JSON_CALL,
        call_with_id='{"name": "NAME", "arguments": ARGUMENTS, "id": "IDENTIFIER"}',
        between=", ",
        last="]",
        id_length=9,
    ),
    "phi4-mini": CallFormat(
        signs=("<|tool|>", "<|/tool|>"),
        triggers=("<|tool_call|>",),
        may_be_bare=True,
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]<|/tool_call|>",
        tools_in_system_message=True,
    ),
    "granite": CallFormat(
        signs=("<|start_of_role|>", "<|tool_call|>"),
        # Its template asks for the first, and Granite 3.1 writes the second.
        triggers=("<|tool_call|>", "<tool_call>"),
        may_be_bare=True,
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]",
    ),
    "llama3": CallFormat(
        signs=("<|start_header_id|>", '"parameters"'),
        triggers=("<|python_tag|>",),
        may_be_bare=True,
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
    ),
}
# For a model with no format of its own. With no trigger, it serves only calls that are forced.
PLAIN_CALLS = CallFormat(signs=(), triggers=(), may_be_bare=True, first="[", call=_JSON_CALL, between=", ", last="]")


@dataclass(frozen=True)
class Tags:
    open: str
    close: str
    # The newlines that the model writes around `close`, unless its chat template shows otherwise.
    before_close: str = ""
    after_close: str = ""


THINKING_TAGS = (Tags("<think>", "</think>", "\n", "\n\n"), Tags("[THINK]", "[/THINK]"))
# ERNIE 4.5 and Granite 3.3 put these around the answer that follows their thinking.
ANSWER_TAGS = Tags("<response>", "</response>")


def find_call_format(template: str, name: str | None) -> CallFormat:
    if name is None:
        fitting = (format for format in CALL_FORMATS.values() if all(sign in template for sign in format.signs))
        return next(fitting, PLAIN_CALLS)
    if name.lower() not in CALL_FORMATS:
        raise StartupError(f"--tool-parser is {name!r}, but must be one of {', '.join(sorted(CALL_FORMATS))}.")
    return CALL_FORMATS[name.lower()]


def find_thinking_tags(template: str) -> Tags | None:
    return next((tags for tags in THINKING_TAGS if tags.open in template or tags.close in template), None)
