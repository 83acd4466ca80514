"""The router's handle on the fork server."""

import socket
import subprocess
import sys
import tempfile
import weakref

from shoal_proto.shard_pb2 import Vocabulary
from shoal_router.grammar_workers.protocol import encode_model
from shoal_router.tools.markup import Markup


class ForkServer:
    """Starts the process without waiting for it. It ends on `close`, and when this object or the router does."""

    def __init__(self, vocabulary: Vocabulary, markup: Markup) -> None:
        self._control, server_end = socket.socketpair()
        self._control.setblocking(False)
        # A file and not a pipe, so that writing does not wait for the process to start.
        with server_end, tempfile.TemporaryFile() as arguments:
            arguments.write(encode_model(vocabulary, markup))
            arguments.seek(0)
            command = [sys.executable, "-P", "-m", "shoal_router.grammar_workers", str(server_end.fileno())]
            self._process = subprocess.Popen(command, stdin=arguments, pass_fds=[server_end.fileno()])
        # Sockets to workers that can take another job.
        self.idle_workers: list[socket.socket] = []
        self.close = weakref.finalize(self, _stop_processes, self._process, self._control, self.idle_workers)

    def fork_worker(self) -> socket.socket:
        """Returns a socket to a new worker. Raises OSError if the fork server has died."""
        connection, worker_end = socket.socketpair()
        with worker_end:
            try:
                socket.send_fds(self._control, [b"f"], [worker_end.fileno()])
            except OSError:
                connection.close()
                raise
        return connection


def _stop_processes(process: subprocess.Popen[bytes], control: socket.socket, workers: list[socket.socket]) -> None:
    control.close()
    while workers:
        workers.pop().close()
    process.kill()
    process.wait()
