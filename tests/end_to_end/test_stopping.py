"""The ends of a real server's life. tests/launcher stages many more, over scripted children."""

import os
import signal
import socket
from pathlib import Path

from server import events, is_alive, launching, serving, wait_for, wait_until_gone

NUM_TOKENS = 200
LONG_STREAM = {"prompt": "Once upon a time", "max_tokens": NUM_TOKENS, "ignore_eos": True, "stream": True}


def test_sigterm_lets_a_running_stream_finish():
    with serving("--speculate", 0) as server:
        children, shard_pid = server.children(), server.json("/info")["shards"][0]["pid"]
        with server.open("/v1/completions", LONG_STREAM | {"stream_options": {"include_usage": True}}) as reply:
            stream = events(reply)
            next(stream)
            # Holds the stream open for as long as the checks take, however fast the machine.
            os.kill(shard_pid, signal.SIGSTOP)
            try:
                server.process.terminate()
                wait_for(lambda: not server.is_healthy())
            finally:
                os.kill(shard_pid, signal.SIGCONT)
            *_, last = stream
        assert last["usage"]["completion_tokens"] == NUM_TOKENS
        assert server.process.wait(60) == 0
        assert not any(map(is_alive, children))
        assert "Traceback" not in server.log()


def test_nothing_outlives_a_killed_launcher():
    with serving("--num-shards", 2, "--speculate", 0) as server:
        children = server.children()
        launch_file = next(Path(word) for word in children[0].cmdline() if word.endswith("launch.json"))
        with server.open("/v1/completions", LONG_STREAM) as reply:
            next(events(reply))
            server.process.kill()
            wait_until_gone(children)
        # The router, its grammar fork server, and two shards.
        assert len(children) == 4
        assert not launch_file.parent.exists()


def test_a_port_in_use_is_the_last_word():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launching("--port", port, "--speculate", 0) as server:
            assert server.process.wait(600) == 1
            assert str(port) in server.log().splitlines()[-1]
            assert "Starting" not in server.log()
            assert "Traceback" not in server.log()


def test_a_cache_that_cannot_be_reserved_names_its_flag():
    with launching("--kv-cache-memory", "1000TB", "--speculate", 0) as server:
        assert server.process.wait(600) == 1
        assert "--kv-cache-memory" in server.log()
        assert "Traceback" not in server.log()
