import pytest
import torch
import torch.nn.functional as F
from backends import ALL, assert_close, backend_for, ints


@pytest.mark.parametrize(("name", "dtype"), ALL)
@pytest.mark.parametrize("width", [6, 96, 333])
def test_norm_matches_torch_for_all_rows_or_some(name, dtype, width):
    backend = backend_for(name, dtype)
    x, weight = 30 * torch.randn(9, width), torch.randn(width)
    every, some = (torch.empty(rows, width, dtype=backend.operand_dtype) for rows in (9, 2))

    backend.norm(x, weight, 0.5, every)
    backend.norm(x, weight, 0.5, some, select=ints([8, 3]))

    assert_close(every, F.rms_norm(x, (width,), weight, 0.5), backend)
    assert torch.equal(some, every[[8, 3]])


@pytest.mark.parametrize(("name", "dtype"), ALL)
def test_parts_are_added_in_order(name, dtype):
    parts, out = torch.randn(3, 5, 37), torch.randn(5, 37)
    expected = out + parts[0] + parts[1] + parts[2]
    backend_for(name, dtype).add_parts(parts, out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("name", "dtype"), ALL)
def test_a_replay_reads_new_values_and_keeps_calls_in_their_turn(name, dtype):
    backend = backend_for(name, dtype)
    parts, out = torch.ones(1, 2, 8), torch.zeros(2, 8)

    def operations():
        backend.add_parts(parts, out)
        backend.call(lambda: out.mul_(10))
        backend.add_parts(parts, out)

    key = object()
    backend.run(key, operations)
    parts.fill_(2)
    backend.run(key, operations)

    assert out.unique().tolist() == [132]
