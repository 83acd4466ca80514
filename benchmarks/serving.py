"""Runs a server on a free loopback port for the length of a measurement."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass

START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    ready_s: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def serving(name: str, command: list[str], model: str, env: dict[str, str]) -> Iterator[Server]:
    """The words MODEL and PORT in the command are filled in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [{"PORT": str(port), "MODEL": model}.get(word, word) for word in command]
    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True)
        try:
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > started + START_TIMEOUT_S:
                    log.seek(0)
                    raise SystemExit(f"{name} did not start: {log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.05)
            yield Server(port, process.pid, time.monotonic() - started)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _healthy(port: int) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2) as reply:
        return reply.status == 200
    return False
