"""An unwritable cache directory is reported in one line, with its path and the variable that selects it."""

import subprocess
import sys

import pytest
from server import launching

from shoal import Engine
from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_proto.settings import Settings

FAILING_CHILD = """
import os
from shoal_proto.process import run_child
run_child("shard", lambda launch: os.makedirs(os.environ["TARGET"]))
"""


@pytest.fixture
def blocked_path(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def test_the_launcher_reports_it_before_starting_a_process(model_folder, blocked_path):
    with launching(model=model_folder, env={"XDG_CACHE_HOME": str(blocked_path)}) as server:
        assert server.process.wait(30) == 1
        assert server.log().splitlines() == [
            f"Error: Cannot write to {blocked_path}/shoal: Not a directory. Set XDG_CACHE_HOME to a writable directory."
        ]


def test_the_engine_raises_it(model_folder, blocked_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked_path))
    with pytest.raises(StartupError, match=f"{blocked_path}.*XDG_CACHE_HOME"), Engine(str(model_folder)):
        pass


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "TRITON_CACHE_DIR"])
def test_a_child_reports_a_later_failure_without_a_traceback(tmp_path, blocked_path, monkeypatch, variable):
    (private_directory := tmp_path / "private").mkdir()
    paths = {"private_folder": str(private_directory), "model_folder": ""}
    launch = Launch(settings=Settings(model_id="m"), threads_per_shard=1, memory_budget_bytes=1, **paths)
    monkeypatch.setenv(variable, str(blocked_path))
    monkeypatch.setenv("TARGET", str(blocked_path / "shoal"))
    command = [sys.executable, "-c", FAILING_CHILD, launch.save()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        (line,) = child.stderr.read().splitlines()
    assert str(blocked_path) in line and variable in line
