"""Through the real launcher: the answers are transformers', and a request's bits do not depend on its company."""

import torch

# A logprob's error, in roundings of the model's precision. A wrong kernel is off by a hundred or more.
MEAN_ROUNDINGS, MAX_ROUNDINGS = 4, 32
SAMPLINGS = [
    {"decoder_input_details": True},
    {"do_sample": True, "seed": 1, "top_p": 0.9, "top_n_tokens": 3},
    {"do_sample": False},
    {"do_sample": True, "seed": 2, "top_k": 40, "repetition_penalty": 1.2},
]


def requests_for(bench):
    """The model, the requests whose answers are compared, and a crowd for them to run in."""
    name = "tiny" if bench.rehearsal else "small"
    # On either side of a page, a split, the largest graph and a step.
    lengths = [6, 2] if bench.rehearsal else [2500, 255, 1100, 15, 250, 1, 600, 33]
    new_tokens, crowd_size = (3, 1) if bench.rehearsal else (24, 96)

    def request(index, length, count):
        return bench.prompt(name, length), SAMPLINGS[index % len(SAMPLINGS)] | {"max_new_tokens": count}

    watched = [request(index, length, new_tokens) for index, length in enumerate(lengths)]
    # These end at different times, so that the watched ones pass through many sizes of step.
    return name, watched, [request(index, 1 + index, 1 + index % new_tokens) for index in range(crowd_size)]


def check_server(bench, name, oracle, watched, crowd, **settings):
    """Gives the watched requests' answers. The oracle runs once the server, which takes all memory, has stopped."""
    in_crowd = None
    with bench.attempt(f"serving with {settings}"):
        with bench.server(name, **settings) as generate:
            in_crowd = generate(watched + crowd)
            alone = [generate([each])[0] for each in watched]
        with bench.attempt("parity with transformers in float32"):
            compare_with_oracle(bench, oracle, watched, in_crowd)
        with bench.attempt("same request, same answer: in a crowd, then alone and from the prefix cache"):
            expect_same(watched, alone, in_crowd)
    return in_crowd


def check(bench):
    name, watched, crowd = requests_for(bench)
    oracle = bench.transformers_model(name, torch.float32)
    plain = check_server(bench, name, oracle, watched, crowd, num_shards=1)
    for num_shards in [2, 3] if torch.cuda.device_count() == 2 else [3]:
        check_server(bench, name, oracle, watched, crowd, num_shards=num_shards)

    # The default drafts only where that pays. A fixed depth always does, and here from a model that is always right.
    forced = {"speculate": 3, "draft_model": bench.folder / name}
    for settings in [forced] if bench.rehearsal else [forced, {"speculate": "auto"}]:
        what = f"the same answers with --speculate {settings['speculate']}"
        with bench.attempt(what), bench.server(name, **settings) as generate:
            expect_same(watched, [generate([each])[0] for each in watched], plain)
            expect_same(watched, generate(watched + crowd), plain)

    with bench.attempt("serving with --backend reference"):
        short = [(bench.prompt(name, 20), sampling | {"max_new_tokens": 4}) for sampling in SAMPLINGS]
        with bench.server(name, backend="reference") as generate:
            answers = generate(short)
        compare_with_oracle(bench, oracle, short, answers)


def compare_with_oracle(bench, oracle, requests, answers):
    """The oracle is fed shoal's own tokens, so that one near tie does not part them for good."""
    errors, shortfalls = [], []
    for (prompt, parameters), answer in zip(requests, answers, strict=False):
        if parameters.get("do_sample"):
            continue
        tokens = prompt + [token["id"] for token in answer["tokens"]]
        assert len(answer["tokens"]) == parameters["max_new_tokens"] or answer["finish_reason"] == "eos_token"
        logprobs = oracle(torch.tensor([tokens[:-1]], device=bench.device)).logits[0].log_softmax(-1).cpu()
        expected = logprobs[range(len(logprobs)), tokens[1:]]
        reported = torch.tensor([token["logprob"] for token in answer["prefill"][1:] + answer["tokens"]])
        errors.append((reported - expected[-len(reported) :]).abs())
        shortfalls.append((logprobs.amax(-1) - expected)[len(prompt) - 1 :])
    error, shortfall, rounding = torch.cat(errors), torch.cat(shortfalls).max(), torch.finfo(bench.dtype).eps
    print(
        f"        {len(error)} logprobs are off by {error.mean():.4f} on average and {error.max():.4f} at most; "
        f"a greedy token trails the best by {shortfall:.4f} at most"
    )
    # Rounding sends the odd token to another expert.
    most = MAX_ROUNDINGS * (4 if hasattr(oracle.config, "num_experts_per_tok") else 1)
    assert error.mean() <= MEAN_ROUNDINGS * rounding and max(error.max(), shortfall) <= most * rounding


def expect_same(requests, answers, expected_answers):
    for (prompt, _), answer, expected in zip(requests, answers, expected_answers, strict=False):
        for field in ("prefill", "tokens", "top_tokens"):
            for index, pair in enumerate(zip(answer.get(field, []), expected.get(field, []), strict=True)):
                assert pair[0] == pair[1], f"With a prompt of {len(prompt)}, {field}[{index}] differs: {pair}"
