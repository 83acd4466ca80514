"""A tiny random model says whatever a grammar allows, and nothing else."""

import json
import re

import pytest
from byte_vocabulary import END, byte_vocabulary, text_of
from stepper import Stepper
from tiny_models import save_tiny_llama

from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import InvalidRequestError
from shoal_router.grammar import Grammars, grammar_of
from shoal_router.request import Format
from shoal_shard.constraint import GrammarCache

PROMPT = [1, 2, 3]
CHOICES = ["", 'a "quote"', "back\\slash\n", "é🐟", "a"]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}},
    "required": ["n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_llama(folder)
    return Stepper(folder, backend="reference", vocabulary=byte_vocabulary())


@pytest.mark.parametrize(
    ("format", "fits"),
    [
        (Format("json", SCHEMA), lambda text: 3 <= json.loads(text)["n"] <= 9),
        (Format("regex", r"\d{2}/[x-z]\n?"), re.compile(r"[0-9]{2}/[x-z]\n?").fullmatch),
        (Format("choice", CHOICES), CHOICES.__contains__),
        (Format("grammar", 'start: "(" DIGIT ")"  // A comment\nDIGIT: /[0-9]/'), re.compile(r"\(\d\)").fullmatch),
        (Format("grammar", 'root ::= "(" [0-9] ")"'), re.compile(r"\(\d\)").fullmatch),
    ],
    ids=["json", "regex", "choice", "lark", "gbnf"],
)
def test_the_output_fits_its_format_and_then_ends(stepper, format, fits):
    outputs = [stepper.generate(PROMPT, 250, grammar=grammar_of(format), temperature=9, seed=n) for n in range(6)]
    assert all(output.finish == pb.FINISH_END_TOKEN and output.tokens[-1].id == END for output in outputs)
    texts = {text_of(output).decode() for output in outputs}
    assert len(texts) > 1
    assert all(map(fits, texts)), texts


def test_a_sequence_that_is_admitted_again_goes_on_from_its_place_in_the_grammar(stepper):
    options = {"grammar": 'start: head "!" /[0-9]{4}/\nhead[max_tokens=6]: /[a-z]+/', "temperature": 1}
    whole = [token.id for token in stepper.generate(PROMPT, 20, **options).tokens]
    assert whole.index(ord("!")) <= 6
    for num_kept in range(1, len(whole)):
        admission, pages = stepper.admit(PROMPT + whole[:num_kept], 23, **options)
        admission.prompt_length = len(PROMPT)
        reply = stepper.runner.run(pb.Step(admissions=[admission], items=[pb.Item(allowance=23, new_pages=pages)]))
        assert reply.outputs[0].tokens[0].id == whole[num_kept]


def test_a_prepared_grammar_is_compiled_once_and_kept_until_each_prepare_is_released(monkeypatch):
    cache, grammar, other = GrammarCache(byte_vocabulary()), 'start: "a"', 'start: "b"'
    for request in [{"grammar": grammar}, {"grammar": grammar}, {"grammar": other, "released_grammars": [grammar]}]:
        cache.prepare(pb.PrepareRequest(**request))
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_compiler")
        assert all(cache.create_matcher(grammar).consume_token(ord("a")) for _ in range(2))
    cache.prepare(pb.PrepareRequest(grammar=other, released_grammars=[grammar]))
    assert list(cache._matchers) == [other]


def test_a_grammar_that_cannot_go_on_fails_its_sequence(stepper):
    output = stepper.generate(PROMPT, 20, grammar="start: missing")
    assert (output.finish, len(output.tokens)) == (pb.FINISH_GRAMMAR_FAILED, 0)


@pytest.mark.parametrize(
    "format",
    [
        Format("json", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        Format("json", {"$ref": "#/$defs/missing"}),
        Format("regex", "(a"),
        Format("grammar", "start: missing"),
    ],
    ids=str,
)
def test_the_router_refuses_what_does_not_compile(format):
    with pytest.raises(InvalidRequestError, match="`response_format` does not compile"):
        Grammars(byte_vocabulary()).check(grammar_of(format), "response_format")
