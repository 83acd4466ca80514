from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, assert_close, backend_for, batch_of, scattered_pages
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from shoal_kernels.backend import PAGE_TOKENS, HeadNorms, Heads

LENGTHS = [1, 16, 17, 129, 270]
HEADS = [
    Heads(queries=6, kv=2, size=64, group=3, offset=0),
    Heads(queries=4, kv=2, size=80, group=3, offset=2),
    Heads(queries=2, kv=2, size=128, group=1, offset=0),
    Heads(queries=8, kv=1, size=12, group=8, offset=0),
]
# Heads, a window, and whether they have norms.
CASES = {f"size{heads.size}": (heads,) for heads in HEADS} | {
    "short window and norms": (HEADS[1], 5, True),
    "window of a block and more": (HEADS[3], 140),
}


class Sequences:
    def __init__(self, backend, dtype, heads, window=0, normed=False):
        """`dtype` is that of the KV cache."""
        self.backend, self.dtype, self.heads, self.window = backend, dtype, heads, window
        self.norms = HeadNorms(*(1 + 0.3 * torch.randn(2, heads.size)), epsilon=0.1) if normed else None
        self.qkv = [torch.randn(length, (heads.queries + 2 * heads.kv) * heads.size) for length in LENGTHS]
        turns = torch.randn(max(LENGTHS), heads.size // 2)
        self.angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        self.scale = 2 / heads.size**0.5

    def attend(self, steps):
        """Runs each step's (slot, start, end) runs on a cache that starts full of NaN."""
        heads, pages = self.heads, scattered_pages(len(LENGTHS), max(LENGTHS))
        cache = torch.full((pages.numel(), heads.kv, 2, PAGE_TOKENS, heads.size), torch.nan, dtype=self.dtype)
        results = []
        for runs in steps:
            batch = batch_of(self.backend, runs, pages)
            qkv = torch.cat([self.qkv[slot][start:end] for slot, start, end in runs])
            results.append(torch.empty(len(qkv), heads.queries * heads.size, dtype=self.backend.operand_dtype))
            self.backend.rotate_and_store(qkv, self.angles, heads, batch, cache, self.norms)
            self.backend.attend(qkv, self.scale, heads, batch, cache, results[-1], self.window)
        return torch.cat(results)

    def expected(self, slot):
        heads = self.heads
        by_head = self.qkv[slot].unflatten(1, (-1, heads.size)).transpose(0, 1)
        queries, keys, values = by_head.split([heads.queries, heads.kv, heads.kv])
        if norms := self.norms:
            queries = F.rms_norm(queries, (heads.size,), norms.query, norms.epsilon)
            keys = F.rms_norm(keys, (heads.size,), norms.key, norms.epsilon)
        cos, sin = (half.repeat(1, 2) for half in self.angles[: LENGTHS[slot]].chunk(2, dim=1))
        queries, keys = apply_rotary_pos_emb(queries, keys, cos, sin, unsqueeze_dim=0)
        kv_head = (torch.arange(heads.queries) + heads.offset) // heads.group
        keys, values = (x.to(self.dtype).float()[kv_head] for x in (keys, values))
        seen = (
            torch.ones(LENGTHS[slot], LENGTHS[slot], dtype=torch.bool).tril().triu(1 - (self.window or LENGTHS[slot]))
        )
        result = F.scaled_dot_product_attention(queries, keys, values, seen, scale=self.scale)
        return result.transpose(0, 1).flatten(1)


def with_case(backend, case):
    # Triton's interpreter is slow, and the other cases cover nearly all that these do.
    is_slow = backend.values[0] == "cuda" and case in ("size64", "size128", "size12")
    return pytest.param(
        *backend.values, case, id=f"{case}-{backend.id}", marks=[*backend.marks, *[pytest.mark.slow] * is_slow]
    )


@pytest.mark.parametrize(("name", "dtype", "case"), [with_case(backend, case) for backend in ALL for case in CASES])
def test_attention_matches_torch_however_it_is_chunked(name, dtype, case):
    sequences = Sequences(backend_for(name, dtype), dtype, *CASES[case])

    together = sequences.attend([[(slot, 0, length) for slot, length in enumerate(LENGTHS)]])

    expected = torch.cat([sequences.expected(slot) for slot in range(len(LENGTHS))])
    # The last bit of a norm can tip a key's rounding to the cache's precision.
    assert_close(together, expected, sequences.backend, 2e-4 if sequences.norms and dtype.itemsize == 2 else 2e-5)
    cuts = [0, 1, 2, 15, 16, 17, 100, 127, 128, 129, 130, 255, 258, 269, 270]
    chunked = sequences.attend([[(len(LENGTHS) - 1, start, end)] for start, end in pairwise(cuts)])
    assert torch.equal(chunked, together[-LENGTHS[-1] :])


FP8 = torch.float8_e4m3fn
FP8_BACKENDS = [("reference", torch.float32), ("cpu", torch.float32), ("cpu", torch.bfloat16)]


@pytest.mark.parametrize(("name", "dtype"), FP8_BACKENDS)
@pytest.mark.parametrize("case", [(HEADS[1],), (HEADS[3], 140)], ids=["size80", "size12 and window"])
def test_attention_over_an_fp8_cache_matches_torch_and_is_batch_invariant(name, dtype, case):
    sequences = Sequences(backend_for(name, dtype), FP8, *case)

    together = sequences.attend([[(slot, 0, length) for slot, length in enumerate(LENGTHS)]])

    expected = torch.cat([sequences.expected(slot) for slot in range(len(LENGTHS))])
    assert_close(together, expected, sequences.backend, 2e-5)
    cuts = [0, 1, 2, 15, 16, 17, 127, 128, 129, 269, 270]
    chunked = sequences.attend([[(len(LENGTHS) - 1, start, end)] for start, end in pairwise(cuts)])
    assert torch.equal(chunked, together[-LENGTHS[-1] :])


@pytest.mark.parametrize(("name", "dtype"), FP8_BACKENDS)
def test_an_fp8_cache_rounds_to_nearest_even_and_saturates(name, dtype):
    representable = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (representable[:-1] + representable[1:]) / 2
    near_ties = [ties.nextafter(torch.tensor(limit)) for limit in (0.0, torch.inf)]
    magnitudes = torch.cat(
        [representable, ties, *near_ties, torch.tensor([1e-30, 449, 464, 465, 480, 1e30, torch.inf])]
    )
    values = torch.cat([magnitudes, -magnitudes]).view(-1, 64)
    heads = Heads(queries=len(values), kv=len(values), size=64, group=1, offset=0)
    sequences = Sequences(backend_for(name, dtype), FP8, heads)
    sequences.qkv[0][0, -values.numel() :] = values.flatten()

    # Attention over one token returns that token's stored value.
    stored = sequences.attend([[(0, 0, 1)]])

    assert torch.equal(stored.float().view_as(values), values.clamp(-448, 448).to(FP8).float())
