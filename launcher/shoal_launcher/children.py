"""Starts the router and the shards, and listens to each."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from shoal_launcher.lines import Line
from shoal_proto import host
from shoal_proto.cache_directory import check_cache_directory
from shoal_proto.launch import Launch
from shoal_proto.process import Crashed, Report
from shoal_proto.settings import API_KEY_VARIABLES, SECRET_VARIABLE, Settings

# Each of these libraries would otherwise start a thread for every core of the host, whatever the quota.
_THREAD_VARIABLES = (
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class Child(Line):
    def __init__(self, name: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name = name
        self._last_words = ""
        self._cpu_s = 0.0
        # Each end reads as closed when the other's process dies, by whatever cause.
        lifeline, childs_end = socket.socketpair()
        super().__init__(lifeline, Report)
        with childs_end:
            self.process = subprocess.Popen(
                # -P keeps files in the user's working folder from shadowing modules.
                [sys.executable, "-P", "-m", *arguments],
                stdin=childs_end.fileno(),
                # Whatever a library prints goes with the log, which leaves stdout to the launcher.
                stdout=2,
                env=environment,
                # Keeps a terminal's Ctrl-C for the launcher, which stops its children in order.
                start_new_session=True,
            )

    def __str__(self) -> str:
        return f"{self.name} (pid {self.process.pid})"

    def take_messages(self) -> list[Report]:
        reports = super().take_messages()
        self._last_words = next((each.message for each in reports if isinstance(each, Crashed)), self._last_words)
        return reports

    def note_time_passed(self, seconds: float) -> None:
        # A heartbeat needs Python's lock, which a long call of a library may hold. That call still uses the processor.
        with suppress(psutil.Error):
            earlier_s, self._cpu_s = self._cpu_s, sum(psutil.Process(self.process.pid).cpu_times()[:2])
            self.still_s = self.still_s + seconds if self._cpu_s == earlier_s else 0

    def kill(self) -> None:
        """With whatever it has started, such as a compiler."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def wait(self) -> int:
        """For a child whose lifeline has ended. Killing does not change the status of one that is already exiting."""
        self.kill()
        return self.process.wait()

    def describe_exit(self) -> str:
        status = self.wait()
        if status == -signal.SIGKILL:
            return f"{self} was killed by SIGKILL. If nobody sent that, the system ran out of memory."
        if status < 0:
            return f"{self} was ended by signal {-status} ({signal.strsignal(-status)})."
        return f"{self} exited with status {status}" + (f": {self._last_words}" if self._last_words else ".")


def start_router(launch: Launch, python_path: str | None) -> Child:
    return Child("router", ["shoal_router", str(launch.file)], _environment(launch, 1, python_path))


def start_shard(launch: Launch, rank: int, python_path: str | None) -> Child:
    environment = _environment(launch, launch.threads_per_shard, python_path)
    # Left alone, gloo listens wherever the host's name resolves to, and NCCL on the first interface that it finds.
    interface = host.interface_of(launch.meeting.addresses[rank]) if launch.meeting else host.LOOPBACK_INTERFACE
    network = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    environment = network | environment if launch.meeting else environment | network
    # Its diagnostic service takes commands on a fixed port, from anyone on the host.
    environment.setdefault("NCCL_RAS_ENABLE", "0")
    return Child(f"shard {rank}", ["shoal_shard", str(launch.file), str(rank)], environment)


def _environment(launch: Launch, num_threads: int, python_path: str | None) -> dict[str, str]:
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(num_threads))
    for secret in (*API_KEY_VARIABLES, SECRET_VARIABLE):
        environment.pop(secret, None)
    if python_path:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), python_path]))
    # With no home to keep them in, compiled kernels last only as long as the launch.
    if not _has_writable_home():
        environment["XDG_CACHE_HOME"] = environment.get("XDG_CACHE_HOME") or launch.private_folder
        environment.setdefault("TRITON_HOME", environment["XDG_CACHE_HOME"])
    return environment


def check_kernel_cache(settings: Settings) -> None:
    """Raises StartupError if the shards could not write their compiled kernels."""
    if settings.backend != "reference" and (os.environ.get("XDG_CACHE_HOME") or _has_writable_home()):
        check_cache_directory()


def _has_writable_home() -> bool:
    return os.access(os.environ.get("HOME", ""), os.W_OK)
