"""What a device can do at best, and how long something takes on it."""

import statistics
import time
from typing import NamedTuple

import torch
import triton

# NVIDIA's figure for dense bf16 on the H100 SXM and the H200, which alone have 132 processors.
HOPPER_OPERATIONS_PER_S = 989e12


class Peaks(NamedTuple):
    bytes_per_s: float
    operations_per_s: float

    def __str__(self):
        return f"{self.bytes_per_s / 1e9:,.0f} GB/s, {self.operations_per_s / 1e12:,.1f} TFLOP/s"


def peaks_of(device):
    """The maker's figures where they are known, and otherwise what torch reaches."""
    if device.type == "cpu":
        matrix = torch.randn(512, 512)
        seconds = seconds_for(device, matrix.sum), seconds_for(device, lambda: matrix @ matrix)
        return Peaks(matrix.nbytes / seconds[0], 2 * len(matrix) ** 3 / seconds[1])
    found = triton.runtime.driver.active.utils.get_device_properties(device.index)
    # The clock is in kHz, the bus is in bits, and each tick carries two transfers.
    bytes_per_s = found["mem_clock_rate"] * 1e3 * found["mem_bus_width"] / 8 * 2
    if torch.cuda.get_device_capability(device) == (9, 0) and found["multiprocessor_count"] == 132:
        return Peaks(bytes_per_s, HOPPER_OPERATIONS_PER_S)
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    return Peaks(bytes_per_s, 2 * len(matrix) ** 3 / seconds_for(device, lambda: matrix @ matrix))


def seconds_for(device, work):
    if device.type == "cpu":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    # Queued back to back, so that the first run hides the time that it takes to launch the others.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[index].elapsed_time(marks[index + 1]) for index in range(len(marks) - 1)) / 1e3
