"""The fuzz runner enforces its limits, and names the seed that reproduces a failure."""

import pytest
from fuzzing import CpuTimeoutError, run_fuzzer


@pytest.fixture(autouse=True)
def use_quick_form(monkeypatch):
    monkeypatch.delenv("FUZZ_SECONDS", raising=False)
    monkeypatch.delenv("FUZZ_SEED", raising=False)


def test_the_reported_seed_reproduces_the_failure(monkeypatch):
    def check_input(rng):
        assert rng.random() > 0.2

    with pytest.raises(AssertionError) as failure:
        run_fuzzer(check_input, 100)
    monkeypatch.setenv("FUZZ_SEED", failure.value.__notes__[0].partition("=")[2])
    with pytest.raises(AssertionError):
        run_fuzzer(check_input, 1)


def test_an_infinite_loop_times_out():
    def loop_forever(rng):
        while True:
            rng.random()

    with pytest.raises(CpuTimeoutError):
        run_fuzzer(loop_forever, 1, cpu_timeout_s=0.2)


def test_an_allocation_past_the_memory_limit_fails():
    with pytest.raises(MemoryError):
        run_fuzzer(lambda rng: bytes(1 << 30), 1, memory_limit_bytes=1 << 26)
