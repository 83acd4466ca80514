"""The back ends that the kernel tests run on, and random inputs for them."""

import functools
import importlib.util

import pytest
import torch

from shoal_kernels.backend import PAGE_TOKENS, Batch, Rows
from shoal_kernels.cpu import CpuBackend
from shoal_kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend(torch.device("cpu"))
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FUSED = [pytest.param("cpu", dtype, id=f"cpu-{dtype}") for dtype in DTYPES]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton runs only on Linux")
# Triton's interpreter has no bfloat16.
FUSED += [
    pytest.param("cuda", torch.float16, id="cuda-torch.float16", marks=needs_triton),
    pytest.param("cuda", torch.float32, id="cuda-torch.float32", marks=[needs_triton, pytest.mark.slow]),
]
SAMPLERS = ["cpu", pytest.param("cuda", marks=needs_triton)]
ALL = [*FUSED, pytest.param("reference", torch.float32, id="reference")]


@functools.cache
def backend_for(name, dtype):
    if name == "cuda":
        from shoal_kernels.cuda import CudaBackend, open_card

        return CudaBackend(open_card(torch.device("cpu")), dtype, query_group=3)
    return REFERENCE if name == "reference" else CpuBackend(dtype, num_threads=2)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def batch_of(backend, runs, pages, tokens=None):
    """A batch of (slot, first position, end position) runs."""
    slots, positions, spans = [], [], []
    for slot, start, end in runs:
        spans += range(len(slots), len(slots) + end - start, backend.span_rows)
        slots += [slot] * (end - start)
        positions += range(start, end)
    return Batch(Rows(ints(slots), ints(positions)), ints([*spans, len(slots)]), tokens, pages)


def scattered_pages(num_slots, max_length):
    per_slot = -(-max_length // PAGE_TOKENS)
    return torch.randperm(num_slots * per_slot, dtype=torch.int32).view(num_slots, per_slot)


def assert_close(actual, expected, backend, least=2e-5):
    """As close as the rounding of the back end's operands allows, relative to the size of the values."""
    tolerance = max(least, 3 * torch.finfo(backend.operand_dtype).eps)
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance * float(expected.abs().max()))
