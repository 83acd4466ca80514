import pytest
import torch
import torch.nn.functional as F
from backends import assert_close, backend_for, needs_triton

from shoal_kernels.texts import Sight, pack_texts

LENGTHS = [1, 17, 64, 150, 3]
BACKENDS = [
    pytest.param("reference", torch.float32, id="reference"),
    pytest.param("cpu", torch.float32, id="cpu"),
    pytest.param("cuda", torch.float16, id="cuda", marks=needs_triton),
]
# Query heads, KV heads, head size, tokens seen before and after, and whether there is a bias.
CASES = {
    "whole": (2, 2, 32, {}, False),
    "causal": (4, 2, 20, {"after": 0}, False),
    "window": (2, 1, 64, {"before": 9, "after": 70}, True),
}


def attend(backend, qkv, lengths, sight):
    out = torch.full(qkv[0].shape, torch.nan)
    backend.attend_within(*qkv, 0.3, pack_texts(lengths, backend.device), sight, out)
    return out


def expected(q, k, v, sight):
    distances = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = torch.zeros(distances.shape) if sight.bias is None else sight.bias[:, max(LENGTHS) - 1 + distances]
    mask = mask.masked_fill((distances > sight.before) | (distances < -sight.after), -torch.inf)
    by_head = (each.transpose(0, 1) for each in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_each_text_attends_as_it_would_alone(name, dtype, case):
    backend, (heads, kv_heads, size, reach, biased) = backend_for(name, dtype), CASES[case]
    sight = Sight(**reach, bias=torch.randn(heads, 2 * max(LENGTHS) - 1) if biased else None)
    qkv = torch.randn(sum(LENGTHS), heads + 2 * kv_heads, size).split([heads, kv_heads, kv_heads], dim=1)
    texts = list(zip(*(each.split(LENGTHS) for each in qkv), strict=True))

    together = attend(backend, qkv, LENGTHS, sight)

    assert_close(together, torch.cat([expected(*text, sight) for text in texts]), backend)
    assert torch.equal(attend(backend, texts[3], LENGTHS[3:4], sight), together.split(LENGTHS)[3])
