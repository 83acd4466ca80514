import pytest
import torch
import torch.nn.functional as F
from backends import ALL, assert_close, backend_for, batch_of, ints

from shoal_kernels.backend import Epilogue


def multiply(backend, x, weight, bias, epilogue, start):
    out = start.to(backend.operand_dtype if epilogue.gated else torch.float32, copy=True)
    backend.linear(x, backend.pack(weight, bias, gated=epilogue.gated), out, epilogue)
    return out


@pytest.mark.parametrize(("name", "dtype"), ALL)
@pytest.mark.parametrize("epilogue", Epilogue)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "biased"), [(1, 64, 32, False), (7, 70, 1030, True), (200, 37, 67, False)]
)
def test_linear_matches_torch_and_each_row_is_the_same_alone(name, dtype, epilogue, rows, outputs, inputs, biased):
    backend = backend_for(name, dtype)
    stacked = 2 * outputs if epilogue.gated else outputs
    x = torch.randn(rows, inputs).to(backend.operand_dtype)
    weight = (torch.randn(stacked, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(stacked).to(dtype) if biased else None
    start = torch.randn(rows, outputs)

    out = multiply(backend, x, weight, bias, epilogue, start)

    expected = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    if epilogue is Epilogue.GELU:
        expected = F.gelu(expected)
    if epilogue.gated:
        gate, projection = expected.chunk(2, dim=1)
        expected = (F.silu(gate) if epilogue is Epilogue.SWIGLU else F.gelu(gate, approximate="tanh")) * projection
    assert_close(out, expected + start * (epilogue is Epilogue.ADD), backend)
    for some in (slice(rows - 1, rows), slice(rows // 3, rows // 3 + 5)):
        assert torch.equal(multiply(backend, x[some], weight, bias, epilogue, start[some]), out[some])


@pytest.mark.parametrize(("name", "dtype"), ALL)
@pytest.mark.parametrize("epilogue", [Epilogue.SWIGLU, Epilogue.GEGLU])
def test_activations_survive_extreme_gates(name, dtype, epilogue):
    backend = backend_for(name, dtype)
    x = torch.tensor([[-1000.0, 1.0], [1000.0, 1.0]]).to(backend.operand_dtype)
    out = multiply(backend, x, torch.eye(2).to(dtype), None, epilogue, torch.zeros(2, 1))
    assert out.flatten().tolist() == pytest.approx([0, 1000])


@pytest.mark.parametrize(("name", "dtype"), ALL)
def test_embed_gives_zeros_for_another_shards_tokens(name, dtype):
    backend = backend_for(name, dtype)
    table = torch.randn(75, 38).to(dtype)
    batch = batch_of(backend, [(1, 1, 6)], ints([[0], [0]]), tokens=ints([[0] * 6, [0, 9, 10, 80, 84, 85]]))
    out = torch.ones(5, 38)

    backend.embed(batch, backend.pack(table, None), 10, out, scale=1.5)

    assert torch.equal(out[1:4], table[[0, 70, 74]].float() * 1.5)
    assert not out[[0, 4]].any()


@pytest.mark.parametrize("outliers", [0, 0.002, 0.5])
def test_cpu_packing_keeps_every_bfloat16_exactly(outliers):
    backend, table = backend_for("cpu", torch.bfloat16), torch.randn(130, 600).bfloat16()
    anything = torch.randint(-(2**15), 2**15, table.shape, dtype=torch.int16).view(torch.bfloat16)
    table = torch.where((torch.rand(table.shape) < outliers) & anything.isfinite(), anything, table)
    # As in a padded vocabulary, whose unused rows are all escapes.
    table[65] = 0
    batch = batch_of(backend, [(0, 0, 130)], ints([[0]]), tokens=ints([list(range(130))]))
    matrix, out = backend.pack(table, None), torch.empty(130, 600)

    backend.embed(batch, matrix, 0, out)

    assert torch.equal(out, table.float())
    if backend.operand_dtype == torch.bfloat16:
        assert (matrix.format == "split") == (outliers < 0.5)
