"""Renders chats with the model's template, in transformers' sandbox. Safe across threads."""

import inspect
import re
import secrets
from dataclasses import replace
from typing import Any

from msgspec import structs
from transformers import PreTrainedTokenizerFast

from shoal_proto.errors import InvalidRequestError, TemplateError
from shoal_router.request import Chat, Dialect, Format, Message, Tool, ToolCall
from shoal_router.text.controls import BREAK, Controls
from shoal_router.text.conversation import Conversation, Habits, get_prefill_text, is_system
from shoal_router.tools.layout import Thinking, callable_tools
from shoal_router.tools.markup import NEWLINES, Markup

_MAX_ERROR_CHARS = 300
_PROBE = "shoal_probe"
# These are rendered beside a request's own text, which must not contain them.
_TOOL_PROBE, _SYSTEM_PROBE = (f"probe_{secrets.token_hex(8)}" for _ in range(2))
# What templates call the variable that turns thinking on.
_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, tool_parser: str | None) -> None:
        self._tokenizer = tokenizer
        template, added = tokenizer.chat_template or "", tokenizer.added_tokens_decoder
        source = "".join(template.values()) if isinstance(template, dict) else template
        self.markup = markup = Markup(source, added, tool_parser)

        specials = [token.content for token in added.values() if token.special]
        # Some templates mark turns or tool calls with added tokens that are not flagged as special.
        others = [token.content for token in added.values() if token.content.strip() and token.content in source]
        self._controls = Controls([*specials, *others, *markup.ids], markup.calls.tags_arguments)
        self._conversation = Conversation(Habits(), markup.calls, self._controls, Controls(specials))
        self._reserved_names = {
            *inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"},
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations"),
        }
        # These also compile the template, so that no request waits for that.
        self._learn_habits()
        self._detect_roles_with_parts()
        self._detect_thinking_newlines()
        question = [Message("user", _PROBE)]
        self._has_thinking_switch = self._try(Chat(question, thinks=True)) != self._try(Chat(question, thinks=False))

    def render(self, chat: Chat, dialect: Dialect, format: Format | None = None) -> tuple[str, Thinking]:
        """The prompt, with a BREAK in each control token that the request spells."""
        field, kwargs_field = dialect.name_of("messages"), dialect.name_of("template_kwargs")
        if not self._tokenizer.chat_template:
            raise TemplateError(f"The model has no chat template for `{field}`. Send a plain prompt.", field)
        if taken := sorted(self._reserved_names & chat.template_kwargs.keys()):
            raise InvalidRequestError(f"`{kwargs_field}` cannot set `{taken[0]}`: the server does.", kwargs_field)
        try:
            text = self._apply(chat, format)
            if habits := self._find_omissions(chat, text):
                text = self._apply(chat, format, habits)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error)[:_MAX_ERROR_CHARS].replace(BREAK, "")
            raise TemplateError(f"The model's chat template failed on `{field}`: {reason}", field) from error

        if format and (prefill := get_prefill_text(chat)).strip():
            # The grammar continues after the prefill's trailing whitespace, which a template may have trimmed.
            text = text.rstrip() + prefill[len(prefill.rstrip()) :]
        tags, thinking = self.markup.thinking, self._thinking_after(text, chat)
        is_switched_on = any(map(chat.template_kwargs.get, _SWITCHES))
        if tags and thinking is not Thinking.OVER and _thinks(chat) is False and not is_switched_on:
            # The template has left it to the model, which is therefore shown a thought that is already over.
            if thinking is Thinking.BEGUN:
                return f"{text}\n{tags.close}\n\n", Thinking.OVER
            if not self._has_thinking_switch:
                return f"{text}{tags.open}\n\n{tags.close}\n\n", Thinking.OVER
        return text, thinking

    def _apply(self, chat: Chat, format: Format | None = None, habits: Habits | None = None) -> str:
        conversation = replace(self._conversation, habits=habits) if habits else self._conversation
        options: dict[str, Any] = dict.fromkeys(_SWITCHES, _thinks(chat))
        options["reasoning_effort"] = chat.reasoning_effort
        options = {name: value for name, value in options.items() if value is not None} | chat.template_kwargs
        return str(
            self._tokenizer.apply_chat_template(
                conversation.turns(chat, format),
                tools=conversation.tools(chat),
                tokenize=False,
                add_generation_prompt=not (chat.is_continued or chat.is_whole),
                continue_final_message=chat.is_continued,
                **{name: self._controls.in_json(value) for name, value in options.items()},
            )
        )

    def _find_omissions(self, chat: Chat, text: str) -> Habits | None:
        """The template's habits for this chat, if it leaves the tools or the system message out of its `text`.

        That can depend on the chat: on a flag in the system message, or on the role of the last message.
        """
        habits, first = self._conversation.habits, chat.messages[0]
        checks_tools = habits.shows_tools and bool(callable_tools(chat))
        checks_system = is_system(first) and any(
            isinstance(part, str) and part.strip() not in text for part in first.parts
        )
        if chat.is_whole or not (checks_tools or checks_system):
            return None
        probe = chat
        if checks_tools:
            probe = structs.replace(probe, tools=[Tool(_TOOL_PROBE)], forced_tool=chat.forced_tool and _TOOL_PROBE)
        if checks_system:
            system = structs.replace(first, content=[*first.parts, _SYSTEM_PROBE])
            probe = structs.replace(probe, messages=[system, *chat.messages[1:]])
        probe_text = self._try(probe)
        omits_tools = checks_tools and _TOOL_PROBE not in probe_text
        omits_system = checks_system and _SYSTEM_PROBE not in probe_text
        if not probe_text or not (omits_tools or omits_system):
            return None
        habits = replace(habits, shows_system=not omits_system)
        return replace(habits, shows_tools=False, expects_tools=True) if omits_tools else habits

    def _thinking_after(self, text: str, chat: Chat) -> Thinking:
        if chat.is_whole or not (tags := self.markup.thinking):
            return Thinking.OVER
        if (said := get_prefill_text(chat)).strip():
            return Thinking.BEGUN if said.rfind(tags.open) > said.rfind(tags.close) else Thinking.OVER
        end = text.rstrip()
        if end.endswith(tags.open):
            return Thinking.BEGUN
        return Thinking.OVER if end.endswith(tags.close) else Thinking.POSSIBLE

    def _learn_habits(self) -> None:
        """By trying the template. A remedy is kept only if it is needed and works, and later trials rely on it."""
        question, call = Message("user", "Hello"), ToolCall("123456789", "function", "{}")
        asked = [question, Message("assistant", "", tool_calls=[call])]
        probing = [question, Message("assistant", "", tool_calls=[ToolCall(call.id, _PROBE, "{}")])]
        reminded = [Message("system", "Hello"), question, Message("assistant", "Hi"), Message("system", _PROBE)]
        trials: list[tuple[Chat, dict[str, Any]]] = [
            (Chat([Message("user", _PROBE)]), {"wants_parts": True}),
            (Chat([question], [Tool(_PROBE)]), {"shows_tools": False}),
            (Chat(probing), {"shows_calls": False}),
            (Chat([*asked, Message("tool", _PROBE, tool_call_id=call.id)]), {"shows_results": False}),
            (Chat([*reminded, question]), {"shows_later_systems": False}),
        ]
        for chat, remedy in trials:
            known = self._conversation
            for conversation in (known, replace(known, habits=replace(known.habits, **remedy)), known):
                self._conversation = conversation
                if _PROBE in self._try(chat):
                    break

    def _detect_roles_with_parts(self) -> None:
        """A role qualifies if each of its text parts is rendered, and the list itself is not printed."""
        call = ToolCall("123456789", "function", "{}")

        def render_probe(probed_role: str) -> str:
            # Templates often treat the first message of a role differently, so each role occurs twice.
            roles = ["user", "assistant"] * 2 + ["user"]
            if probed_role == "system":
                roles = ["system", "user", "assistant", "system", "user"]
            messages = [Message(role, [_PROBE] * 2 if role == probed_role else "Hello") for role in roles]
            if probed_role == "tool":
                result = Message("tool", [_PROBE] * 2, tool_call_id=call.id)
                messages += [Message("assistant", "", tool_calls=[call]), result] * 2
            return self._try(Chat(messages))

        known, roles_with_parts = self._conversation, set()
        for role in ("system", "user", "assistant", "tool"):
            self._conversation = known
            joined = render_probe(role)
            self._conversation = replace(known, habits=replace(known.habits, roles_with_parts=frozenset([role])))
            separate = render_probe(role)
            if _PROBE in joined and all(separate.count(word) == joined.count(word) for word in (_PROBE, "type")):
                roles_with_parts.add(role)
        self._conversation = replace(known, habits=replace(known.habits, roles_with_parts=frozenset(roles_with_parts)))

    def _detect_thinking_newlines(self) -> None:
        """From how the template closes the thinking of an earlier turn, or else the empty one that turns it off."""
        if not (tags := self.markup.thinking):
            return
        question, answer = Message("user", _PROBE), Message("assistant", "Hi", reasoning=_PROBE)
        for chat in (Chat([question, answer], is_whole=True), Chat([question], thinks=False)):
            ending = self._try(chat).rpartition(_PROBE)[2]
            if match := re.search(rf"(\n?){re.escape(tags.close)}({NEWLINES})", ending):
                self.markup.thinking = replace(tags, before_close=match[1], after_close=match[2])
                return

    def _try(self, chat: Chat) -> str:
        try:
            return self._apply(chat)
        except Exception:  # A request that meets the same failure is told of it.
            return ""


def _thinks(chat: Chat) -> bool | None:
    if chat.max_thinking_tokens == 0:
        return False
    if chat.thinks is None and chat.reasoning_effort is not None:
        return chat.reasoning_effort != "none"
    return chat.thinks
