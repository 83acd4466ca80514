"""A card made of Triton's interpreter, so that the back end's own code can be tested with no GPU.

It needs TRITON_INTERPRET=1 from before Triton is imported, and float16 or float32: the interpreter has no bfloat16.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import ir
from triton.runtime import interpreter

from shoal_kernels.backend import Reading
from shoal_kernels.cuda.card import Chip
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.tuning import Tuner
from shoal_kernels.quantized import saturate_to

TENSOR_CORE_DEPTH = 16


class Interpreter:
    device = torch.device("cpu")
    # So few processors that tiny matrices meet the same tiles as real ones do on a real card.
    chip = Chip(capability=80, processors=4, shared_bytes=227 << 10)

    def __init__(self) -> None:
        self.options, self.tuner = self.chip.launch_options, Tuner()
        _adapt_interpreter()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants, **self.options)

    def write(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def read(self, tensors: Sequence[Tensor]) -> Reading:
        return Reading([tensor.clone() for tensor in tensors])

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        return operations


@cache
def _adapt_interpreter() -> None:
    builder = interpreter.interpreter_builder
    builder.create_dot, builder.create_descriptor_reduce = _dot_in_order, _add_to_descriptor
    builder.create_fp_to_fp = _convert_fp8
    # Most of its time would go on two things. One is a test for overflow, whose result only a debugging run reads.
    builder.options = replace(builder.options, sanitize_overflow=False)
    # The other is to swap the language's functions for its own at every call, which once is enough for.
    for function in (wait_for_turn, tl.sum):
        interpreter._patch_lang(function.fn)
    # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
    swapped = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: swapped


def _dot_in_order(a: Any, b: Any, start: Any, *_: object) -> Any:
    """Sums as a tensor core does, a fixed number of products at a time. NumPy's own order depends on the shapes."""
    total, left, right = start.data, _to_float64(a), _to_float64(b)
    for first in range(0, len(right), TENSOR_CORE_DEPTH):
        part = slice(first, first + TENSOR_CORE_DEPTH)
        total = (total + left[:, part] @ right[part]).astype(np.float32)
    return interpreter.TensorHandle(total, start.dtype.scalar)


def _to_float64(operand: Any) -> np.ndarray:
    if operand.dtype.is_fp8():
        return torch.tensor(operand.data).view(torch.float8_e4m3fn).double().numpy()
    return operand.data.astype(np.float64)


def _convert_fp8(source: Any, target_type: Any, *_: object) -> Any:
    """Saturates and rounds ties to even, as a GPU does and Triton's interpreter does not."""
    if source.dtype.is_fp8():
        values = _to_float64(source).astype(interpreter._get_np_dtype(target_type))
    else:
        values = saturate_to(torch.tensor(source.data), torch.float8_e4m3fn).view(torch.uint8).numpy()
    return interpreter.TensorHandle(values, target_type.scalar)


def _add_to_descriptor(_kind: object, descriptor: Any, addend: Any, indices: Any) -> None:
    pointers, mask = descriptor.materialize_pointers(indices)
    interpreter.interpreter_builder.create_atomic_rmw(
        ir.ATOMIC_OP.FADD, pointers, addend, mask, ir.MEM_SEMANTIC.RELAXED, None
    )
