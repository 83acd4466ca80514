from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, assert_close, backend_for

from shoal_kernels.backend import Epilogue, Experts, Routes
from shoal_kernels.quantized import Quantized
from shoal_shard.quantization.rounding import to_int4, to_int8

HIDDEN, WIDTH, NUM_EXPERTS, CHOICES = 96, 40, 7, 3
# Some experts are other shards'.
HELD = range(1, 6)


def routed(backend, logits, choices, bias=None, normalize=True):
    routes = Routes(torch.empty(len(logits), choices, dtype=torch.int32), torch.empty(len(logits), choices))
    backend.route(logits, bias, normalize, routes)
    return routes


@pytest.mark.parametrize(("name", "dtype"), ALL)
@pytest.mark.parametrize(("count", "choices", "biased", "normalize"), [(5, 5, False, True), (70, 6, True, False)])
def test_routing_matches_torch(name, dtype, count, choices, biased, normalize):
    logits, bias = 2 * torch.randn(9, count), 0.05 * torch.randn(count) * biased

    routes = routed(backend_for(name, dtype), logits, choices, bias if biased else None, normalize)

    experts = (logits.softmax(1) + bias).topk(choices).indices
    weights = logits.softmax(1).gather(1, experts)
    assert torch.equal(routes.experts.long(), experts)
    torch.testing.assert_close(routes.weights, F.normalize(weights, p=1) if normalize else weights)


@pytest.mark.parametrize(("name", "dtype"), ALL)
def test_ties_go_to_the_lowest_number_and_nan_to_experts_that_exist(name, dtype):
    routes = routed(backend_for(name, dtype), torch.tensor([[0.0, 1, 0, 1, 1], [0, torch.nan, 0, 0, 0]]), 2)
    assert routes.experts[0].tolist() == [1, 3]
    assert routes.weights[0].tolist() == pytest.approx([0.5, 0.5])
    assert len(set(routes.experts[1].tolist()) & set(range(5))) == 2
    assert routes.weights[1].isnan().all()


def shuffled(weight):
    """As activation order leaves a matrix."""
    order = torch.randperm(weight.shape[1])
    codes = to_int8(weight[:, order])
    return Quantized(codes.codes, replace(codes.scheme, order=order.int()), codes.inputs)


@pytest.mark.parametrize(("name", "dtype"), ALL)
@pytest.mark.parametrize(
    ("rows", "epilogue", "forms"),
    [
        (1, Epilogue.ADD, [torch.clone]),
        (500, Epilogue.STORE, [torch.clone]),
        (11, Epilogue.ADD, [to_int4, torch.clone, shuffled, shuffled]),
    ],
    ids=["one row", "many rows", "mixed layouts"],
)
def test_experts_match_torch_and_each_row_is_the_same_alone(name, dtype, rows, epilogue, forms):
    backend = backend_for(name, dtype)
    gate_up, down = (
        {number: forms[number % len(forms)]((torch.randn(shape) / shape[1] ** 0.5).to(dtype)) for number in HELD}
        for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))
    )
    packed = [backend.pack(gate_up[n], None, gated=True) for n in HELD], [backend.pack(down[n], None) for n in HELD]
    experts = backend.join(Experts(HELD.start, *packed, Epilogue.SWIGLU))
    x, start = torch.randn(rows, HIDDEN).to(backend.operand_dtype), torch.randn(rows, HIDDEN)
    routes = routed(backend, torch.randn(rows, NUM_EXPERTS), CHOICES)

    def mixed(some):
        out = start[some].clone()
        backend.experts(x[some], experts, Routes(routes.experts[some], routes.weights[some]), out, epilogue)
        return out

    def dense(weight):
        return weight.dequantize() if isinstance(weight, Quantized) else weight.float()

    expected = start * (epilogue is Epilogue.ADD)
    for number in HELD:
        gate, projection = F.linear(x.float(), dense(gate_up[number])).chunk(2, dim=1)
        weight = (routes.weights * (routes.experts == number)).sum(1, keepdim=True)
        expected += weight * F.linear(F.silu(gate) * projection, dense(down[number]))
    together = mixed(slice(None))
    assert_close(together, expected, backend)
    for some in (slice(rows - 1, rows), slice(rows // 3, rows // 3 + 5)):
        assert torch.equal(mixed(some), together[some])
