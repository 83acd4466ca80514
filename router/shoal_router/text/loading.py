"""Loads a model's tokenizer, and the chat template that the settings or the model's files give it."""

from json import JSONDecodeError
from pathlib import Path

import msgspec
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from shoal_proto.errors import StartupError
from shoal_proto.model import read_json
from shoal_proto.settings import Settings


class _Spelling(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Spelling | None = None
    eos_token: str | _Spelling | None = None


def load_pretrained(folder: str, settings: Settings) -> PreTrainedTokenizerFast:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code, local_files_only=True
        )
    except Exception as error:  # The Rust library raises plain Exceptions.
        # Of config.json, transformers says only that it is not valid.
        detail = f" {error.__context__}" if isinstance(error.__context__, JSONDecodeError) else ""
        raise StartupError(f"Cannot load the tokenizer in {folder}: {error}{detail}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"{folder} has no usable tokenizer. It needs a tokenizer.json.")

    # The processor's template knows about images, where the tokenizer's may not.
    if (processors := Path(folder, "chat_template.json")).exists() and not Path(folder, "chat_template.jinja").exists():
        _apply_config(tokenizer, processors)
    if settings.tokenizer_config_path:
        _apply_config(tokenizer, Path(settings.tokenizer_config_path))
    if settings.chat_template:
        tokenizer.chat_template = _read_template(Path(settings.chat_template))
    if isinstance(tokenizer.chat_template, str):
        # transformers keeps a template file's byte order mark, which would then start every prompt.
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _apply_config(tokenizer: PreTrainedTokenizerFast, path: Path) -> None:
    try:
        config = msgspec.convert(read_json(path), _Config)
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    if isinstance(config.chat_template, list):
        tokenizer.chat_template = {named.name: named.template for named in config.chat_template}
    elif config.chat_template:
        tokenizer.chat_template = config.chat_template
    for name in ("bos_token", "eos_token"):
        if token := getattr(config, name):
            spelling = token if isinstance(token, str) else token.content
            if tokenizer.backend_tokenizer.token_to_id(spelling) is None:
                raise StartupError(f"The {name} in {path} is {spelling!r}, which is not one of the model's tokens.")
            setattr(tokenizer, name, spelling)


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read --chat-template {path}: {error}") from error
