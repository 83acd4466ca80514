"""The streaming parser of reasoning tags, against one regular expression over the whole text."""

import re

from chat_models import END, ask
from fuzzed_replies import check_streaming, load_model
from fuzzing import run_fuzzer

from shoal_router.tools.markup import GAP, NEWLINES

TAGS = {"qwen3": ("<think>", "</think>"), "tags as text": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]")}


def split_reasoning(text, open_tag, close_tag):
    thought = rf"{GAP}{re.escape(open_tag)}{NEWLINES}(.*?)(?:{GAP}{re.escape(close_tag)}{NEWLINES}|\Z)"
    return re.fullmatch(f"(?s)(?:{thought})?(.*)", text).groups("")


def check_reasoning(rng):
    family = rng.choice([*TAGS, "ernie"])
    open_tag, close_tag = TAGS.get(family, TAGS["qwen3"])
    fragments = [open_tag, close_tag, open_tag[:4], close_tag[:-1], "\n", "\n\n", " ", " " * 15, "\t", "so", "é🐟"]
    fragments += ["<response>", "</response>"] * (family == "ernie")
    text = rng.choice(["", open_tag]) + "".join(rng.choices(fragments, k=rng.randrange(12)))
    stops = rng.sample(["so", "\n ", "🐟", "<"], rng.choice([0, 0, 1, 2]))

    model = load_model(family, disable_grammar_support=True)
    reply = check_streaming(rng, model, ask(stop=stops), text + END if rng.random() < 0.7 or not text else text)
    if family in TAGS:
        # Special tokens are no part of a reply.
        specials = "|".join(map(re.escape, model.family.specials))
        reasoning, answer = (re.sub(specials, "", part) for part in split_reasoning(text, open_tag, close_tag))
        assert reply.reasoning == reasoning, text
        assert answer.startswith(reply.text + reply.stop_string) if reply.stop_string else reply.text == answer, text
    assert not any(stop in reply.text for stop in stops)


def test_any_output_is_split_into_the_same_reasoning_and_answer():
    run_fuzzer(check_reasoning, 200)
