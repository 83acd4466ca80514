"""The bodies of OpenAI's completions and chat requests, and the Request that each one means."""

from typing import Any, ClassVar, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from shoal_router.api.errors import refusal
from shoal_router.api.options import Options, RequestId, given
from shoal_router.api.refused import Refused, RefusedIfSet, refuse_unsupported
from shoal_router.api.route import to_json
from shoal_router.request import Chat, Image, Message, Prompt, Request, Tool, ToolCall


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Options, kw_only=True):
    stream_options: StreamOptions | None = None
    n: int | None = None
    request_id: RequestId | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(Body, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"max_tokens": "max_completion_tokens"}

    prompt: str | list[str | int | list[int]]
    max_completion_tokens: int | None = None
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    suffix: Refused = None
    tools: Refused = None
    thinking_token_budget: RefusedIfSet = None
    add_special_tokens: Refused = True

    @property
    def picks_best(self) -> bool:
        return self.best_of not in (None, 1, self.n)

    def request(self) -> Request:
        names = {"top_logprobs": "logprobs", "prompts": "prompt", "n": "best_of" if self.picks_best else "n"}
        options = self.options(names) | given(self, "n")
        if self.picks_best:
            if self.stream or not 0 < options.get("n", 1) < cast(int, self.best_of):
                raise refusal("best_of", "must be at least `n`, which must be at least 1, and cannot be streamed")
            options["n"] = self.best_of
        return Request(
            prompts=self._prompts(),
            echo=bool(self.echo),
            returns_prompt_token_ids=bool(self.return_token_ids),
            logprobs=self.logprobs is not None or self.picks_best,
            top_logprobs=self.logprobs or 0,
            **options,
        )

    def _prompts(self) -> list[Prompt]:
        kinds = {int} if isinstance(self.prompt, str) else set(map(type, self.prompt))
        if int in kinds and len(kinds) > 1:
            raise refusal("prompt", "must not mix token ids with whole prompts")
        return cast(list[Prompt], [self.prompt] if int in kinds else self.prompt)


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class Part(Struct):
    """A part of a message, in chat's form or in that of Responses."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    detail: str | None = None
    file_id: str | None = None

    def content(self, field: str) -> str | Image:
        match self:
            case Part("text" | "input_text" | "output_text", text=str(text)) | Part("refusal", refusal=str(text)):
                return text
            case Part(detail="low") | Part(image_url=ImageUrl(detail="low")):
                raise refusal(field, "has an image whose `detail` is low, but the model sees every image in full")
            case Part("input_image", file_id=str()):
                raise refusal(field, "has an image with a `file_id`, but no files are stored. Send an `image_url`")
            case Part("image_url" | "input_image", image_url=str(url) | ImageUrl(url)):
                return Image(url)
        complaint = f"has a part of type {self.type[:40]!r}: only parts with a `text` or an `image_url` are supported"
        raise refusal(field, complaint)


def content_of(content: str | list[Part] | None, field: str) -> str | list[str | Image]:
    return [part.content(field) for part in content] if isinstance(content, list) else content or ""


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    # TGI's name for `parameters`.
    arguments: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or self.arguments, bool(self.strict))


class ChatTool(Struct):
    type: Literal["function"] = "function"
    function: Function | None = None

    def tool(self) -> Tool:
        if self.function is None:
            raise refusal("tools", "has an entry with no `function`")
        return self.function.tool()


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChatToolChoice(Struct):
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(Struct):
    name: str
    # Hugging Face's clients send the object itself.
    arguments: str | dict[str, Any] | None = None
    # TGI's name for `arguments`.
    parameters: str | dict[str, Any] | None = None

    def call(self, id: str) -> ToolCall:
        arguments = self.arguments or self.parameters or {}
        return ToolCall(id, self.name, arguments if isinstance(arguments, str) else to_json(arguments).decode())


class ChatToolCall(Struct):
    type: Literal["function"] | None = None
    function: FunctionCall | None = None
    id: str | int | None = None

    def to_tool_call(self) -> ToolCall:
        if self.function is None:
            raise refusal("messages", "has a tool call with no `function`")
        return self.function.call(self.function.name if self.id is None else str(self.id))


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    refusal: str | None = None
    audio: Refused = None
    tools: Refused = None

    def message(self) -> Message:
        refuse_unsupported(self, "messages[].")
        if self.content is None and self.role not in ("assistant", "function"):
            raise refusal("messages", f"has a {self.role} message with no `content`")
        # The older form of a call has no id, and its result names only the function.
        calls = [self.function_call.call(self.function_call.name)] if self.function_call else []
        calls += [call.to_tool_call() for call in self.tool_calls or []]
        role, call_id = ("tool", self.name) if self.role == "function" else (self.role, self.tool_call_id)
        content = content_of(self.content, "messages")
        if self.refusal:
            content = [*([content] if isinstance(content, str) else content), self.refusal]
        return Message(role, content, self.name, self.reasoning_content or self.reasoning, calls, call_id)


class Thinking(Struct):
    """Anthropic's form, which others take on chat too."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "enabled"
    budget_tokens: int | None = None
    # The model writes no progress updates or titles, so those two modes leave no text to show.
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    @property
    def is_omitted(self) -> bool:
        return self.display not in (None, "summarized")

    def options(self) -> dict[str, Any]:
        thinks = {"enabled": True, "disabled": False}.get(self.type)
        return {"thinks": thinks, "max_thinking_tokens": self.budget_tokens}


