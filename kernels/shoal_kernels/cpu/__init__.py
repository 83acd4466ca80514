"""The back end for CPUs: Numba kernels over vector primitives, replayed by a team of threads."""

from shoal_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
