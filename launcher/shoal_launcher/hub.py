"""Takes a model from the Hub's cache, or downloads what shoal reads of it and nothing more.

huggingface_hub is imported inside functions, so that a local folder does not pay for it.
"""

import contextlib
import errno
import glob
import logging
import os
import posixpath
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from shoal_launcher.checkpoint import (
    VOCABULARY_FILES,
    MissingFileError,
    check_format,
    check_small_files,
    check_weight_files,
    file_names,
    module_folders,
    weight_files,
    weights_entry,
)
from shoal_launcher.hub_retry import (
    StaleSnapshotError,
    call_with_retries,
    describe_failure,
    find_transient_cause,
    iterate_causes,
)
from shoal_proto.cache_directory import build_write_error
from shoal_proto.errors import StartupError
from shoal_proto.model import WEIGHTS_FILE, WEIGHTS_INDEX, check_no_adapter, describe_model, read_json
from shoal_proto.own_code import FAMILY_ENTRY_POINTS, check_own_code
from shoal_proto.pooling import ENCODER_CONFIG_PATTERN
from shoal_proto.settings import Settings

log = logging.getLogger(__name__)

# Everything that shoal reads apart from the weights. A model has only some of these.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    WEIGHTS_INDEX,
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    ENCODER_CONFIG_PATTERN,
)
# A model's code, and the vocabularies that only such code reads.
_CODE_FILES = ("*.py", "*.tiktoken", "tiktoken.model")


def fetch(settings: Settings) -> Path:
    with _explained_errors(settings.model_id, settings.revision, settings.huggingface_hub_cache):
        folder = _cached(settings) or call_with_retries(partial(_download, settings))
    if settings.trust_remote_code:
        for repository in _borrowed_code(folder):
            _fetch_code(repository)
    return folder


def _needs_weights(settings: Settings) -> bool:
    return settings.load_format != "dummy" and not settings.weights_cache_override


def _cached(settings: Settings) -> Path | None:
    from huggingface_hub.errors import LocalEntryNotFoundError

    # The cache names a file only once it is whole, so a broken download shows as a missing file.
    with contextlib.suppress(LocalEntryNotFoundError, MissingFileError):
        folder = _small_files(settings, local_files_only=True)
        if (folder / "config.json").is_file() and not _may_lack_files(settings, folder):
            check_small_files(settings, folder)
            if _needs_weights(settings):
                check_weight_files(settings.model_id, folder)
            return folder
    return None


