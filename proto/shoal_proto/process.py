"""How the router and the shards run as children of the launcher.

A child's stdin is its lifeline, a socket. The launcher never writes to the other end, so it turns readable only when
the launcher is gone. The child writes its reports there as lines of JSON, and a blank line for a heartbeat.
"""

import faulthandler
import logging
import os
import select
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NoReturn

import msgspec

from shoal_proto import host
from shoal_proto.cache_directory import explain_cache_error
from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_proto.settings import Settings

log = logging.getLogger(__name__)

HEARTBEAT_S = 1
# Tells the router that no more shards will come.
GIVE_UP_SIGNAL = signal.SIGUSR1
_LIFELINE = 0
_PACKAGES = "__main__", "shoal_kernels", "shoal_launcher", "shoal_proto", "shoal_router", "shoal_shard"


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The router's ports are open."""

    port: int
    grpc_port: int


class Working(msgspec.Struct, frozen=True, tag=True):
    """The present shards have shown that they work."""


class Hung(msgspec.Struct, frozen=True, tag=True):
    """The router wants the shards replaced."""

    message: str


class Failed(msgspec.Struct, frozen=True, tag=True):
    """A StartupError, which another try would only meet again."""

    message: str


class Crashed(msgspec.Struct, frozen=True, tag=True):
    """A child's last words."""

    message: str


Report = Ready | Working | Hung | Failed | Crashed


class _JsonFormatter(logging.Formatter):
    def __init__(self, target: str) -> None:
        super().__init__()
        self._target = target

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "timestamp": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "target": self._target,
            "message": super().format(record).encode(errors="backslashreplace").decode(),
            **getattr(record, "fields", {}),
        }
        return msgspec.json.encode(line).decode()


def configure_logging(name: str, settings: Settings | None = None) -> None:
    """Shows shoal's own loggers from the settings' level up, and other libraries' from WARNING up."""
    handler = logging.StreamHandler()
    if settings and settings.json_output:
        handler.setFormatter(_JsonFormatter(name))
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {name}: %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper() if settings else logging.INFO)


def run_child(name: str, main: Callable[[Launch], None]) -> None:
    """Runs `main` on the launch that the first argument names. Import slow libraries inside `main`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    host.wake_when_orphaned()
    try:
        launch = Launch.load(sys.argv[1])
    except FileNotFoundError:
        sys.exit(f"{name}: the launcher has already stopped.")
    configure_logging(name, launch.settings)
    # A launcher that is suspended must not hold up its children.
    os.set_blocking(_LIFELINE, False)
    threading.Thread(target=_live_with_launcher, args=(launch,), name="lifeline", daemon=True).start()
    try:
        main(launch)
    except Exception as error:
        if isinstance(failure := explain_cache_error(error) or error, StartupError):
            if not report(Failed(str(failure))):
                log.error("%s", failure)
            os._exit(1)
        log.exception("Stopping after an internal error.")
        crash("".join(traceback.format_exception_only(error)).strip())


def crash(last_words: str) -> NoReturn:
    report(Crashed(last_words))
    # An ordinary exit would wait for threads that may be stuck in a collective.
    os._exit(1)


def announce_ready(*, port: int, grpc_port: int) -> None:
    if not report(Ready(port, grpc_port)):
        log.info("Ready on HTTP port %d and gRPC port %d.", port, grpc_port)


def report(news: Report) -> bool:
    """False when no launcher listens, as for a child whose stdin is a pipe."""
    return _write_line(msgspec.json.encode(news))


def _write_line(line: bytes) -> bool:
    try:
        os.write(_LIFELINE, line + b"\n")
    except OSError:
        return False
    return True


def _live_with_launcher(launch: Launch) -> None:
    while not any(select.select([_LIFELINE], [], [], HEARTBEAT_S)):
        _write_line(b"")
    shutil.rmtree(launch.private_folder, ignore_errors=True)
    os._exit(1)
