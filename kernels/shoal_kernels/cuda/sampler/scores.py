"""Elementwise arithmetic: temperature scaling, and the Gumbel noise that `shoal_kernels.sampling` defines."""

import triton
import triton.language as tl

from shoal_kernels import sampling

INFINITY, LIMIT = tl.constexpr(float("inf")), tl.constexpr(sampling.LOGIT_LIMIT)
GOLDEN_GAMMA = tl.constexpr(sampling.GOLDEN_GAMMA)
FIRST_FACTOR, SECOND_FACTOR = map(tl.constexpr, sampling.MIX_FACTORS)


@triton.jit
def load_scores(scores, indices, count):
    return tl.load(scores + indices, mask=indices < count, other=-INFINITY)


@triton.jit
def scale_logits(logits, maximum, temperature):
    """(logits - maximum) / temperature. A temperature of 0 returns `logits`, whose order no rounding then changes."""
    if temperature != 0:
        logits = tl.maximum(tl.div_rn(logits - maximum, temperature), -LIMIT)
    return logits


@triton.jit
def get_max_score(maximum, temperature):
    """What `scale_logits` returns for `maximum` itself."""
    return tl.where(temperature != 0, 0.0, maximum)


@triton.jit
def load_row_key(keys, params):
    return _split_mix(tl.load(keys + params.slot), params.length - 1)


@triton.jit
def add_gumbel_noise(scores, ids, row_key):
    return scores - tl.log(_draw_exponential((_split_mix(row_key, ids) >> 32).to(tl.uint32)))


@triton.jit
def _split_mix(key, index):
    bits = key.to(tl.uint64) + (index.to(tl.uint64) + 1) * GOLDEN_GAMMA
    bits = (bits ^ (bits >> 30)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 27)) * SECOND_FACTOR
    return bits ^ (bits >> 31)


@triton.jit
def _draw_exponential(bits):
    """-log(1 - uniform) for 32 random bits, to float32's precision at both ends. Most GPUs are slow in float64."""
    uniform, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return tl.where(uniform < 1 / 32, series, -tl.log(rest))
