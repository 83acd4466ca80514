"""Other projects' clients against real servers. `make test-clients` runs these, in an environment of their own."""

import os
import shutil

import pytest
import server as launched

# No client reports to its maker, or looks for a data set on the Hub.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
# The server runs in its own environment, whatever versions the clients have asked for in this one.
launched.LAUNCHER = shutil.which("launcher")


@pytest.fixture(scope="session")
def server():
    with launched.serving("--kv-cache-memory", "512MiB") as server:
        yield server
        assert "Traceback" not in server.log()
