import sys
from types import SimpleNamespace

import pytest
from fake_server import FakeServer, reference_tokenizer

from shoal.cli import main


@pytest.fixture(scope="session")
def router(tmp_path_factory):
    """A fake model that can think and call tools."""
    template = tmp_path_factory.mktemp("router") / "template.jinja"
    template.write_text("{# <think> #}{{ greeting }}" + reference_tokenizer().chat_template)
    limits = {"max_concurrent_requests": 8, "max_total_tokens": 1024, "payload_limit": 1 << 16}
    with FakeServer(tool_parser="hermes", chat_template=str(template), **limits) as server:
        server.url = f"http://127.0.0.1:{server.port}"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `shoal` in this process. Gives its status, and what it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shoal", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        status = ended.value.code or 0
        return SimpleNamespace(status=1 if isinstance(status, str) else status, out=out, err=f"{err}{status or ''}")

    return run