class Reasoning(Struct):
    """The form of Responses, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    experimental: Refused = None
    mode: Refused = "standard"

    def options(self) -> dict[str, Any]:
        refuse_unsupported(self, "reasoning.")
        return {"thinks": self.enabled, "reasoning_effort": self.effort, "max_thinking_tokens": self.max_tokens}

    def apply_context(self, messages: list[Message]) -> list[Message]:
        """With `current_turn`, removes the reasoning that precedes the last user message."""
        if self.context != "current_turn":
            return messages
        turn_start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        return clear_reasoning(messages, turn_start)


def clear_reasoning(messages: list[Message], end_index: int) -> list[Message]:
    return [replace(message, reasoning=None) for message in messages[:end_index]] + messages[end_index:]


class ChatBody(Body, kw_only=True):
    synonyms: ClassVar[dict[str, str]] = {"max_tokens": "max_completion_tokens"}

    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    tools: list[ChatTool] | None = None
    tool_choice: str | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = None
    functions: list[Function] | None = None
    function_call: Literal["auto", "none"] | Function | None = None

    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    modalities: list[Literal["text"]] | None = None
    audio: Refused = None
    best_of: Refused = 1
    echo: Refused = None
    moderation: Refused = None
    web_search_options: RefusedIfSet = None
    add_special_tokens: Refused = None

    @property
    def hides_reasoning(self) -> bool:
        is_excluded = (self.reasoning and self.reasoning.exclude) or (self.thinking and self.thinking.is_omitted)
        return self.include_reasoning is False or bool(is_excluded)

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs `logprobs` to be true")
        options = self.options({"max_thinking_tokens": self._budget_field()}) | given(self, "n")
        return Request(
            prompts=[self._chat()], logprobs=bool(self.logprobs), top_logprobs=self.top_logprobs or 0, **options
        )

    def _chat(self) -> Chat:
        chat = Chat(
            (self.reasoning or Reasoning()).apply_context([message.message() for message in self.messages]),
            template_kwargs=self.chat_template_kwargs or {},
            continues=not self.add_generation_prompt and self.continue_final_message is not False,
            **self._tool_options(),
            **self._thinking_options(),
        )
        if chat.messages and not chat.is_continued:
            rule = "cannot be honoured: a last message is answered, unless it is the assistant's and is continued"
            if self.add_generation_prompt is False:
                raise refusal("add_generation_prompt", rule)
            if self.continue_final_message:
                raise refusal("continue_final_message", rule)
        return chat

    def _tool_options(self) -> dict[str, Any]:
        if self.functions and self.tools:
            raise refusal("functions", "cannot be given together with `tools`")
        tools = [tool.tool() for tool in self.functions or self.tools or []]
        options = {"tools": tools, **given(self, "parallel_tool_calls", "tool_prompt")}
        if self.functions:
            options["parallel_tool_calls"] = False
        match self.tool_choice or self.function_call or "auto":
            case "auto" | "none" | "required" as choice:
                return options | {"tool_choice": choice}
            case str(name) | Function(name) | ChatToolChoice(function=Function(name)):
                return options | {"forced_tool": name}
            case ChatToolChoice(allowed_tools=AllowedTools(mode, allowed)):
                return options | allow_only(tools, [tool.tool().name for tool in allowed], mode)
        raise refusal("tool_choice", "must name a `function` or list `allowed_tools`")

    def _thinking_options(self) -> dict[str, Any]:
        asked = [form.options() for form in (self.reasoning, self.thinking) if form]
        asked.append({"reasoning_effort": self.reasoning_effort, "max_thinking_tokens": self.thinking_token_budget})
        asked.append({"thinks": self.enable_thinking})
        return {name: value for options in asked for name, value in options.items() if value is not None}

    def _budget_field(self) -> str:
        if self.thinking_token_budget is not None:
            return "thinking_token_budget"
        return "thinking.budget_tokens" if self.thinking else "reasoning.max_tokens"


def allow_only(tools: list[Tool], names: list[str | None], mode: str) -> dict[str, Any]:
    allowed = set(names)
    if not allowed <= {tool.name for tool in tools}:
        raise refusal("tool_choice", "allows a tool that is not in `tools`")
    return {"tools": [tool for tool in tools if tool.name in allowed], "tool_choice": mode}


def check_allowed_callers(allowed_callers: list[str] | None) -> None:
    if allowed_callers and "direct" not in allowed_callers:
        raise refusal("tools", "has a tool whose `allowed_callers` lacks `direct`, but the server executes no code")
