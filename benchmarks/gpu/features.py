"""Through the real launcher, on the models and requests that reach kernels or code which a Llama does not."""

import re

import torch
from gpu.answers import check_server, requests_for
from gpu.bench import embed

# Longer than any answer here, so that it never lets one end.
PATTERN = "[0-4]{200}"


def check_families(bench):
    """Experts and head norms; then windows, GEGLU, norms of a block's result, and grammars."""
    _, watched, crowd = requests_for(bench)
    oracle = bench.streamed_model(bench.small_mixture)
    dealt = {"num_shards": 2, "expert_parallel": True}
    for settings in [dealt] if bench.rehearsal else [{}, dealt]:
        check_server(bench, bench.small_mixture, oracle, watched, crowd, **settings)

    grammar = {"grammar": {"type": "regex", "value": PATTERN}, "do_sample": True, "seed": 3}
    watched = [*watched, (watched[1][0], watched[1][1] | grammar)]
    answers = check_server(bench, bench.small_windowed, bench.streamed_model(bench.small_windowed), watched, crowd)
    with bench.attempt("a grammar is kept"):
        digits = "".join(str(token["id"]) for token in answers[len(watched) - 1]["tokens"])
        assert digits and re.fullmatch(PATTERN, digits.ljust(200, "0")), digits


def check_modules(bench):
    """transformers' modules over the kernels: a model that generates, and one that embeds."""
    _, watched, crowd = requests_for(bench)
    oracle = bench.streamed_model(bench.small_mixture)
    check_server(bench, bench.small_mixture, oracle, watched, crowd, model_impl="transformers")

    name = bench.small_encoder
    texts = [bench.prompt(name, length) for length in ([5, 2] if bench.rehearsal else [1, 15, 64, 65, 500] * 20)]
    with bench.attempt("serving an embedding model"):
        with bench.server(name, ask=embed) as ask:
            together, alone = ask(texts), [ask([text])[0] for text in texts[:5]]
        with bench.attempt("parity with transformers in float32"):
            oracle = bench.streamed_model(name)
            for text, vector in zip(texts[:5], together, strict=False):
                expected = oracle(torch.tensor([text], device=bench.device))[0][0].mean(0).cpu()
                error = (torch.tensor(vector) - expected).norm() / expected.norm()
                assert error <= 4 * torch.finfo(bench.dtype).eps, f"A text of {len(text)} is off by {error:.2g}"
        with bench.attempt("same request, same answer: in a crowd, then alone"):
            assert alone == together[:5]
