"""What generation takes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

# Text, or token ids.
Prompt = str | Sequence[int]
# Messages in OpenAI's form.
Messages = Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The keywords of `generate`. None is the same as leaving one out. shoal_proto/public.proto describes each."""

    max_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    truncate: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    cache_salt: str | None
    # A schema, or a pydantic model.
    json_schema: Mapping[str, Any] | type | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None


class TemplateOptions(TypedDict, total=False):
    """The keywords that only a conversation takes."""

    # In OpenAI's form, with or without its {"type": "function", "function": ...} wrapper.
    tools: Sequence[Mapping[str, Any]] | None
    # "auto", "none", "required", or the tool to call: its name, or OpenAI's object.
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinks: bool | None
    reasoning_effort: str | None
    max_thinking_tokens: int | None
    chat_template_kwargs: Mapping[str, Any] | None


class ChatOptions(Options, TemplateOptions):
    """The keywords of `chat` and `stream`."""
