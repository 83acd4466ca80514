"""From --model-id to a folder that the router and the shards can read as it stands."""

from pathlib import Path

import msgspec

from shoal_launcher import hub
from shoal_launcher.checkpoint import (
    check_format,
    check_same_vocabulary,
    check_small_files,
    check_weight_files,
    file_names,
)
from shoal_launcher.derived import strip_byte_order_marks, with_safetensors, with_scaled_rope, with_weights_from
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings


def resolve_model(settings: Settings) -> Path:
    """The network is used only if the disk does not have the model. A model's own folder is never written to."""
    _check_settings(settings)
    folder, owner = strip_byte_order_marks(_find(settings)), settings.model_id
    if settings.load_format != "dummy":
        if override := settings.weights_cache_override:
            folder, owner = with_weights_from(folder, Path(override).expanduser().resolve()), override
        check_weight_files(owner, folder)
        folder = with_safetensors(folder)
    if settings.rope_factor:
        folder = with_scaled_rope(folder, settings.rope_scaling or "linear", settings.rope_factor)
    return folder


def resolve_draft_model(settings: Settings, model_folder: Path) -> Path | None:
    if not settings.draft_model:
        return None
    draft = msgspec.structs.replace(settings, model_id=settings.draft_model, revision=None, weights_cache_override=None)
    folder = resolve_model(draft)
    check_same_vocabulary(settings, model_folder, folder)
    return folder


def _check_settings(settings: Settings) -> None:
    """Now, and not after a download that may take an hour."""
    if settings.rope_scaling and not settings.rope_factor:
        raise StartupError("--rope-scaling has no effect without --rope-factor.")
    if settings.draft_model and not settings.speculate:
        raise StartupError("--draft-model has no effect with --speculate 0. Leave out one of the two.")


def _find(settings: Settings) -> Path:
    path = Path(settings.model_id).expanduser()
    if path.is_file():
        if path.suffix.lower() == ".gguf":
            check_format(settings, [path.name])
        raise StartupError(f"{settings.model_id} is a file. Give --model-id the folder that holds the model.")
    # An empty id would be the working folder.
    if not (settings.model_id and path.is_dir()):
        return hub.fetch(settings)
    check_format(settings, file_names(path))
    check_small_files(settings, path)
    return path.resolve()
