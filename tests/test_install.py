"""Installs shoal as a user does, into a new environment outside the checkout, and uses it there."""

import importlib.metadata as metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import server
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
EXAMPLE = f"""
import shoal, sys
from pathlib import Path
from shoal import Engine

assert Path(shoal.__file__).is_relative_to(sys.prefix) and Path(shoal.__file__).with_name("py.typed").exists()
with Engine({server.MODEL!r}, num_shards=2) as engine:
    for result in engine.generate(["The tide", "A map"], max_tokens=32, temperature=0):
        print(repr(result.text))
"""


def link_dependencies(packages):
    """Lends the new environment what shoal declares and what that declares, and nothing else. It spares gigabytes."""
    wanted = [(text, "") for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    seen = set()
    while wanted:
        text, extra = wanted.pop()
        need = Requirement(text)
        if (text, extra) in seen or (need.marker and not need.marker.evaluate({"extra": extra})):
            continue
        seen.add((text, extra))
        installed = metadata.distribution(need.name)
        wanted += [(each, extra) for each in installed.requires or () for extra in ("", *need.extras)]
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(installed.locate_file(name))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_and_runs_the_example(source, tmp_path, monkeypatch):
    def run(*words):
        return subprocess.check_output(words, text=True)

    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    programs = tmp_path / "environment/bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    link_dependencies(next(programs.parent.glob("lib/*/site-packages")))
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (target,) = tmp_path.glob("shoal-*.whl")
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", target)

    (tmp_path / "example.py").write_text(EXAMPLE)
    printed = run(programs / "python", "example.py").splitlines()
    monkeypatch.setattr(server, "LAUNCHER", programs / "launcher")
    with server.serving("--num-shards", 2) as served:
        body = {"prompt": ["The tide", "A map"], "max_tokens": 32, "temperature": 0}
        assert printed == [repr(choice["text"]) for choice in served.json("/v1/completions", body)["choices"]]
        assert len(served.json("/info")["shards"]) == 2
        assert served.open("/ui").status == 200
        (tmp_path / "in.jsonl").write_text('{"prompt": "The tide", "max_tokens": 2}')
        assert "1 rows" in run(programs / "shoal", "batch", "in.jsonl", "-o", "out.jsonl", "--url", served.url)
