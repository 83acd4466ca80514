"""The activation functions that GEMM kernels apply to their float32 accumulators."""

import math

import triton
import triton.language as tl

ROOT_HALF, ROOT_8_OVER_PI = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def apply_activation(x, projection, EPILOGUE: tl.constexpr):
    """Only a gated EPILOGUE reads `projection`."""
    if EPILOGUE == "SWIGLU":
        x = x / (1 + tl.exp(-x)) * projection
    elif EPILOGUE == "GEGLU":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        x = x / (1 + tl.exp(-(x + 0.044715 * x * x * x) * ROOT_8_OVER_PI)) * projection
    elif EPILOGUE == "GELU":
        x = 0.5 * x * (1 + tl.erf(x * ROOT_HALF))
    return x
