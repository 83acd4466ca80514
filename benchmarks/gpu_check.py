"""Check the cuda back end on this machine's GPU, and measure it. Needs no network and no checkpoint.

Each part runs in a process of its own, so one that fails, hangs or breaks its CUDA context costs only itself.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each part's module in gpu/, its function, and the seconds that it may take.
PARTS = {
    "kernels": ("kernels", "check", 150),
    "timings": ("kernels", "time_all", 90),
    "answers": ("answers", "check", 210),
    "families": ("features", "check_families", 210),
    "modules": ("features", "check_modules", 210),
    "speeds": ("speeds", "measure_shoal", 210),
    "transformers": ("speeds", "measure_transformers", 210),
    "quantized": ("quantized", "check", 210),
    "profile": ("profiles", "profile_steps", 210),
}
USUAL_PARTS = ["kernels", "answers", "families", "modules", "speeds", "transformers", "quantized", "timings"]
TOTAL_S = 570
CLEAN_UP_S = 25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all but profile")
    parser.add_argument("--rehearse", action="store_true", help="use tiny models in Triton's interpreter, with no GPU")
    parser.add_argument("--report", type=Path, default="gpu-report.txt", help="the file that gets a copy of the output")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if arguments.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    if arguments.inside:
        return run_here(arguments.parts[0], arguments.rehearse, arguments.inside)

    with copy_output(arguments.report):
        return run_parts(arguments.parts or USUAL_PARTS, arguments.rehearse)


@contextlib.contextmanager
def copy_output(path):
    """Copies the output and errors of this process and its children to `path`."""
    original_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with subprocess.Popen(["tee", path], stdin=subprocess.PIPE) as tee:
        for descriptor in original_descriptors:
            os.dup2(tee.stdin.fileno(), descriptor)
        try:
            yield
        finally:
            sys.stdout.flush()
            for descriptor, original in original_descriptors.items():
                os.dup2(original, descriptor)
    print(f"To report a problem, attach {path}.")


def run_parts(parts, rehearse):
    from gpu.bench import Bench
    from gpu.speeds import print_table

    deadline, outcomes = time.monotonic() + TOTAL_S, {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(rehearse, Path(folder))
        print(bench.describe(), flush=True)
        for part in parts:
            print(f"\n== {part}", flush=True)
            started = time.monotonic()
            outcome = run_apart(part, rehearse, folder, min(PARTS[part][2], deadline - started))
            outcomes[part] = outcome, time.monotonic() - started
        print_table(bench)
    print("\n== summary")
    for part, (outcome, seconds) in outcomes.items():
        print(f"{part:<14}{outcome:<13}{seconds:4.0f} s")
    return any(outcome != "passed" for outcome, _ in outcomes.values())


def run_apart(part, rehearse, folder, timeout_s):
    if timeout_s <= 0:
        return "NOT RUN"
    with subprocess.Popen([sys.executable, __file__, part, "--inside", folder, *["--rehearse"] * rehearse]) as process:
        try:
            return "FAILED" if process.wait(timeout_s) else "passed"
        except subprocess.TimeoutExpired:
            # An interrupt shows where the part was, and lets it stop its server.
            process.send_signal(signal.SIGINT)
            try:
                process.wait(CLEAN_UP_S)
            except subprocess.TimeoutExpired:
                process.kill()
            return "OUT OF TIME"


def run_here(part, rehearse, folder):
    from gpu.bench import Bench

    # A shell's background jobs start with interrupts ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    module, function, _ = PARTS[part]
    bench = Bench(rehearse, folder)
    getattr(importlib.import_module(f"gpu.{module}"), function)(bench)
    return bench.num_failed > 0


if __name__ == "__main__":
    sys.exit(main())
