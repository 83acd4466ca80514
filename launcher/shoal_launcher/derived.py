"""Folders that stand for a model with some of its files replaced. They are in shoal's cache, and link to the rest."""

import codecs
import hashlib
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from shoal_launcher.checkpoint import BIN_FILE, BIN_INDEX, file_names, module_folders, weight_files, weights_entry
from shoal_proto.cache_directory import build_write_error, get_cache_directory
from shoal_proto.errors import StartupError
from shoal_proto.model import check_no_adapter, read_json

log = logging.getLogger(__name__)

_TEXT_FILE_PATTERNS = "*.json", "*.jinja", "merges.txt", "vocab.txt"


def strip_byte_order_marks(directory: Path) -> Path:
    """transformers and tokenizers reject a file that starts with a UTF-8 BOM, or read the BOM as part of a token."""
    changes: dict[str, Path | bytes] = {}
    for path in sorted(path for pattern in _TEXT_FILE_PATTERNS for path in directory.glob(pattern)):
        # A file that is unreadable and required is reported by the code that needs it.
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                changes[path.name] = file.read()
    if (templates := directory / "additional_chat_templates").is_dir():
        stripped = strip_byte_order_marks(templates)
        changes |= {templates.name: stripped} if stripped != templates else {}
    return _changed(directory, changes) if changes else directory


def with_safetensors(folder: Path) -> Path:
    """Converts the .bin files of a model that has no safetensors, unless that has been done already."""
    parts = {part: with_safetensors(folder / part) for part in module_folders(folder, with_weights=True)}
    changes = {part: new for part, new in parts.items() if new != folder / part}
    if (entry := weights_entry(file_names(folder))) in (BIN_FILE, BIN_INDEX):
        sources = [(folder / name).resolve() for name in (entry, *weight_files(folder))]
        version = [(source.stat().st_size, source.stat().st_mtime_ns) for source in sources]
        if not (converted := _cache("converted", sources) / _digest(version)).exists():
            # Before the lock, which another launcher may hold for as long.
            log.info("Converting %s to safetensors. This is done once.", folder / entry)
            _built_once(converted, partial(_convert, folder / entry))
        changes |= {name: converted / name for name in file_names(converted)}
    return _changed(folder, changes) if changes else folder


def with_weights_from(folder: Path, source: Path) -> Path:
    """The model's own index still applies to a source that has only the files that it lists."""
    names = file_names(source)
    check_no_adapter(source, names)
    weights = (".safetensors", ".bin")
    replaced = (*weights, ".index.json") if weights_entry(names) else weights
    dropped = dict.fromkeys(name for name in file_names(folder) if name.endswith(replaced))
    return _changed(folder, dropped | {name: source / name for name in names if name.endswith(replaced)})


def with_scaled_rope(folder: Path, kind: str, factor: float) -> Path:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config
    if "max_position_embeddings" not in text or not text.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        raise StartupError("--rope-factor needs a model whose config.json has rotary positions, and this one has none.")
    key = "rope_parameters" if text.get("rope_parameters") and not text.get("rope_scaling") else "rope_scaling"
    rope = text.get(key) or {}
    if rope and rope.get("rope_type", rope.get("type")) != "default":
        raise StartupError(f"--rope-factor cannot apply to a model that has scaling of its own: {key} is {rope}.")
    context = text["max_position_embeddings"]
    original = {"original_max_position_embeddings": context} if kind == "yarn" else {}
    text[key] = rope | {"rope_type": kind, "factor": float(factor)} | original
    text["max_position_embeddings"] = int(context * factor)
    return _changed(folder, {"config.json": json.dumps(config).encode()})


def _changed(folder: Path, changes: Mapping[str, Path | bytes | None]) -> Path:
    """A change is a file to link to, the content to write, or None to leave the name out."""
    entries = {name: folder / name for name in file_names(folder)} | dict(changes)

    def build(target: Path) -> None:
        for name, entry in entries.items():
            if isinstance(entry, Path):
                (target / name).symlink_to(entry)
            elif entry is not None:
                (target / name).write_bytes(entry)

    # It keeps the folder's name, which for a model from the Hub is the commit that /info reports.
    return _built_once(_cache("models", entries) / folder.name, build)


def _convert(entry: Path, target: Path) -> None:
    """In a process of its own, which takes torch and its memory along when it ends."""
    command = [sys.executable, "-P", "-m", "shoal_launcher.convert", str(entry), str(target)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            assert child.stdout
            complaint, status = child.stdout.read().decode().strip(), child.wait()
        finally:
            child.kill()
    if status:
        raise StartupError(complaint or f"Converting {entry} ended with status {status}. It may lack memory.")


def _built_once(target: Path, build: Callable[[Path], None]) -> Path:
    """The target appears whole or not at all. Whatever lies beside it is outdated or unfinished, and is removed."""
    from filelock import FileLock

    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent.with_suffix(".lock")):
            if not target.exists():
                for other in target.parent.iterdir():
                    shutil.rmtree(other, ignore_errors=True)
                with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                    (unfinished := Path(scratch, "unfinished")).mkdir()
                    build(unfinished)
                    unfinished.rename(target)
    except OSError as error:
        raise build_write_error(target.parent, error) from error
    return target


def _cache(kind: str, key: object) -> Path:
    return get_cache_directory() / kind / _digest(key)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
