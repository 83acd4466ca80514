import pytest
from chat_models import END, FAMILIES, GET, WEATHER, ChatModel, ask, calls_of

from shoal_router.request import Dialect, Finish, Format, Message

THOUGHT = "So x <= y, and </b> <<i>."
SAYS = {
    "qwen3": "<think>\n{}\n</think>\n\n{}",
    "tags as text": "<think>\n{}\n</think>\n\n{}",
    "mistral": "[THINK]{}[/THINK]{}",
    # Its template opens the tag.
    "ernie": "{}\n</think>\n\n{}",
}
CHOICE = Format("choice", ["yes", "no"])


@pytest.fixture(params=SAYS)
def thinker(request, model_of):
    model = model_of(request.param)
    model.says = SAYS[request.param].format
    return model


def test_thinking_is_returned_apart_and_counted(thinker):
    assert not thinker.start(ask()).sequence.grammar
    reply = thinker.reply(ask(), thinker.says(THOUGHT, "Yes.") + END)
    assert (reply.reasoning, reply.text) == (THOUGHT, "Yes.")
    assert abs(thinker.generation.num_reasoning_tokens - len(thinker.encode(thinker.says(THOUGHT, "").rstrip()))) <= 3


def test_a_thought_cut_by_the_limit_is_all_thinking(thinker):
    reply = thinker.reply(ask(), thinker.says("Hm </th|", "").partition("|")[0])
    assert (reply.reasoning, reply.text, reply.finish) == ("Hm </th", "", Finish.LENGTH)


def test_a_model_need_not_think(model_of):
    for text in ("Yes", "\n<th", "No <think> here"):
        reply = model_of("qwen3").reply(ask(), text + END)
        assert (reply.reasoning, reply.text) == ("", text)


def test_tags_around_the_answer_are_left_out(model_of):
    model = model_of("ernie")
    says = "Hm\n</think>\n\n\n<response>\nYes.\n</response>\n"
    assert model.reply(ask(), says + END).text == "Yes."
    request = ask(tools=[WEATHER, GET])
    assert model.allows(request, says + model.family.says)
    reply = model.reply(request, says + model.family.says + END)
    assert (reply.reasoning, reply.text, len(calls_of(reply))) == ("Hm", "Yes.", 2)


def test_a_format_applies_after_the_thinking(thinker):
    request = ask(format=CHOICE)
    assert thinker.allows(request, thinker.says(THOUGHT, "yes"))
    assert not thinker.allows(request, thinker.says(THOUGHT, "maybe"))
    replies = [thinker.reply(request, thinker.babble(request, seed)) for seed in range(10)]
    assert {reply.text for reply in replies if reply.finish is Finish.END_TOKEN} == {"yes", "no"}


@pytest.mark.parametrize("options", [{}, {"format": CHOICE}], ids=["text", "format"])
def test_thinking_can_be_capped(thinker, options):
    request = ask(max_thinking_tokens=30, **options)
    assert thinker.allows(request, thinker.says(THOUGHT, "yes"))
    assert not thinker.allows(request, thinker.says("q" * 31, "yes"))
    for seed in range(10):
        reply = thinker.reply(request, thinker.babble(request, seed))
        # The tags themselves are counted too, and may come letter by letter.
        assert thinker.generation.num_reasoning_tokens <= 30 + len("[THINK][/THINK]")
        assert not options or reply.text in CHOICE.value


@pytest.mark.parametrize("off", [{"thinks": False}, {"reasoning_effort": "none"}, {"max_thinking_tokens": 0}], ids=str)
def test_thinking_can_be_turned_off_whether_or_not_the_template_has_a_switch(thinker, off):
    prompt = thinker.prompt(ask(**off))
    assert (
        prompt.endswith(("<think>\n\n</think>\n\n", "[THINK]\n\n[/THINK]\n\n")) and prompt.upper().count("/THINK") == 1
    )
    assert thinker.reply(ask(**off), "Yes" + END).text == "Yes"


def test_the_templates_own_switch_wins_over_an_apis_default(model_of):
    model = model_of("ernie")
    assert model.prompt(ask(thinks=False, template_kwargs={"enable_thinking": True})) == model.prompt(ask())


