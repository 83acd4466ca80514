import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from backends import needs_triton

GPU_CHECK = Path(__file__).parents[2] / "benchmarks/gpu_check.py"


def gpu_check(*arguments):
    """Returns the result, and the text of the report."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = [sys.executable, GPU_CHECK, "--report", report.name, *arguments]
        return subprocess.run(command, capture_output=True, text=True), report.read()


def rehearse(*halves):
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda parts: gpu_check("--rehearse", *parts), halves))
    output = "".join(report + result.stderr for result, report in results)
    assert not any(result.returncode for result, _ in results), output
    assert all(result.stdout.startswith(report) for result, report in results)
    return output


@needs_triton
def test_experts_on_two_shards_windows_and_a_grammar_pass_through_the_launcher():
    output = rehearse(["families"])
    assert output.count("ok      same request, same answer") == output.count("ok      parity") == 2
    assert "ok      a grammar is kept" in output


@needs_triton
@pytest.mark.slow
def test_the_rest_of_the_rehearsal_passes_on_one_shard_and_three_with_drafts_modules_and_quantized():
    output = rehearse(["answers", "modules"], ["kernels", "timings", "speeds", "transformers", "quantized"])
    assert output.count("ok      same request, same answer") == 5
    assert "ok      the same answers with --speculate 3" in output


def test_with_no_gpu_it_says_so_at_once():
    result, _ = gpu_check()
    assert result.returncode == 1
    assert "ARGS=--rehearse" in result.stderr
