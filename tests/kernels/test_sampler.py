import math
import random

import pytest
import torch
from backends import REFERENCE, SAMPLERS, backend_for, ints, needs_triton
from transformers import generation

from shoal_kernels.backend import Rows
from shoal_kernels.sampling import NO_TOKEN, Choices, Logprobs, SamplingTable, Setting, sequence_key

HISTORY = [3, 5, 5, 7, 5, 3, 9, 9]
PROMPT_LENGTH = 4
TOP = 20
every_sampler = pytest.mark.parametrize("name", ["reference", *SAMPLERS])


def sample(backend, logits, requests, history=HISTORY):
    """Samples one row for each request, a dict of settings by their lower-case names."""
    count = len(requests)
    table = SamplingTable(
        torch.zeros(count, len(Setting)),
        torch.tensor([sequence_key(request.get("seed", 0), request.get("choice", 0)) for request in requests]),
        torch.zeros(count, 4, dtype=torch.int32),
        torch.zeros(count, 4),
        ints([slot - request.get("position", len(history) - 1) for slot, request in enumerate(requests)]),
        torch.zeros(count, math.ceil(logits.shape[-1] / 32), dtype=torch.int32),
    )
    for slot, request in enumerate(requests):
        for token in request.get("allowed", ()):
            table.masks[slot].view(torch.uint8)[token // 8] |= 1 << token % 8
        bias = request.get("bias", {})
        table.bias_tokens[slot, : len(bias)] = ints(list(bias))
        table.bias_values[slot, : len(bias)] = torch.tensor(list(bias.values()))
        given = {"prompt_length": PROMPT_LENGTH, "num_biases": len(bias), "masked": "allowed" in request} | request
        table.settings[slot] = torch.tensor([float(given.get(setting.name.lower(), 0)) for setting in Setting])
    positions = [request.get("position", len(history) - 1) for request in requests]
    tokens = ints([[*history, 0]] * count)
    out = Choices(torch.zeros(count, 1 + TOP, dtype=torch.int32), torch.zeros(count, 1 + TOP))
    backend.sample(logits.expand(count, -1).clone(), Rows(ints(range(count)), ints(positions)), table, tokens, out)
    return out, tokens


def sampler(name):
    return backend_for(name, torch.float32)


@every_sampler
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"typical_p": 0.4},
        {"top_k": 30, "top_p": 0.9, "typical_p": 0.8},
    ],
    ids=str,
)
def test_processed_logprobs_match_transformers(name, filters):
    logits = 3 * torch.randn(1, 1003)
    logits[0, [3, 5, 9]] = torch.tensor([12.0, -1.0, 10.0])
    warpers = {
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
        "typical_p": generation.TypicalLogitsWarper,
    }
    steps = [generation.RepetitionPenaltyLogitsProcessor(1.3), generation.TemperatureLogitsWarper(0.8)]
    steps += [warpers[key](value) for key, value in filters.items()]
    expected = (
        generation.LogitsProcessorList(steps)(torch.tensor([HISTORY]), logits.clone())[0].log_softmax(0).topk(TOP)
    )
    kept = int(expected.values.isfinite().sum())

    settings = {"repetition_penalty": 1.3, "temperature": 0.8, "logprobs": Logprobs.PROCESSED, "top_logprobs": TOP}
    out, _ = sample(sampler(name), logits, [settings | filters])

    assert out.ids[0, 1:].tolist() == expected.indices[:kept].tolist() + [NO_TOKEN] * (TOP - kept)
    torch.testing.assert_close(out.logprobs[0, 1 : 1 + kept], expected.values[:kept], atol=1e-5, rtol=1e-5)


