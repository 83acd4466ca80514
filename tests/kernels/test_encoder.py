import pytest
import torch
import torch.nn.functional as F
from backends import assert_close, backend_for, needs_triton

from shoal_kernels.backend import Epilogue

BACKENDS = [
    pytest.param("reference", torch.float32, id="reference"),
    pytest.param("cpu", torch.float32, id="cpu-torch.float32"),
    pytest.param("cuda", torch.float32, id="cuda", marks=needs_triton),
]


@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_layer_norm_matches_torch_in_place_and_in_the_copy(name, dtype):
    backend = backend_for(name, dtype)
    x, (weight, bias), out = torch.randn(3, 75) + 20, torch.randn(2, 75), torch.empty(3, 75)
    expected = F.layer_norm(x, [75], weight, bias, 0.1)

    backend.layer_norm(x, weight, bias, 0.1, out)

    assert_close(x, expected, backend)
    assert torch.equal(out, x)


@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
def test_gelu_is_the_exact_form_over_its_whole_range(name, dtype):
    backend = backend_for(name, dtype)
    x = torch.cat([torch.linspace(-9, 9, 1020), torch.tensor([-1e30, 1e30, -100, 0])]).view(-1, 32)
    out = torch.empty_like(x)

    backend.linear(x, backend.pack(torch.eye(32), None), out, Epilogue.GELU)

    torch.testing.assert_close(out.double(), F.gelu(x.double()), rtol=3e-7, atol=1e-6)
