"""`shoal chat` and `shoal bench`."""

import io
import json
import sys

from fake_server import reference_tokenizer


def test_chat_keeps_the_conversation_and_lets_no_escape_through(command, router, monkeypatch):
    typed = ["Hello", "", "word " * 2000, "And then?", "/clear", "Again", "/exit", "Never sent"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    router.model.admissions.clear()
    with router.saying("Fish\x1b[2J swim", reference_tokenizer().eos_token_id):
        result = command("chat", "--url", router.url, "--system", "Be brief.", "--temperature", 0)
    assert (result.status, result.out) == (0, "Fish[2J swim\n\n" * 3)
    assert "/clear starts afresh.\n" in result.err
    prompts = [reference_tokenizer().decode(each.tokens) for each in router.model.admissions]
    words = ("Be brief.", "Hello", "Fish", "And then?", "Again", "word")
    assert [[word for word in words if word in prompt] for prompt in prompts] == [
        ["Be brief.", "Hello"],
        ["Be brief.", "Hello", "Fish", "And then?"],
        ["Be brief.", "Again"],
    ]


def test_bench_counts_what_the_server_generated(command, router):
    before = router.metrics()["shoal_generated_tokens_total"]
    with router.saying("One two three", reference_tokenizer().eos_token_id):
        result = command("bench", "--url", f"{router.url}/v1", "--only", "single,edit", "--json")
        rows = [json.loads(line) for line in result.out.splitlines()]
        assert [(row["workload"], row["output_tokens"]) for row in rows] == [("single", 16), ("edit", 12)]
        # One more request warms the server up.
        assert router.metrics()["shoal_generated_tokens_total"] - before == 4 + 16 + 12
        _, headings, single = command("bench", "--url", router.url, "--only", "single").out.splitlines()
    assert headings.split()[:3] == ["workload", "users", "score"] and single.split()[:2] == ["single", "1"]


def test_bench_names_what_stops_it(command, router):
    assert "single, chat" in command("bench", "--url", router.url, "--only", "all").err
    assert "HTTP 400" in command("bench", "--url", router.url, "--only", "long").err
