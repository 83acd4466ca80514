"""The back end for NVIDIA GPUs: Triton kernels, replayed from CUDA graphs."""

from shoal_kernels.cuda.backend import CudaBackend
from shoal_kernels.cuda.card import open_card

__all__ = ["CudaBackend", "open_card"]
