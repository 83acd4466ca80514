"""What every launcher does with its own host's processes, whether it leads or not."""

import contextlib
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from shoal_launcher.children import Child, check_kernel_cache, start_shard
from shoal_launcher.lines import wait_for_news
from shoal_launcher.nodes.link import Link
from shoal_proto import host
from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_proto.process import HEARTBEAT_S
from shoal_proto.settings import Settings

log = logging.getLogger(__name__)

# Unless --step-timeout is given, a process that is still for this long is frozen.
FROZEN_S = 30
# How often a wait is mentioned in the log.
REMINDER_S = 15
# A Unix socket's whole path must fit in 104 bytes on macOS, and in 108 on Linux.
_MAX_PREFIX_BYTES = 77


class Node:
    """Processes are started and looked after only during a wait. Leaving kills those that remain.

    It installs no signal handler and prints nothing, so any thread of any program can run one. It takes over a
    `private_folder` from `make_private_folder`, and adds `python_path` to where the children look for modules.
    """

    launch: Launch

    def __init__(
        self,
        settings: Settings,
        model_folder: Path,
        draft_folder: Path | None = None,
        *,
        is_private: bool = False,
        private_folder: str | None = None,
        python_path: str | None = None,
    ) -> None:
        self._settings = settings
        self._model_folder, self._draft_folder = model_folder, draft_folder
        self._is_private, self._private_folder, self._python_path = is_private, private_folder, python_path
        self._children: list[Child] = []
        # To and for other hosts.
        self._links: list[Link] = []
        self._listeners: list[socket.socket] = []
        self._frozen_s = max(settings.step_timeout or FROZEN_S, 3 * HEARTBEAT_S)
        # Another launcher runs no steps, so a long --step-timeout is no excuse for its silence.
        self._silent_s = min(self._frozen_s, FROZEN_S)
        self._reminded_s = time.monotonic()
        self._stop_requests, self._stop_requester = socket.socketpair()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self._cleanup:
            for end in (self._stop_requests, self._stop_requester):
                self._cleanup.enter_context(end)
            private_folder = self._private_folder or make_private_folder(self._settings.shard_uds_path)
            self._cleanup.callback(shutil.rmtree, private_folder, ignore_errors=True)
            self._cleanup.callback(self._kill_children)
            check_kernel_cache(self._settings)
            self.launch = self._plan(private_folder)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def request_stop(self) -> None:
        """Ends the current or the next wait. Safe in a signal handler, in another thread, and after leaving."""
        with contextlib.suppress(OSError):
            self._stop_requester.send(b"\0")

    def _plan(self, private_folder: str) -> Launch:
        settings, num_local = self._settings, len(self._settings.local_ranks)
        num_threads = max(1, host.usable_cores() // num_local)
        count = f"{num_local} of {settings.num_shards}" if settings.num_nodes > 1 else num_local
        log.info("Starting %s. Shards: %s. Threads for each: %d.", settings.model_id, count, num_threads)
        # The children of a private launch share the stderr of the program that it serves.
        is_quiet = self._is_private and settings.log_level == "info"
        return Launch(
            settings=replace(settings, log_level="warning") if is_quiet else settings,
            private_folder=private_folder,
            model_folder=str(self._model_folder),
            draft_folder=str(self._draft_folder) if self._draft_folder else None,
            threads_per_shard=num_threads,
            memory_budget_bytes=host.memory_budget_bytes(num_local + 1) * settings.num_shards // num_local,
            is_private=self._is_private,
        )

    def _sleep(self) -> bool:
        """Until there is news, or for a heartbeat. False for a stop request."""
        readable = wait_for_news([*self._children, *self._links], [self._stop_requests, *self._listeners])
        return not (self._stop_requests in readable and self._stop_requests.recv(1))

    def _remind(self, message: str) -> None:
        if time.monotonic() >= self._reminded_s + REMINDER_S:
            self._reminded_s = time.monotonic()
            log.info("%s", message)

    def _start_shards(self) -> None:
        self.launch.meeting_file.unlink(missing_ok=True)
        self._reminded_s = time.monotonic()
        for rank in self._settings.local_ranks:
            self._children.append(start_shard(self.launch, rank, self._python_path))

    def _find_trouble(self, children: Sequence[Child]) -> str | None:
        """Take their messages first, since one may explain a death."""
        if dead := next((child for child in children if child.has_ended), None):
            return dead.describe_exit()
        if frozen := next((child for child in children if child.still_s >= self._frozen_s), None):
            return f"{frozen} has been frozen for {self._frozen_s:g} s."
        return None

    def _kill_children(self, keep: int = 0) -> None:
        # Shards hold only a cache. All are signalled before any is awaited, so that none complains of a lost peer.
        self._children, doomed = self._children[:keep], self._children[keep:]
        for child in doomed:
            child.kill()
        for child in doomed:
            child.process.wait()
            child.connection.close()


def make_private_folder(path_prefix: str | None = None) -> str:
    """Only its owner can enter it."""
    try:
        prefix = Path(path_prefix or Path(tempfile.gettempdir(), "shoal")).absolute()
        if len(os.fsencode(prefix)) > _MAX_PREFIX_BYTES:
            if path_prefix:
                raise StartupError(f"--shard-uds-path may have {_MAX_PREFIX_BYTES} bytes, as a socket's path is short.")
            prefix = Path("/tmp/shoal")
        return tempfile.mkdtemp(prefix=f"{prefix.name}-", dir=prefix.parent)
    except OSError as error:
        remedy = "Choose another --shard-uds-path" if path_prefix else "Set TMPDIR to a short path that can be written"
        raise StartupError(f"Cannot make a folder for the shards' sockets: {error}. {remedy}.") from error
