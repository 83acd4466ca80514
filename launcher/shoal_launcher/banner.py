"""What the launcher prints once the server is ready."""

import json
import os
import shlex
from pathlib import Path

from shoal_proto.host import bracketed
from shoal_proto.model import describe_model, read_json
from shoal_proto.pooling import describe_pooling
from shoal_proto.process import Ready
from shoal_proto.settings import API_KEY_VARIABLES, Settings

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CHAT = "/v1/chat/completions"
_QUESTION = "Why do fish swim in shoals?"
_STREAM = {"max_tokens": 64, "stream": True}
_EXAMPLES = {
    _CHAT: {"messages": [{"role": "user", "content": _QUESTION}], **_STREAM},
    "/v1/completions": {"prompt": "Fish swim in shoals because", **_STREAM},
    "/v1/embeddings": {"input": _QUESTION},
    "/v1/rerank": {"query": _QUESTION, "documents": ["Bread needs yeast.", "A shoal confuses predators."]},
    "/classify": {"input": "What a beautiful shoal of fish!"},
}


def banner(settings: Settings, model_folder: Path, ready: Ready) -> str:
    host = bracketed(_LOOPBACK_FOR_WILDCARD.get(settings.hostname, settings.hostname))
    url, route = f"http://{host}:{ready.port}", _route(settings, model_folder)
    lines = [
        f"\nServing {settings.model_id}"
        + (" on every interface" if settings.hostname in _LOOPBACK_FOR_WILDCARD else ""),
        f"  HTTP  {url}",
        f"  gRPC  {host}:{ready.grpc_port}",
        *([f"  Chat  {url}/ui"] if route == _CHAT else []),
        f"\nTry it, with your key in {_get_key_variable(settings)}:" if settings.api_key else "\nTry it:",
        f"  {_curl_line(settings, url, route)}\n",
    ]
    return "\n".join(lines)


def _curl_line(settings: Settings, url: str, route: str) -> str:
    start = shlex.join(["curl", "-N", url + route, "-H", "Content-Type: application/json"])
    key = f' -H "Authorization: Bearer ${_get_key_variable(settings)}"' if settings.api_key else ""
    return f"{start}{key} -d {shlex.quote(json.dumps(_EXAMPLES[route]))}"


def _get_key_variable(settings: Settings) -> str:
    """The environment variable that holds the server's key, or else API_KEY."""
    return next((name for name in API_KEY_VARIABLES if os.environ.get(name, "").strip() == settings.api_key), "API_KEY")


def _route(settings: Settings, model_folder: Path) -> str:
    model = describe_model(model_folder, fill_gaps=False)
    if model.task == "generate":
        return _CHAT if _has_chat_template(settings, model_folder) else "/v1/completions"
    if model.task == "embed":
        return "/v1/embeddings"
    return "/v1/rerank" if len(describe_pooling(model_folder, model).labels) == 1 else "/classify"


def _has_chat_template(settings: Settings, model_folder: Path) -> bool:
    if settings.chat_template or (model_folder / "chat_template.jinja").exists():
        return True
    configs = [model_folder / "tokenizer_config.json", model_folder / "chat_template.json"]
    configs += [Path(settings.tokenizer_config_path)] if settings.tokenizer_config_path else []
    return any(read_json(config).get("chat_template") for config in configs if config.exists())
