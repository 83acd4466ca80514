"""Turns the arguments of a call into the gRPC service's messages."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from shoal.options import ChatOptions, TemplateOptions
from shoal_proto import public_pb2 as pb
from shoal_proto.errors import InvalidRequestError

_TEMPLATE_OPTIONS = TemplateOptions.__annotations__.keys()


def prompts_of(inputs: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list. A single one is text, or a list of ids or of messages."""
    if isinstance(inputs, str | bytes | Mapping):
        return [inputs], False
    with naming("prompt"):
        items = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    return ([items], False) if items and isinstance(items[0], Integral | Mapping) else (items, True)


def check_conversations(prompts: list[Any]) -> None:
    """Refuses text and token ids, which would be continued as they are, without the chat template."""
    if not all(map(_is_conversation, prompts)):
        raise InvalidRequestError('`messages` must be a list such as [{"role": "user", "content": "Hi"}].', "messages")


def generate_requests(prompts: list[Any], keywords: Mapping[str, Any]) -> list[pb.GenerateRequest]:
    options, template = pb.Options(), pb.Chat()
    for name, value in keywords.items():
        if name not in ChatOptions.__annotations__:
            raise TypeError(f"There is no option {name!r}. The options are: {', '.join(ChatOptions.__annotations__)}.")
        if value is not None:
            with naming(name):
                target: Any = template if name in _TEMPLATE_OPTIONS else options
                target.MergeFrom(type(target)(**_fields(name, value)))
    return [_generate_request(prompt, options, template) for prompt in prompts]


def tokenize_request(prompt: Any, keywords: Mapping[str, Any]) -> pb.TokenizeRequest:
    (request,) = generate_requests([prompt], keywords)
    if request.HasField("token_ids"):
        raise InvalidRequestError("`prompt` must be a text or a conversation.", "prompt")
    return pb.TokenizeRequest(chat=request.chat) if request.HasField("chat") else pb.TokenizeRequest(prompt=prompt)


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Gives a value that does not fit the wire the error that the server would have given it."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequestError(f"`{field}` lacks the key {error}.", field) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"`{field}` is not valid: {error}", field) from None


def _generate_request(prompt: Any, options: pb.Options, template: pb.Chat) -> pb.GenerateRequest:
    request = pb.GenerateRequest(options=options)
    if _is_conversation(prompt):
        with naming("messages"):
            request.chat.CopyFrom(template)
            request.chat.messages.extend(map(_message, prompt))
    elif template.ListFields():
        raise InvalidRequestError("Tools, reasoning and template options need a conversation, not a prompt.", "prompt")
    else:
        with naming("prompt"):
            if isinstance(prompt, str | bytes):
                request.prompt = prompt  # type: ignore[assignment]
            else:
                request.token_ids.ids.extend(prompt)
    return request


def _fields(name: str, value: Any) -> dict[str, Any]:
    """What a keyword sets in its message."""
    match name, value:
        case "stop", str():
            return {name: [value]}
        case "choice", str() | []:
            raise ValueError("expected a list of one or more strings")
        case "json_schema", type():
            return {name: json.dumps(value.model_json_schema())}  # type: ignore[attr-defined]
        case "json_schema", Mapping():
            return {name: json.dumps(value)}
        case "chat_template_kwargs", _:
            return {"template_kwargs": json.dumps(value)}
        case "tools", _:
            return {name: [_tool(**tool.get("function", tool)) for tool in value]}
        case "tool_choice", Mapping():
            return {"forced_tool": value.get("function", value)["name"]}
        case "tool_choice", _ if value not in ("auto", "none", "required"):
            return {"forced_tool": value}
    return {name: value}


def _tool(parameters: Any = None, type: str = "function", **fields: Any) -> pb.Tool:
    return pb.Tool(parameters=None if parameters is None else json.dumps(parameters), **fields)


def _message(turn: Mapping[str, Any]) -> pb.Message:
    fields = {key: value for key, value in turn.items() if value is not None}
    if "reasoning_content" in fields:
        fields["reasoning"] = fields.pop("reasoning_content")
    if not isinstance(fields.get("content", ""), str):
        fields["parts"] = [_part(part) for part in fields.pop("content")]
    fields["tool_calls"] = [_tool_call(call) for call in fields.get("tool_calls", ())]
    return pb.Message(**fields)


def _tool_call(call: Mapping[str, Any]) -> pb.ToolCall:
    function = call.get("function", call)
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return pb.ToolCall(id=call.get("id"), name=function["name"], arguments=text)


def _part(part: Any) -> pb.Part:
    match part:
        case {"type": "text", "text": text}:
            return pb.Part(text=text)
        case {"type": "image_url", "image_url": {"detail": "low"}}:
            raise ValueError("an image's `detail` is low, but the model sees every image in full")
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return pb.Part(image_url=url)
        case {"type": "image", "image": bytes(data)}:
            return pb.Part(image=data)
        case {"type": "image", "image": os.PathLike() as path}:
            return pb.Part(image=Path(path).read_bytes())
        case {"type": "image", "image": picture} if hasattr(picture, "save"):
            picture.save(file := io.BytesIO(), "PNG")
            return pb.Part(image=file.getvalue())
    raise ValueError("a part must be of the type text, image_url, or image with bytes, a Path or a PIL image")


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
