import pytest
import torch
import torch.nn.functional as F
from backends import ALL, assert_close, backend_for, batch_of, ints

from shoal_kernels.backend import Epilogue
from shoal_kernels.quantized import Encoding, Quantized, Scheme

OUTPUTS, INPUTS = 74, 600
# The encoding, the group size, the scales' type, and whether there are zero points and an order.
LAYOUTS = {
    "table4": (Encoding.TABLE4, 32, torch.bfloat16, False, False),
    "int4": (Encoding.INT4, 128, torch.float16, True, True),
    "int8": (Encoding.INT8, INPUTS, torch.bfloat16, False, False),
    "int8 with zeros": (Encoding.INT8, 48, torch.float16, True, False),
    "fp8": (Encoding.FP8, 128, torch.float32, False, False),
}
# Weights are quantized already, so a third type of model adds nothing here.
BACKENDS = [each for each in ALL if each.values != ("cpu", torch.float16)]


def random_quantized(encoding, group_size, scale_dtype, has_zeros, ordered):
    columns = INPUTS + 40 * ordered
    groups = OUTPUTS, -(-columns // group_size)
    codes = torch.randint(2**encoding.bits, (OUTPUTS, columns), dtype=torch.uint8)
    if encoding is Encoding.FP8:
        codes[codes & 0x7F == 0x7F] = 0
    scheme = Scheme(
        encoding,
        group_size,
        scales=(torch.randn(groups) / 2**encoding.bits).to(scale_dtype),
        zeros=torch.randint(17 if encoding.bits == 4 else 256, groups, dtype=torch.uint8) if has_zeros else None,
        table=(8 * torch.randn(16)).bfloat16().float() if encoding is Encoding.TABLE4 else None,
        order=(torch.randperm(columns) % INPUTS).int() if ordered else None,
    )
    return Quantized(codes, scheme, INPUTS)


@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_matches_the_dequantized_weights_and_each_row_is_the_same_alone(name, dtype, layout):
    backend, weight = backend_for(name, dtype), random_quantized(*LAYOUTS[layout])
    x, bias = torch.randn(15, INPUTS).to(backend.operand_dtype), torch.randn(OUTPUTS)
    matrix = backend.pack(weight, bias)
    out, alone = torch.empty(15, OUTPUTS), torch.empty(1, OUTPUTS)

    backend.linear(x, matrix, out)
    backend.linear(x[-1:], matrix, alone)

    expected = F.linear(x.float(), weight.dequantize(), bias)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    assert torch.equal(alone, out[-1:])


@pytest.mark.parametrize(("name", "dtype"), BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gated_products_residuals_and_lookups(name, dtype, layout):
    backend, weight = backend_for(name, dtype), random_quantized(*LAYOUTS[layout])
    x, dense = torch.randn(3, INPUTS).to(backend.operand_dtype), weight.dequantize()
    gated, embedded = torch.empty(3, OUTPUTS // 2, dtype=backend.operand_dtype), torch.empty(3, INPUTS)

    backend.linear(x, backend.pack(weight, None, gated=True), gated, Epilogue.SWIGLU)
    matrix, residual = backend.pack(weight, None), torch.full((3, OUTPUTS), 10.0)
    backend.linear(x, matrix, residual, Epilogue.ADD)

    product = F.linear(x.float(), dense)
    gate, projection = product.chunk(2, dim=1)
    assert_close(gated, F.silu(gate) * projection, backend)
    assert_close(residual, product + 10, backend)
    if weight.scheme.order is None:
        backend.embed(batch_of(backend, [(0, 0, 3)], ints([[0]]), ints([[75, 7, 1]])), matrix, 2, embedded)
        assert torch.equal(embedded, F.pad(dense[[73, 5]], (0, 0, 0, 1)))
