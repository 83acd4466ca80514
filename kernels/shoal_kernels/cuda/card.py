"""What the back end asks of CUDA itself: launches, copies that never wait, and graphs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import torch
import triton
from torch import Tensor

from shoal_kernels.backend import GraphCaptureError, Reading
from shoal_kernels.cuda.tuning import Tuner

TIMED_REPLAYS = 3


@dataclass(frozen=True)
class Chip:
    capability: int
    processors: int
    # The most that one program may use.
    shared_bytes: int

    @property
    def launch_options(self) -> dict[str, bool]:
        """For every kernel. Left to itself, the compiler could fuse a multiply and an add in one variant only."""
        chained = self.capability >= 90
        return {"enable_fp_fusion": False, "launch_pdl": chained, "CHAINED": chained}


class Card(Protocol):
    device: torch.device
    chip: Chip
    tuner: Tuner

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None: ...

    def write(self, target: Tensor, source: Tensor) -> None: ...

    def read(self, tensors: Sequence[Tensor]) -> Reading: ...

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """A faster way to repeat operations that have already run once."""


def open_card(device: torch.device, *, graphs: bool = True) -> Card:
    """The host's processor stands for Triton's interpreter."""
    if device.type == "cuda":
        return Gpu(device, graphs)

    from shoal_kernels.cuda.interpreter import Interpreter

    return Interpreter()


class Gpu:
    """Triton launches on torch's current device, so that must be this one."""

    def __init__(self, device: torch.device, graphs: bool) -> None:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        os.environ.setdefault("TRITON_CACHE_DIR", str(Path(cache_home, "shoal", "triton")))
        major, minor = torch.cuda.get_device_capability(device)
        found = triton.runtime.driver.active.utils.get_device_properties(device.index)
        self.device = device
        self.chip = Chip(10 * major + minor, found["multiprocessor_count"], found["max_shared_mem"])
        self.options = self.chip.launch_options
        self.device_name, self.tuner = torch.cuda.get_device_name(device), Tuner(self)
        self._may_capture, self._compiles_only = graphs, False
        # Kept, since torch cannot capture into a pool once the last graph in it is gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool, self._capture_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        kernel.run(*arguments, grid=grid, warmup=self._compiles_only, **constants, **self.options)

    def compile(self, operations: Sequence[Callable[[], None]]) -> None:
        self._compiles_only = True
        try:
            with (
                ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads,
                triton.AsyncCompileMode(threads, ignore_errors=True),
            ):
                for operation in operations:
                    operation()
        finally:
            self._compiles_only = False

    def measure_seconds(self, operations: Callable[[], None]) -> float:
        graph = self._capture_graph(operations)
        # The replay before the first event hides the host's launch time.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + TIMED_REPLAYS)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3

    def write(self, target: Tensor, source: Tensor) -> None:
        # torch reuses a pinned buffer only once the copies from it have run.
        target.copy_(_pinned_like(target).copy_(source), non_blocking=True)

    def read(self, tensors: Sequence[Tensor]) -> Reading:
        copies = [_pinned_like(tensor).copy_(tensor.contiguous(), non_blocking=True) for tensor in tensors]
        arrival = torch.cuda.Event()
        arrival.record()
        return Reading(copies, arrival)

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        if not self._may_capture:
            return operations
        self._graphs.append(graph := self._capture_graph(operations, self._pool))
        return graph.replay

    def _capture_graph(self, operations: Callable[[], None], pool: Any = None) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would empty the caches for each of many captures.
        with torch.cuda.stream(self._capture_stream):
            # NCCL's watchdog goes on calling CUDA from its own thread.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                operations()
                graph.capture_end()
            except RuntimeError as error:
                # An invalidated capture fails again as it ends, with a message that hides the cause.
                with suppress(RuntimeError):
                    graph.capture_end()
                raise GraphCaptureError(str(error)) from error
        return graph


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
