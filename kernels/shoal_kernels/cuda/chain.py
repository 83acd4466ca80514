"""Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_turn(CHAINED: tl.constexpr):
    """Every kernel calls this before it touches memory that a kernel may write."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
