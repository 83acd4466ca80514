"""The directory that holds compiled kernels and converted checkpoints."""

import os
import tempfile
from pathlib import Path

from shoal_proto.errors import StartupError

# Each moves a library's cache, to which a shard or the router writes.
_LIBRARY_VARIABLES = "TRITON_CACHE_DIR", "HF_MODULES_CACHE"


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal").absolute()


def check_cache_directory() -> None:
    """Creates the directory, and raises StartupError unless a file can be written in it."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise build_write_error(directory, error) from error


def build_write_error(path: Path | str, error: OSError, variable: str = "XDG_CACHE_HOME") -> StartupError:
    return StartupError(f"Cannot write to {path}: {error.strerror}. Set {variable} to a writable directory.")


def explain_cache_error(error: BaseException) -> StartupError | None:
    """None unless `error`, or one of its causes, is an OSError for a path in or above a cache directory."""
    if isinstance(error, OSError) and isinstance(error.filename, str | Path):
        path = Path(error.filename).absolute()
        directories = {name: Path(value).absolute() for name in _LIBRARY_VARIABLES if (value := os.environ.get(name))}
        for variable, directory in (directories | {"XDG_CACHE_HOME": get_cache_directory()}).items():
            if path.is_relative_to(directory) or directory.is_relative_to(path):
                return build_write_error(path, error, variable)
    return explain_cache_error(error.__cause__) if error.__cause__ else None
