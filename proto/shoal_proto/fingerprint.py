"""Digests by which a client can tell that a model of the same name would now give other answers."""

import hashlib
from pathlib import Path

import msgspec

from shoal_proto.settings import Settings

_MODEL_SUFFIXES = (".bin", ".jinja", ".json", ".model", ".safetensors")
_SAMPLE_BYTES = 4096
# Enough to land in any part of the weights that was trained, and few enough not to hold up a start.
_NUM_SERVER_SAMPLES = 512
# Those that bear on answers, and that nothing else in /info shows.
_SETTINGS = (
    "quantize_ignore",
    "load_format",
    "model_family",
    "trust_remote_code",
    "rope_scaling",
    "rope_factor",
    "tool_parser",
)
_PRECISION_SETTINGS = ("activation_dtype", "kv_cache_dtype")


def fingerprint(settings: Settings) -> str:
    """To be taken when the model is loaded, since its files may change under a running server."""
    files = local_files(settings) + _files_in(settings.weights_cache_override)
    facts = [getattr(settings, name) for name in _SETTINGS] + [digest(path, _NUM_SERVER_SAMPLES) for path in files]
    facts += get_precision_overrides(settings).items()
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def get_precision_overrides(settings: Settings) -> dict[str, str]:
    """The precision settings that are not `auto`, by name. Every other value is fp8 or an alias of it."""
    return {name: "fp8" for name in _PRECISION_SETTINGS if getattr(settings, name) != "auto"}


def local_files(settings: Settings) -> list[Path]:
    """A local model's, and those that replace its template. A model on the Hub is known by its commit instead."""
    named = [Path(name).expanduser() for name in (settings.chat_template, settings.tokenizer_config_path) if name]
    return _files_in(settings.model_id) + [path for path in named if path.is_file()]


def digest(path: Path, num_samples: int) -> str:
    """A large file is only sampled, since reading all of a big model would take minutes."""
    size = path.stat().st_size
    result = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // num_samples)):
            file.seek(offset)
            result.update(file.read(_SAMPLE_BYTES))
    return result.hexdigest()[:16]


def _files_in(folder: str | None) -> list[Path]:
    paths = Path(folder).expanduser().glob("*") if folder else ()
    return sorted(path for path in paths if path.suffix in _MODEL_SUFFIXES and path.is_file())