@pytest.mark.parametrize("keeps_stop_text", [False, True])
def test_a_special_token_can_be_a_stop_string(model_of, keeps_stop_text):
    request = ask(stop=["<|turn|>"], dialect=Dialect(keeps_stop_text=keeps_stop_text))
    reply = model_of("qwen3").reply(request, "Yes<|turn|>No" + END)
    assert (reply.text, reply.stop_string) == ("Yes", "<|turn|>")


def test_a_model_that_does_not_think_ignores_the_options(model_of):
    model, request = model_of("granite"), ask(thinks=True, max_thinking_tokens=9, reasoning_effort="high")
    assert model.prompt(request) == model.prompt(ask()) and not model.start(request).sequence.grammar
    assert model.reply(request, "<think>a</think>b" + END).text == "<think>a</think>b"


def test_a_stop_string_does_not_end_a_thought(thinker):
    reply = thinker.reply(ask(stop=["."]), thinker.says("One. Two.", "Three. Four") + END)
    assert (reply.reasoning, reply.text, reply.stop_string) == ("One. Two.", "Three", ".")


@pytest.mark.parametrize(("start", "reasoning"), [("<think>So", " a"), ("<think>So</think>It", ""), ("It", "")])
def test_a_continued_message_may_end_inside_a_thought(model_of, start, reasoning):
    request = ask(messages=[Message("user", "Hi"), Message("assistant", start)])
    assert model_of("qwen3").reply(request, " a</think>b" + END).reasoning == reasoning


def force_closing(model, thought_start):
    """What the grammar makes the model write after a thought reaches its cap, if it always takes the shortest token."""
    tokens = model.encode(thought_start) + model.encode("q") * 4
    matcher = model._compiler.matcher(model.start(ask(max_thinking_tokens=4)).sequence.grammar)
    matcher.consume_tokens(tokens)
    closing = ""
    while not matcher.is_accepting():
        texts = {model.reference.decode([id]): id for id, bias in enumerate(matcher.compute_logit_bias()) if bias}
        closing += (text := min(texts, key=len))
        assert matcher.consume_token(texts[text])
    return closing


@pytest.mark.parametrize(
    ("family", "thought_start", "expected"),
    [
        ("qwen3", "<think>", "\n</think>\n\n"),
        ("ernie", "", "\n</think>\n\n"),
        ("tags as text", "<think>", "\n</think>\n\n"),
        ("mistral", "[THINK]", "[/THINK]"),
    ],
)
def test_a_capped_thought_is_closed_with_the_newlines_of_its_format(model_of, family, thought_start, expected):
    assert force_closing(model_of(family), thought_start) == expected


@pytest.mark.parametrize(
    ("turn", "generation_prompt", "expected"),
    [
        ("<think>{{ m.reasoning_content }}</think>{{ '\n' }}", "", "</think>\n"),
        ("", "{{ '<think>\n\n</think>\n' if enable_thinking is false }}", "\n</think>\n"),
    ],
    ids=["earlier turn", "thinking off"],
)
def test_a_capped_thought_is_closed_as_the_template_closes_one(tmp_path, turn, generation_prompt, expected):
    loop = (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{turn}{{% endif %}}{{{{ m.content }}}}{{% endfor %}}"
    )
    (template := tmp_path / "own.jinja").write_text(loop + generation_prompt)
    assert force_closing(ChatModel(tmp_path, FAMILIES["qwen3"], chat_template=str(template)), "<think>") == expected


def test_a_thought_within_its_cap_may_end_with_no_newline(thinker):
    assert thinker.allows(ask(max_thinking_tokens=30, format=CHOICE), thinker.says("Hm", "yes").replace("\n", ""))


def test_a_character_that_the_cap_cuts_does_not_leak_into_the_answer(thinker):
    before, after = (thinker.encode(text) for text in thinker.says("|", "yes").split("|"))
    tokens = before + thinker.encode("🐟")[:2] + after + thinker.encode(END)
    assert thinker.reply(ask(format=CHOICE), tokens).text == "yes"


@pytest.mark.parametrize("family", ["qwen3", "ernie", "tags as text"])
def test_a_thought_may_mention_the_tags_of_a_call(model_of, family):
    model, thought = model_of(family), "I write <tool_call></tool_call> next."
    request, text = ask(tools=[WEATHER, GET]), SAYS[family].format(thought, model_of(family).family.says)
    assert model.allows(request, text)
    reply = model.reply(request, text + END)
    assert (reply.reasoning, len(reply.tool_calls)) == (thought, 2)
