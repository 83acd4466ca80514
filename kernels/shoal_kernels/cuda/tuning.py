"""Chooses a kernel's configuration by timing the candidates on the GPU.

A candidate counts only if its output equals the baseline's bit for bit, so tuning never changes a result. Choices are
stored in Triton's cache directory, keyed by GPU, Triton version, kernel source, problem and candidates.
"""

import hashlib
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

log = logging.getLogger(__name__)
# Launches in one timed sequence.
LAUNCH_COUNT = 8
# A trial rotates among copies of its input that total this size, which no L2 cache holds.
ROTATION_BYTES = 128 << 20
_CHOICE_FILE = "choice.txt"


class Trial(NamedTuple):
    # Takes a configuration and the launch's index in the timed sequence.
    launch: Callable[[Any, int], None]
    output: Tensor


class Problem(Protocol):
    """A hashable description of everything that decides which configuration is fastest."""

    def __hash__(self) -> int: ...

    def list_kernels(self) -> Sequence[Any]: ...

    def list_candidates(self) -> Sequence[Hashable]:
        """The baseline comes first."""


class Profiler(Protocol):
    device_name: str

    def compile(self, operations: Sequence[Callable[[], None]]) -> None:
        """Compiles the kernels that `operations` launch, in parallel. It runs none, and ignores errors."""

    def measure_seconds(self, operations: Callable[[], None]) -> float: ...


class Tuner:
    """With no `profiler`, it selects each problem's baseline."""

    def __init__(self, profiler: Profiler | None = None) -> None:
        self._profiler = profiler
        self.choices: dict[Problem, Any] = {}

    def select_config(self, problem: Problem, build_trial: Callable[[], Trial]) -> Any:
        """The first call for a problem may allocate and synchronize, so it must not be in a graph capture."""
        if problem not in self.choices:
            candidates, index = problem.list_candidates(), 0
            if self._profiler and len(candidates) > 1:
                index = _load_or_tune(self._profiler, problem, candidates, build_trial)
            self.choices[problem] = candidates[index]
        return self.choices[problem]


def copy_for_rotation(tensor: Tensor) -> list[Tensor]:
    count = min(LAUNCH_COUNT, math.ceil(ROTATION_BYTES / max(tensor.nbytes, 1)))
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


def _load_or_tune(
    profiler: Profiler, problem: Problem, candidates: Sequence[Hashable], build_trial: Callable[[], Trial]
) -> int:
    sources = [kernel.cache_key for kernel in problem.list_kernels()]
    key = repr((profiler.device_name, triton.__version__, sources, problem, candidates))
    cache, names = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), list(map(repr, candidates))
    if (path := cache.get_file(_CHOICE_FILE)) and (name := Path(path).read_text()) in names:
        return names.index(name)
    seconds = _time_candidates(profiler, candidates, build_trial())
    # CUDA graphs and kernels' code need the trial's memory, and do not allocate through torch.
    torch.cuda.empty_cache()
    times = ", ".join(f"{name}: {1e6 * each:.1f}" for name, each in zip(names, seconds, strict=True))
    log.debug("Tuned %s. Microseconds: %s", problem, times)
    index = seconds.index(min(seconds))
    cache.put(names[index], _CHOICE_FILE, binary=False)
    return index


def _time_candidates(profiler: Profiler, candidates: Sequence[Hashable], trial: Trial) -> list[float]:
    """The time of one launch, or infinity for a candidate that cannot run or that gives other bits."""

    def compute_output(config: Hashable) -> Tensor:
        trial.output.fill_(1)
        trial.launch(config, 0)
        return trial.output

    def launch_sequence(config: Hashable) -> None:
        for index in range(LAUNCH_COUNT):
            trial.launch(config, index)

    def time_candidate(config: Hashable) -> float:
        try:
            if not torch.equal(compute_output(config), expected):
                return math.inf
        except (triton.TritonError, RuntimeError) as error:
            log.debug("The candidate %s cannot run: %s", config, error)
            return math.inf
        return profiler.measure_seconds(partial(launch_sequence, config)) / LAUNCH_COUNT

    profiler.compile([partial(trial.launch, config, 0) for config in candidates])
    expected = compute_output(candidates[0]).clone()
    return list(map(time_candidate, candidates))
