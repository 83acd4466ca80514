"""What a model's folder must hold before any process is started on it."""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from shoal_proto.errors import StartupError
from shoal_proto.model import (
    ADAPTER_CONFIG,
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    check_no_adapter,
    describe_model,
    read_json,
    read_weight_map,
    read_weights_index,
)
from shoal_proto.pooling import Stage, describe_pooling, read_config
from shoal_proto.settings import Settings

BIN_FILE = "pytorch_model.bin"
BIN_INDEX = "pytorch_model.bin.index.json"
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)
_WEIGHTED_STAGES = ("Dense", "LayerNorm")
_LFS_POINTER = b"version https://git-lfs"


class MissingFileError(StartupError):
    """The model's folder lacks a file that is needed."""


def weights_entry(names: Collection[str]) -> str | None:
    """Of the files in a folder, the one that holds the weights or lists their files."""
    return next((name for name in (WEIGHTS_INDEX, WEIGHTS_FILE, BIN_INDEX, BIN_FILE) if name in names), None)


def weight_map(index: Path) -> dict[str, str]:
    files = read_weight_map(index)
    _check_inside(index, files.values())
    return files


def weight_files(folder: Path) -> list[str]:
    entry = weights_entry(file_names(folder)) or WEIGHTS_FILE
    if entry == WEIGHTS_INDEX and read_weights_index(folder) is None:
        return [WEIGHTS_FILE]
    return sorted(set(weight_map(folder / entry).values())) if entry.endswith(".json") else [entry]


def all_weight_files(folder: Path) -> list[Path]:
    """With those of its sub-folders, and relative to it."""
    parts = "", *module_folders(folder, with_weights=True)
    return [Path(part, name) for part in parts for name in weight_files(folder / part)]


def module_folders(folder: Path, *, with_weights: bool = False) -> list[str]:
    """The sub-folders of a sentence-transformers model."""
    listing = folder / "modules.json"
    stages = read_config(listing, list[Stage]) if listing.exists() else []
    paths = [stage.path for stage in stages if stage.path and (stage.kind in _WEIGHTED_STAGES or not with_weights)]
    _check_inside(listing, paths)
    return paths


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StartupError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def check_format(settings: Settings, names: Collection[str]) -> None:
    """Refuses what the names of a model's files are enough to refuse."""
    model, is_usable = settings.model_id, "config.json" in names and weights_entry(names)
    if any(name.lower().endswith(".gguf") for name in names) and not is_usable:
        raise StartupError(
            f"{model} has its weights only as GGUF, which shoal does not read. Give --model-id the model that it was "
            "made from, with --quantize int4 or --quantize int8."
        )
    if ADAPTER_CONFIG in names and not is_usable:
        raise StartupError(f"{model} is an adapter, not a whole model. Merge it into its model, and serve that.")
    check_no_adapter(model, names)
    if "config.json" not in names:
        raise MissingFileError(f"{model} has no config.json, so it is not a model in Transformers' format.")


def check_small_files(settings: Settings, folder: Path) -> None:
    """Refuses what can be refused without the weights."""
    model = describe_model(folder, fill_gaps=False)
    num_heads = model.num_heads
    if model.task != "generate":
        describe_pooling(folder, model).input_limit(settings)
    # A model's own code may keep its vocabulary in any file.
    if not settings.trust_remote_code and not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise MissingFileError(f"{settings.model_id} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}.")
    if 0 < num_heads < settings.num_shards:
        raise StartupError(
            f"--num-shards is {settings.num_shards}, but {settings.model_id} has only {num_heads} attention heads, "
            f"and each shard needs one. Use {num_heads} or fewer."
        )


def check_weight_files(owner: str, folder: Path) -> None:
    files = all_weight_files(folder)
    if missing := [str(file) for file in files if not (folder / file).is_file()]:
        raise MissingFileError(f"{owner} lacks weights that shoal needs: {', '.join(missing)}.")
    for file in files:
        try:
            with (folder / file).open("rb") as opened:
                start = opened.read(len(_LFS_POINTER))
        except OSError as error:
            raise StartupError(f"Cannot read {file} of {owner}: {error.strerror}.") from error
        if start == _LFS_POINTER:
            raise StartupError(f"{file} of {owner} is only a pointer to the weights. Run `git lfs pull` in its folder.")


def check_same_vocabulary(settings: Settings, model_folder: Path, draft_folder: Path) -> None:
    refusal = f"--draft-model {settings.draft_model} cannot draft for {settings.model_id}"
    size, draft_size = (describe_model(folder).vocab_size for folder in (model_folder, draft_folder))
    if size != draft_size:
        raise StartupError(f"{refusal}: its vocabulary has {draft_size} tokens, not {size}.")
    files = [folder / "tokenizer.json" for folder in (model_folder, draft_folder)]
    if all(map(Path.exists, files)) and read_json(files[0])["model"]["vocab"] != read_json(files[1])["model"]["vocab"]:
        raise StartupError(f"{refusal}: the same ids stand for other tokens in its vocabulary.")


def _check_inside(listing: Path, names: Collection[str]) -> None:
    for name in set(names):
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not path.name:
            raise StartupError(f"{listing} names {name!r}, which is not inside the model's folder.")