@every_sampler
def test_additive_penalties_count_the_right_tokens(name):
    request = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "share_penalty": 2, "bias": {1: 3.0, 9: -1.0}}
    out, _ = sample(sampler(name), torch.zeros(1, 10), [request | {"logprobs": Logprobs.PROCESSED, "top_logprobs": 10}])

    scores = torch.tensor([0, 3, 0, -0.75 - 0.5, 0, -0.75 - 0.75, 0, -0.25, 0, -1 - 1 - 0.5])
    assert out.ids[0, 0] == 1
    torch.testing.assert_close(out.logprobs[0, 1:11], scores.log_softmax(0)[out.ids[0, 1:11]])


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_mixed_batch_draws_the_references_tokens(name):
    rng = random.Random(0)
    options = {
        "temperature": [0, 0.3, 1, 2],
        "top_k": [0, 1, 40, 10**9],
        "top_p": [0, 1e-30, 0.9, 0.999],
        "min_p": [0, 0, 0.05, 1],
        "typical_p": [0, 0, 0.5],
        "repetition_penalty": [0, 1.5],
        "frequency_penalty": [0, -2],
        "bias": [{}, {2: 6.0}],
        "logprobs": [Logprobs.RAW, Logprobs.PROCESSED],
        "position": [5, 7],
        "masked": [False, True],
        "allowed": [range(3, 2501, 7), range(40, 130)],
    }
    requests = [
        {key: rng.choice(values) for key, values in options.items()} | {"seed": 2**64 - n} for n in range(1, 49)
    ]
    logits = 2 * torch.randn(len(requests), 2501)

    (out, tokens), (expected, expected_tokens) = (sample(each, logits, requests) for each in (sampler(name), REFERENCE))

    assert torch.equal(out.ids[:, 0], expected.ids[:, 0])
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(out.logprobs[:, 0], expected.logprobs[:, 0], atol=1e-4, rtol=1e-5)


def create_logits(shape, vocab_size):
    """One row. The CUDA sampler summarizes chunks of 128 tokens, in programs of 2,048 tokens."""
    logits = torch.randn(vocab_size, generator=torch.Generator().manual_seed(vocab_size))
    match shape:
        case "peaked":
            logits *= 4
        case "flat":
            logits *= 0.1
        case "clustered":
            logits[:40] += 12
        case "tied":
            logits[[127, 128, 2047, 2048, vocab_size - 1]] = 9
            logits[5::200] = 7
        case "constant":
            logits[:] = -3
        case "sparse":
            logits[10:-3] = -math.inf
    return logits


def assert_same_choices(actual, expected, requests):
    for row, request in enumerate(requests):
        ids = expected.ids[row, : 1 + request.get("top_logprobs", 0)]
        columns = (ids != NO_TOKEN).nonzero()
        assert actual.ids[row, : len(ids)].tolist() == ids.tolist(), request
        torch.testing.assert_close(actual.logprobs[row, columns], expected.logprobs[row, columns], atol=1e-4, rtol=1e-5)


RAW_TOP, PROCESSED_TOP = ({"logprobs": kind, "top_logprobs": 7} for kind in (Logprobs.RAW, Logprobs.PROCESSED))
TYPICAL_REQUESTS = [
    RAW_TOP,
    PROCESSED_TOP | {"temperature": 1.2},
    PROCESSED_TOP | {"temperature": 0.6, "top_p": 0.9},
    RAW_TOP | {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
    PROCESSED_TOP | {"temperature": 1, "top_k": 3, "allowed": [6, 128, 2047, 2048], "bias": {2048: 1.0}},
    PROCESSED_TOP | {"temperature": 1, "min_p": 0.1},
]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(
    ("shape", "vocab_size"),
    [("peaked", 8192), ("flat", 4099), ("clustered", 2049), ("tied", 4097), ("constant", 2177), ("sparse", 4500)],
)
def test_tokens_and_logprobs_match_the_reference_for_each_distribution_shape(name, shape, vocab_size):
    logits = create_logits(shape, vocab_size)
    requests = [request | {"seed": seed} for seed, request in enumerate(TYPICAL_REQUESTS)]

    (actual, _), (expected, _) = (sample(backend, logits, requests) for backend in (sampler(name), REFERENCE))

    assert_same_choices(actual, expected, requests)


@pytest.mark.parametrize("name", SAMPLERS)
def test_penalties_count_a_long_history_across_the_vocabulary(name):
    history = random.Random(0).choices([0, 127, 2047, 2048, 4096, 4100], range(1, 7), k=2500)
    logits = create_logits("flat", 4101).index_fill(0, torch.tensor(history), 5)
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.002, "share_penalty": 1}
    requests = [PROCESSED_TOP | penalties | {"prompt_length": length} for length in (1100, 2500)]

    (actual, _), (expected, _) = (sample(backend, logits, requests, history) for backend in (sampler(name), REFERENCE))

    assert_same_choices(actual, expected, requests)


