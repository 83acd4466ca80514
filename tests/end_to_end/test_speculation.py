"""Speculation through the real launcher, on a real model."""

from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest
from server import MODEL, serving

PASSAGE = " ".join(topics["exceptions"].split()[:60])
REQUESTS = [
    {"prompt": f"{PASSAGE}\n\nOnce more: {PASSAGE[:40]}", "temperature": 0},
    {"prompt": "The tide came in, and", "temperature": 0},
    {"prompt": "A map is useful because", "temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "seed": 5},
    {"prompt": "One, two, three,", "temperature": 0, "stop": ["nine"]},
]


def answers(server, at_once):
    def ask(request):
        return server.json("/v1/completions", {"max_tokens": 40, "logprobs": 3} | request)["choices"]

    with ThreadPoolExecutor(len(REQUESTS) if at_once else 1) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.mark.parametrize(
    ("num_shards", "flags"), [(1, []), (2, ["--speculate", 3, "--draft-model", MODEL])], ids=["defaults", "draft model"]
)
def test_answers_are_those_of_plain_decoding(num_shards, flags):
    with serving("--num-shards", num_shards, "--speculate", 0) as server:
        expected = answers(server, at_once=False)
        assert server.metric("shoal_drafts_proposed_total") == 0
    with serving("--num-shards", num_shards, *flags) as server:
        assert answers(server, at_once=False) == expected
        assert answers(server, at_once=True) == expected
        assert 0 < server.metric("shoal_drafts_accepted_total") <= server.metric("shoal_drafts_proposed_total")
