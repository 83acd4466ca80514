"""Makes the torch operations that remain in a model give each row the same bits, whatever other rows there are.

Most already do, on one thread of a CPU. But an activation takes the last few elements of a tensor down a scalar path
that rounds differently, and a matrix product picks its order of summation by the number of rows. On a GPU,
so does a sum along a row, when there are few.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What one turn of torch's vector loop takes, at most.
BLOCK = 32
_ACTIVATIONS = {"celu", "elu", "gelu", "log_sigmoid", "mish", "selu", "sigmoid", "silu", "softplus"}
_REDUCTIONS = {"mean", "sum"}


class Steady(TorchFunctionMode):
    """One for each piece of code that is run again and again."""

    def __init__(self) -> None:
        super().__init__()
        self._has_run = self._is_needed = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Watching every call takes time, so it stops if the first run gave it nothing to do."""
        with torch.inference_mode(), self if self._is_needed or not self._has_run else nullcontext():
            yield
        self._has_run = True

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and args:
            self._is_needed = True
            rows = args[0].reshape(-1, args[0].shape[-1])
            blocks = F.pad(rows, (0, 0, 0, -len(rows) % BLOCK)).split(BLOCK)
            product = torch.cat([func(block, *args[1:], **kwargs) for block in blocks])
            return product[: len(rows)].view(*args[0].shape[:-1], product.shape[1])
        if func.__name__ in _ACTIVATIONS and args and _has_tail(x := args[0]):
            self._is_needed = True
            padded = F.pad(x.flatten(), (0, -x.numel() % BLOCK))
            return func(padded, *args[1:], **kwargs)[: x.numel()].view(x.shape)
        if func.__name__ in _REDUCTIONS and args and _sums_rows_on_gpu(x := args[0], *args[1:], **kwargs):
            self._is_needed = True
            padded = F.pad(x.flatten(0, -2), (0, 0, 0, max(0, BLOCK - x.shape[:-1].numel())))
            result = func(padded.view(*[1] * (x.ndim - 2), *padded.shape), *args[1:], **kwargs)
            kept = (1,) * (result.ndim == x.ndim)
            return result.flatten()[: x.shape[:-1].numel()].view(x.shape[:-1] + kept)
        return func(*args, **kwargs)


def _sums_rows_on_gpu(x: Tensor, dim: object = None, *others: object, **options: object) -> bool:
    return x.is_cuda and x.ndim > 1 and x.is_floating_point() and dim in (-1, x.ndim - 1)


def _has_tail(x: Tensor) -> bool:
    return x.is_cpu and x.ndim > 0 and (x.shape[-1] % BLOCK != 0 or x.stride(-1) != 1)