@needs_triton
def test_results_are_batch_invariant_when_rows_exceed_the_scratch_memory(monkeypatch):
    backend, logits = sampler("cuda"), create_logits("peaked", 2100)
    # Two rows fit. NaN shows any read of an element that the row did not write.
    monkeypatch.setattr(backend, "_scratch", torch.full((30_000,), math.nan))
    batched, _ = sample(backend, logits, TYPICAL_REQUESTS[1:])

    for row, request in enumerate(TYPICAL_REQUESTS[1:]):
        backend._scratch.fill_(math.nan)
        single, _ = sample(backend, logits, [request])
        assert torch.equal(single.ids[0], batched.ids[row])
        assert torch.equal(single.logprobs[0], batched.logprobs[row])


@every_sampler
def test_a_mask_narrows_the_choice_and_leaves_raw_logprobs_alone(name):
    logits, allowed = torch.randn(1, 101), [0, 31, 100]
    masked = {"allowed": allowed, "top_logprobs": 5, "bias": {50: 100.0}}
    requests = [masked | {"logprobs": Logprobs.RAW}, masked | {"logprobs": Logprobs.PROCESSED, "temperature": 1000}]
    out, _ = sample(sampler(name), logits, [*requests, {"allowed": []}])

    best = allowed[logits[0, allowed].argmax()]
    assert out.ids[0, :2].tolist() == [best, logits.argmax()]
    assert out.logprobs[0, 0].item() == pytest.approx(logits[0].log_softmax(0)[best].item(), abs=1e-5)
    assert sorted(out.ids[1, 1:6].tolist()) == [NO_TOKEN, NO_TOKEN, *allowed]
    assert out.ids[2, 0] == NO_TOKEN


@pytest.mark.parametrize("varied", ["seed", "choice"])
def test_draws_follow_the_distribution(varied):
    probabilities, draws = torch.tensor([0.5, 0.25, 0.15, 0.07, 0.03] + [0.0] * 5), 4000
    out, _ = sample(sampler("cpu"), probabilities.log(), [{"temperature": 1, varied: n} for n in range(draws)])

    counts = torch.bincount(out.ids[:, 0], minlength=10)
    chi_squared = ((counts - draws * probabilities)[:5] ** 2 / (draws * probabilities[:5])).sum()
    assert chi_squared < 18.5  # The 99.9th percentile, with four degrees of freedom.
    assert not counts[5:].any()


@every_sampler
def test_extreme_settings_give_finite_results(name):
    logits = torch.randn(1, 100)
    logits[0, 9], logits[0, 50] = 20, -math.inf
    extremes = [{"temperature": 1e-40}, {"temperature": 1, "repetition_penalty": 1e-38}, {"temperature": 3e38}]
    out, _ = sample(
        sampler(name), logits, [each | {"logprobs": Logprobs.PROCESSED, "top_logprobs": 5} for each in extremes]
    )

    assert out.ids[0, 0] == 9
    assert out.ids[1, 0] in HISTORY
    assert out.logprobs[:, :6][out.ids[:, :6] != NO_TOKEN].isfinite().all()


@every_sampler
def test_a_prompts_token_is_scored_from_the_raw_logits_and_left_alone(name):
    logits = torch.randn(1, 50)
    out, tokens = sample(sampler(name), logits, [{"position": 2, "temperature": 0.1, "top_k": 1, "top_logprobs": 1}])

    assert out.ids[0, :2].tolist() == [HISTORY[3], logits.argmax()]
    assert out.logprobs[0, 0].item() == pytest.approx(logits[0].log_softmax(0)[HISTORY[3]].item(), abs=1e-5)
    assert tokens[0, :-1].tolist() == HISTORY


@every_sampler
def test_logits_that_are_not_finite_fail_their_own_row(name):
    logits = torch.randn(4, 2070)
    logits[0, 2069], logits[1, 3], logits[2] = math.nan, math.inf, -math.inf
    out, _ = sample(sampler(name), logits, [{}] * 4)
    assert out.ids[:, 0].tolist() == [NO_TOKEN] * 3 + [logits[3].argmax()]
