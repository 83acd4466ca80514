"""Translates the gRPC service's messages to a Request, and Events back."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message as ProtoMessage

from shoal_proto import public_pb2 as pb
from shoal_proto.errors import InvalidRequestError, ToolError
from shoal_router.api.body import parse
from shoal_router.generation import Generation
from shoal_router.request import Chat, Dialect, Event, Format, Image, Message, Request, Token, Tool, ToolCall

_FORMAT_KINDS: dict[str, Any] = {"json_schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}


def request_of(message: pb.GenerateRequest) -> Request:
    options = given(message.options)
    for name in options.keys() & {"stop", "stop_token_ids", "choice", "logit_bias"}:
        options[name] = (dict if name == "logit_bias" else list)(options[name])
    options["echo"] = options.pop("prompt_logprobs", False)
    options["logprobs"] = message.options.logprobs or message.options.top_logprobs > 0 or options["echo"]
    formats = {name: options.pop(name) for name in _FORMAT_KINDS if name in options}
    field_names = {"echo": "prompt_logprobs"}
    for name, value in formats.items():
        if len(formats) > 1:
            raise InvalidRequestError(f"Set only one of `{'` and `'.join(formats)}`.", name)
        options["format"] = Format(_FORMAT_KINDS[name], _object(value, name) if name == "json_schema" else value)
        field_names["format"] = name
    options["dialect"] = Dialect(field_names=field_names)
    if message.HasField("token_ids"):
        return Request(prompts=[list(message.token_ids.ids)], **options)
    return Request(prompts=[prompt_of(message)], **options)


def prompt_of(message: pb.GenerateRequest | pb.TokenizeRequest) -> str | Chat:
    return _chat(message.chat) if message.HasField("chat") else message.prompt


def completion_of(generation: Generation, event: Event) -> pb.Completion:
    completion = pb.Completion(index=event.index, text=event.text, reasoning=event.reasoning)
    _add_tokens(completion.tokens, event.tokens)
    if event.prompt_tokens:
        _add_tokens(completion.prompt_tokens, event.prompt_tokens)
    for call in event.tool_calls:
        completion.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
    if event.finish:
        choice = generation.choices[event.index]
        usage = pb.Usage(
            prompt_tokens=choice.sequence.prompt_length,
            cached_tokens=choice.num_cached,
            completion_tokens=choice.num_generated,
        )
        completion.MergeFrom(
            pb.Completion(
                finish_reason=event.finish.reason, usage=usage, seed=choice.seed, stop_string=event.stop_string
            )
        )
    return completion


def _chat(chat: pb.Chat) -> Chat:
    if chat.tool_choice not in ("", "auto", "none", "required"):
        raise ToolError("`tool_choice` must be auto, none or required. `forced_tool` names one tool.", "tool_choice")
    fields = given(chat, messages=list(map(_message, chat.messages)), tools=list(map(_tool, chat.tools)))
    if chat.HasField("template_kwargs"):
        fields["template_kwargs"] = _object(chat.template_kwargs, "template_kwargs")
    return Chat(**fields)


def _message(turn: pb.Message) -> Message:
    fields = given(turn, role=turn.role, content=turn.content)
    if parts := fields.pop("parts", None):
        fields["content"] = [part for part in (turn.content, *map(_part, parts)) if part != ""]
    fields["tool_calls"] = [ToolCall(call.id, call.name, call.arguments) for call in turn.tool_calls]
    return Message(**fields)


def _part(part: pb.Part) -> str | Image:
    match part.WhichOneof("kind"):
        case "image_url":
            return Image(part.image_url)
        case "image":
            # The bytes themselves tell which kind of image they are.
            return Image(f"data:image/*;base64,{b64encode(part.image).decode()}")
    return part.text


def _tool(tool: pb.Tool) -> Tool:
    parameters = _object(tool.parameters, "tools") if tool.HasField("parameters") else None
    return Tool(**given(tool, name=tool.name, parameters=parameters))


def _add_tokens(target: Any, tokens: Sequence[Token]) -> None:
    """Builds them in place, which spares a copy of each."""
    for token in tokens:
        added = target.add(id=token.id, text=token.text, logprob=token.logprob, special=token.special)
        if token.top:
            _add_tokens(added.top, token.top)


def given(message: ProtoMessage, **replacements: Any) -> dict[str, Any]:
    """The fields that are set. They have the names of their counterparts in the router."""
    return {field.name: value for field, value in message.ListFields()} | replacements


def _object(text: str, field: str) -> dict[str, Any]:
    try:
        return parse(text.encode(), dict[str, Any])
    except InvalidRequestError as error:
        raise InvalidRequestError(f"`{field}` must hold a JSON object. {error}", field) from error
