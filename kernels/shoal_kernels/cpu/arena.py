"""Memory for weights and buffers: zeroed, aligned, and untouched until it is used."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

from shoal_kernels.cpu.target import CACHE_LINE_BYTES

BLOCK_BYTES = 256 << 20


class Arena:
    """Carves tensors out of large NumPy arrays, for which NumPy asks the system for huge pages."""

    def __init__(self) -> None:
        self._free = np.zeros(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size + CACHE_LINE_BYTES > len(self._free):
                self._free = np.zeros(max(size + CACHE_LINE_BYTES, BLOCK_BYTES), np.uint8)
            start = -self._free.ctypes.data % CACHE_LINE_BYTES
            memory, self._free = self._free[start : start + size], self._free[start + size :]
        return torch.from_numpy(memory).view(dtype).view(shape)
