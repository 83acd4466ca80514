"""The stop strings and suppressed tokens of a model's generation_config.json."""

import json

import pytest
import torch
from chat_models import END, FAMILIES, ChatModel
from transformers import NoBadWordsLogitsProcessor, StopStringCriteria, SuppressTokensLogitsProcessor

from shoal_proto.errors import InvalidRequestError
from shoal_proto.limits import MAX_LOGIT_BIASES
from shoal_proto.model import describe_model
from shoal_router.request import Dialect, Request


def create_model(directory, vocab_size=None, **generation_config):
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    return ChatModel(directory, FAMILIES["plain"], vocab_size)


def get_biases(model, **options):
    return dict(model.start(Request(prompts=[[1]], **options)).sequence.sampling.logit_bias)


def test_the_suppressed_tokens_are_those_of_transformers(tmp_path):
    suppressed, bad_words, end_token = [5, 9, 10**6], [[7], [9], [3]], 3
    model = create_model(tmp_path, suppress_tokens=suppressed, bad_words_ids=bad_words, eos_token_id=end_token)
    scores = torch.zeros(1, len(model.reference))
    for processor in (SuppressTokensLogitsProcessor(suppressed), NoBadWordsLogitsProcessor(bad_words, end_token)):
        scores = processor(torch.tensor([[1]]), scores)
    biases = get_biases(model)
    assert sorted(biases) == scores[0].isinf().nonzero().flatten().tolist() == [5, 7, 9]
    assert torch.tensor(max(biases.values()) / 1000).exp() == 0

    assert get_biases(model, logit_bias={5: 0, 6: 2}) == biases | {5: 0, 6: 2}
    assert get_biases(model, dialect=Dialect(takes_model_defaults=False)) == {}
    assert get_biases(ChatModel(tmp_path, None, generation_defaults=False)) == {}


@pytest.mark.parametrize("stop_strings", ["two", ["four", "two"]])
def test_generation_stops_at_the_same_token_as_in_transformers(tmp_path, stop_strings):
    model, text = create_model(tmp_path, stop_strings=stop_strings), "one two three four"
    tokens, criteria = model.encode(text), StopStringCriteria(model.reference, stop_strings)
    expected_count = next(count for count in range(1, 99) if criteria(torch.tensor([tokens[:count]]), None))
    reply = model.reply(Request(prompts=[[1]], stop=["three"]), text + END)
    assert (reply.text, len(reply.tokens)) == ("one ", expected_count)

    assert model.reply(Request(prompts=[[1]], stop=["ne"]), text + END).text == "o"
    assert model.reply(Request(prompts=[[1]], ignore_eos=True), text).text == text


def test_suppressed_tokens_count_against_the_logit_bias_limit(tmp_path):
    model = create_model(tmp_path, 4096, suppress_tokens=list(range(MAX_LOGIT_BIASES - 1)))
    assert len(get_biases(model, logit_bias={2000: 1})) == MAX_LOGIT_BIASES
    with pytest.raises(InvalidRequestError, match="`logit_bias` must have at most 1 entries"):
        get_biases(model, logit_bias={2000: 1, 2001: 1})


@pytest.mark.parametrize(
    ("generation_config", "expected_tokens", "expected_option"),
    [
        ({"bad_words_ids": [[5], [6, 7]]}, {5}, "multi-token bad_words_ids"),
        ({"suppress_tokens": list(range(1025))}, set(), "more than 1,024 suppress_tokens and bad_words_ids"),
    ],
)
def test_what_logit_biases_cannot_apply_is_reported(tmp_path, generation_config, expected_tokens, expected_option):
    create_model(tmp_path, **generation_config)
    model = describe_model(tmp_path)
    assert (model.suppressed_tokens, model.unsupported_generation_options) == (expected_tokens, (expected_option,))
