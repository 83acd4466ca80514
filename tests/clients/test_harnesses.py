"""Programs that load, score and probe a server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from server import MODEL, serving

BIN = Path(sys.executable).parent
EVALUATION = Path(__file__).parents[2] / "benchmarks" / "evaluation.py"


def run(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


def test_guidellm_gets_the_lengths_that_it_asks_for(server, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
    }
    run(BIN / "guidellm", "run", "--disable-console", *(f"{k}={v}" for k, v in options.items()), folder=tmp_path)
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [16] * 6


def test_lm_eval_scores_as_its_own_transformers_back_end_does(tmp_path):
    # In float32, since two ways of rounding to bfloat16 can pick different answers.
    with serving("--dtype", "float32", "--kv-cache-memory", "512MiB") as server:
        output = run(sys.executable, EVALUATION, server.url, "--items", 8, folder=tmp_path)
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 3 and any(row["shoal"] > 0 for row in rows if row["metric"] != "bits_per_byte")
    assert [row["shoal"] for row in rows] == pytest.approx([row["transformers"] for row in rows], abs=1e-4)


def test_schemathesis_finds_no_server_error(tmp_path):
    # A short context ends the answers that have no limit, and the parser lets requests with tools through.
    with serving("--max-total-tokens", 64, "--tool-parser", "hermes", model=MODEL) as server:
        options = ["--checks", "not_a_server_error", "--mode", "all", "--max-examples", 40, "--seed", 0]
        options += ["--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", 120]
        output = run(BIN / "schemathesis", "run", f"{server.url}/openapi.json", *options, folder=tmp_path)
        print(output)
        assert server.metric("tgi_request_success") > 100 and "Traceback" not in server.log()