def _may_lack_files(settings: Settings, folder: Path) -> bool:
    """transformers fills the cache with only what one class needs, and leaves no list of what else there is."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with contextlib.suppress(CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(settings.model_id, revision=folder.name, cache_dir=settings.huggingface_hub_cache)
        check_no_adapter(settings.model_id, [file.path for file in tree])
        return False
    model = describe_model(folder, fill_gaps=False)
    expected = {
        "modules.json": model.task == "embed",
        "*processor_config.json": model.takes_images,
        "*.py": settings.trust_remote_code and "auto_map" in model.config,
    }
    return any(is_expected and not any(folder.glob(pattern)) for pattern, is_expected in expected.items())


def _download(settings: Settings) -> Path:
    from huggingface_hub import model_info
    from huggingface_hub.utils import filter_repo_objects

    _join_logs()
    log.info("Looking for %s on the Hub.", settings.model_id)
    # Asked first, since snapshot_download hides a failure when part of the model is cached, and can wait for ever.
    info = model_info(settings.model_id, revision=settings.revision, timeout=30)
    names = {file.rfilename for file in info.siblings or ()}
    check_format(settings, names)
    log.info("Downloading the configs and tokenizer of %s.", settings.model_id)
    folder = _small_files(settings, local_files_only=False)
    expected = filter_repo_objects(names, allow_patterns=_get_small_file_patterns(settings, folder))
    if folder.name != info.sha or not all((folder / name).is_file() for name in expected):
        raise StaleSnapshotError(f"the files of commit {info.sha} could not be listed")
    check_small_files(settings, folder)
    if _needs_weights(settings):
        model = describe_model(folder, fill_gaps=False)
        has_family = settings.model_family or entry_points(group=FAMILY_ENTRY_POINTS, name=model.model_type)
        if not has_family and settings.model_impl != "native":
            check_own_code(model, settings)
        for part in ("", *module_folders(folder, with_weights=True)):
            _download_weights(settings, folder, part, names)
        check_weight_files(settings.model_id, folder)
    return folder


def _join_logs() -> None:
    # Its own handler would repeat each warning, and not as JSON.
    if logging.getLogger().handlers:
        logging.getLogger("huggingface_hub").handlers.clear()
    # This one tells of a wait for another process's download.
    logging.getLogger("huggingface_hub.utils._fixes").setLevel(log.getEffectiveLevel())


def _download_weights(settings: Settings, folder: Path, part: str, names: set[str]) -> None:
    from huggingface_hub import hf_hub_download

    def download(name: str, progress: str = "") -> None:
        if (path := posixpath.join(part, name)) in names and not (folder / path).is_file():
            log.info("Downloading %s%s.", path, progress)
            # A snapshot's folder is named after its commit.
            hf_hub_download(settings.model_id, path, revision=folder.name, cache_dir=settings.huggingface_hub_cache)

    if entry := weights_entry([posixpath.basename(name) for name in names if posixpath.dirname(name) == part]):
        download(entry)
        listed = [name for name in weight_files(folder / part) if posixpath.join(part, name) in names]
        # One file at a time on this thread, so that Ctrl-C stops it. An index may be left over from other files.
        for number, name in enumerate(listed or [WEIGHTS_FILE], 1):
            download(name, f", file {number} of {len(listed) or 1}")


def _small_files(settings: Settings, *, local_files_only: bool) -> Path:
    options: dict[str, Any] = {"cache_dir": settings.huggingface_hub_cache, "local_files_only": local_files_only}
    folder = _snapshot(settings.model_id, _get_small_file_patterns(settings), revision=settings.revision, **options)
    if module_folders(folder):
        _snapshot(settings.model_id, _get_small_file_patterns(settings, folder), revision=folder.name, **options)
    return folder


def _get_small_file_patterns(settings: Settings, snapshot: Path | None = None) -> list[str]:
    """With a `snapshot`, includes the subdirectories that its modules.json names."""
    module_patterns = [f"{glob.escape(part)}/*.json" for part in module_folders(snapshot)] if snapshot else []
    return [*_SMALL_FILES, *(_CODE_FILES if settings.trust_remote_code else ()), *module_patterns]


def _borrowed_code(folder: Path) -> set[str]:
    """A config may name a class of another repository, as owner/name--module.Class."""
    configs = [read_json(folder / name) for name in file_names(folder) if name.endswith("config.json")]
    targets = [config["auto_map"] for config in configs if isinstance(config.get("auto_map"), dict)]
    classes = [each for target in targets for each in target.values()]
    names = [name for each in classes for name in (each if isinstance(each, list) else [each])]
    return {name.partition("--")[0] for name in names if name and "--" in name}


def _fetch_code(repository: str) -> None:
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _explained_errors(repository, None):
        try:
            _snapshot(repository, ["*.py"], local_files_only=True)
        except LocalEntryNotFoundError:
            log.info("Downloading the model's code from %s.", repository)
            call_with_retries(partial(_snapshot, repository, ["*.py"]))


def _snapshot(repository: str, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        return Path(snapshot_download(repository, allow_patterns=patterns, **options))


@contextlib.contextmanager
def _explained_errors(model: str, revision: str | None, cache_directory: str | None = None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.HFValidationError as error:
        raise StartupError(f"{model} is neither a folder nor a model's id, which looks like owner/name.") from error
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{model} is gated. Ask for access at {constants.ENDPOINT}/{model}, then {log_in}."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError(
            f"{model} is not a folder, and was not found on the Hub. Check its spelling; if it is private, {log_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision!r} on the Hub.") from error
    except errors.OfflineModeIsEnabled as error:
        raise StartupError(f"{model} is not fully downloaded, and HF_HUB_OFFLINE forbids fetching it.") from error
    except StartupError:
        raise
    # Network failures share no base class: it depends on the version of huggingface_hub and on its transport.
    except Exception as error:
        # A mirror may not say what it lacks.
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.NOT_FOUND:
            wanted = f"revision {revision!r} of {model}" if revision else model
            raise StartupError(f"{constants.ENDPOINT} does not have {wanted}. Check the spelling.") from error
        for cause in iterate_causes(error):
            if isinstance(cause, OSError) and (cause.filename or cause.errno in (errno.ENOSPC, errno.EDQUOT)):
                variable = "--huggingface-hub-cache" if cache_directory else _get_hub_cache_variable()
                raise build_write_error(
                    cause.filename or cache_directory or constants.HF_HUB_CACHE, cause, variable
                ) from error
        failure = f"Cannot download {model} from {constants.ENDPOINT}"
        if transient := find_transient_cause(error):
            raise StartupError(
                f"{failure}: {describe_failure(transient)}. The Hub is unavailable or is rate limiting this machine. "
                f"Run the same command again later. For a higher rate limit, {log_in}."
            ) from error
        raise StartupError(
            f"{failure}: {type(error).__name__}: {error}\nCheck the connection, then run the same command again."
        ) from error


def _get_hub_cache_variable() -> str:
    """The environment variable that selects the Hub's cache directory, in huggingface_hub's order of precedence."""
    variables = "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"
    return next((variable for variable in variables if os.environ.get(variable)), "HF_HOME")
