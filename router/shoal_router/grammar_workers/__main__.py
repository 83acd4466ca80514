"""The fork server: loads the vocabulary once, and forks a worker for each socket that the router sends it.

It runs as `python -m shoal_router.grammar_workers CONTROL_FD`, with the result of `encode_model` on stdin, and exits
when the router closes the control socket. It has one thread, so forking is safe.
"""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from shoal_router.grammar_workers.protocol import decode_model
from shoal_router.grammar_workers.worker import Worker


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The kernel then reaps the workers.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    worker = Worker(*decode_model(sys.stdin.buffer.read()))
    # A collection in a worker would otherwise copy every page that it visits.
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        # If fork fails, the router sees the socket close before STARTED.
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if not os.fork():
                try:
                    control.close()
                    worker.serve(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
