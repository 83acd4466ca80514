"""The quantizers, on random weights."""

import pytest
import torch

from shoal_shard.quantization.rounding import TABLE, to_int4, to_int8


def random_weight(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))


def squared_errors(weight, quantized):
    return (quantized.dequantize() - weight).square()


def test_the_table_is_exact_in_bfloat16():
    assert torch.equal(TABLE.bfloat16().float(), TABLE)


def test_int4_beats_plain_rounding_in_groups_of_half_the_size():
    weight = random_weight(256, 512)
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = (groups / step).round().clamp(-8, 7) * step
    assert squared_errors(weight, to_int4(weight, group_size=64)).mean() < 0.95 * (plain - groups).square().mean()


def test_important_inputs_get_smaller_errors():
    weight, importance = random_weight(256, 200), torch.ones(200)
    importance[::16] = 100
    plain, weighted = (squared_errors(weight, to_int4(weight, hint))[:, ::16].mean() for hint in (None, importance))
    assert weighted < 0.6 * plain


def test_int8_is_within_half_a_step():
    weight = random_weight(64, 300) * torch.logspace(-6, 3, 64)[:, None]
    step = weight.abs().amax(1, keepdim=True) / 127
    assert ((to_int8(weight).dequantize() - weight).abs() <= 0.505 * step).all()


@pytest.mark.parametrize("quantize", [to_int4, to_int8])
def test_a_row_depends_on_no_other_row_and_the_weight_is_left_alone(quantize):
    weight = random_weight(1500, 200)
    whole, part = quantize(weight), quantize(weight[1301:1320])
    assert torch.equal(whole.dequantize()[1301:1320], part.dequantize())
    assert torch.equal(weight, random_weight(1500, 200))


@pytest.mark.parametrize("quantize", [to_int4, to_int8])
def test_zeros_stay_zeros_and_a_nan_stays_in_its_group(quantize):
    weight = random_weight(3, 256)
    weight[0], weight[1, ::2], weight[2, 0] = 0, 0, torch.nan
    result = quantize(weight).dequantize()
    assert not result[weight == 0].any()
    assert result[2, 0].isnan()
    assert result[2, 128:].isfinite().all()
