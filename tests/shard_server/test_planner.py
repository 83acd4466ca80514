"""The choice of drafts, on a made-up machine: a step takes 10 ms, or 1 ms for each row if that is more."""

from types import SimpleNamespace

import pytest

from shoal_shard.slots import Sequence
from shoal_shard.speculation import cost
from shoal_shard.speculation.cost import CostModel, Load
from shoal_shard.speculation.lookup import Lookup
from shoal_shard.speculation.planner import best_offer


class Steady:
    def __init__(self, acceptance, level_s=0):
        self._acceptance, self._level_s = acceptance, level_s

    def chances(self, sequence, most):
        return [self._acceptance**depth for depth in range(1, most + 1)]

    def seconds(self, sequences):
        return 0, self._level_s


def true_seconds(rows):
    return max(0.010, 0.001 * rows)


@pytest.fixture
def model(monkeypatch, request):
    monkeypatch.setattr(cost, "_time", lambda forward, rows: true_seconds(rows))
    buckets = getattr(request, "param", ())
    return CostModel(SimpleNamespace(max_rows=512, backend=SimpleNamespace(row_buckets=buckets)))


def sequence_of(text):
    return Sequence(0, 1, 1000, frozenset(), 0, text, len(text), len(text) - 1)


def choose(model, proposers, users):
    room = {sequence_of("ab"): 20 for _ in range(users)}
    offer = best_offer(proposers, room, Load(users, 2 * users, 2 * users), model)
    return offer.proposer, offer.depths


def test_depth_follows_acceptance_and_cost(model):
    assert choose(model, [Steady(0.5, 0.003)], 1) == (0, [1])
    assert choose(model, [Steady(0.85, 0.003)], 1) == (0, [4])
    assert choose(model, [Steady(0.2, 0.003)], 1) == (0, [0])


def test_the_better_proposer_wins(model):
    assert choose(model, [Steady(0.3), Steady(0.85, 0.003)], 1)[0] == 1
    assert choose(model, [Steady(0.8), Steady(0.85, 0.003)], 1)[0] == 0


def test_drafts_back_off_as_the_batch_fills(model):
    assert choose(model, [Steady(0.9)], 4)[1] == [2] * 4
    assert choose(model, [Steady(0.9)], 32)[1] == [0] * 32


@pytest.mark.parametrize("model", [(1, 2, 16, 32)], indirect=True)
def test_a_padded_step_costs_what_its_bucket_does(model):
    assert model.seconds([2, 3, 16, 17], 0, 0).tolist() == pytest.approx([0.010, 0.016, 0.016, 0.032])


def test_the_cost_model_follows_a_machine_that_slows_down(model):
    for step in range(100):
        rows, context = 1 + step % 5, 100 + 50 * (step % 7)
        model.observe(Load(rows, context, rows * context), 1.5 * true_seconds(rows))
    assert model.seconds(24, 100, 2400) == pytest.approx(1.5 * true_seconds(24), rel=0.05)


@pytest.mark.parametrize(
    ("text", "expected"), [("abcX bcY abc", "X bc"), ("cX cY c", "Y cY"), ("abababab", "abab"), ("abcd", "")]
)
def test_the_lookup_continues_the_longest_and_latest_match(text, expected):
    lookup, sequence = Lookup(SimpleNamespace(write_drafts=lambda *_: None)), sequence_of(text)
    assert lookup.propose({sequence: 4}) == {sequence: list(map(ord, expected))}
