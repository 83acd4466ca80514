"""Gets what a program holds in memory to other processes: as files that transformers saves, never by pickle."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shoal_launcher.download import resolve_model
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings

# What an own tokenizer replaces, even where it has no file of that name.
_TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "*chat_template*",
)


def name_of(model: Any) -> str:
    if _is_name(model):
        return os.fspath(model)
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"The model must be a Hub id, a folder or a transformers model, not a {type(model).__name__}.")
    return getattr(model, "name_or_path", "") or type(model).__name__


def locate(model: Any, tokenizer: Any, settings: Settings, staging: Path) -> Path:
    """The folder to serve: the model's own, or else `staging`, filled with what is in memory and links to the rest."""
    if _is_name(model) and tokenizer is None:
        return resolve_model(settings)
    if _is_name(model):
        _save_tokenizer(tokenizer, settings, staging)
        if not (original := Path(model).expanduser()).is_dir():
            original = resolve_model(replace(settings, rope_scaling=None, rope_factor=None))
        for path in original.resolve().iterdir():
            if not any(map(path.match, _TOKENIZER_FILES)) and not (staging / path.name).exists():
                (staging / path.name).symlink_to(path)
    else:
        model.save_pretrained(str(staging))
        if tokenizer is None and not (staging / "tokenizer_config.json").exists():
            tokenizer = getattr(model, "name_or_path", "")
            if not tokenizer:
                raise StartupError("This model was not loaded from anywhere, so it needs `tokenizer=`.")
        if tokenizer is not None:
            _save_tokenizer(tokenizer, settings, staging, model)
    return resolve_model(replace(settings, model_id=str(staging), revision=None))


def family_of(family: str | Callable[..., Any]) -> tuple[str, str | None]:
    """A family's `module:name`, and the folder that its module is imported from."""
    name = family if isinstance(family, str) else f"{family.__module__}:{family.__qualname__}"
    module = name.partition(":")[0]
    if module == "__main__" or "<" in name:
        raise StartupError(
            f"Shards import the family {name}, so it must be at the top level of a module other than the script."
        )
    # Shards do not look in the script's folder, nor wherever else this program has added to its path.
    package = module.partition(".")[0]
    folders = (Path(entry).resolve() for entry in sys.path)
    found = (each for each in folders if (each / package).is_dir() or (each / f"{package}.py").is_file())
    return name, next(map(str, found), None)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _save_tokenizer(tokenizer: Any, settings: Settings, folder: Path, model: Any = None) -> None:
    if _is_name(tokenizer):
        from transformers import AutoProcessor, AutoTokenizer

        # A model that takes images also needs its processor's settings.
        loader = AutoProcessor if hasattr(getattr(model, "config", None), "vision_config") else AutoTokenizer
        try:
            tokenizer = loader.from_pretrained(tokenizer, trust_remote_code=settings.trust_remote_code)
        except (OSError, ValueError, ImportError) as error:
            raise StartupError(
                f"Cannot load a tokenizer from {tokenizer}. Pass one as `tokenizer=`. {error}"
            ) from error
    tokenizer.save_pretrained(str(folder))
