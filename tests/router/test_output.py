"""What holds for generated text on every HTTP route, streamed or not."""

import json
import shutil
from dataclasses import dataclass

import pytest
from fake_server import FakeServer, tokenizer_folder
from fake_shard import NOT_FINITE

END, START = 2, 1


@dataclass
class Route:
    api: str
    streams: bool

    def ask(self, server, max_tokens, **options):
        """The text and the finish reason."""
        if self.api == "tgi":
            body = {"inputs": "Hi", "parameters": {"max_new_tokens": max_tokens, "details": True, **options}}
            reply = server.events("/generate_stream", body) if self.streams else [server.json("/generate", body)]
            tokens = [event["token"] for event in reply] if self.streams else reply[0]["details"]["tokens"]
            assert "".join(token["text"] for token in tokens if not token["special"]) == reply[-1]["generated_text"]
            reason = reply[-1]["details"]["finish_reason"]
            return reply[-1]["generated_text"], reason if reason == "length" else "stop"
        if self.api in ("responses", "messages"):
            return getattr(self, f"_ask_{self.api}")(server, max_tokens, options.get("stop"))
        options |= {"model": "any", "max_tokens": max_tokens, "stream": self.streams}
        if self.api == "chat":
            reply = server.openai.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **options)
        else:
            reply = server.openai.completions.create(prompt="Hi", **options)
        choices = [chunk.choices[0] for chunk in (reply if self.streams else [reply])]
        assert [choice.finish_reason for choice in choices[:-1]] == [None] * (len(choices) - 1)
        return "".join(map(self._text, choices)), choices[-1].finish_reason

    def _ask_responses(self, server, max_tokens, stop):
        options = {"input": "Hi", "max_output_tokens": max_tokens, "extra_body": {"stop": stop}}
        reply = server.openai.responses.create(model="any", stream=self.streams, **options)
        if self.streams:
            events = list(reply)
            reply = events[-1].response
            assert "".join(event.delta for event in events if event.type.endswith(".delta")) == reply.output_text
        return reply.output_text, {"completed": "stop", "incomplete": "length"}[reply.status]

    def _ask_messages(self, server, max_tokens, stop):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": max_tokens, "stop_sequences": stop}
        if self.streams:
            events = server.events("/v1/messages", body | {"stream": True})
            *deltas, ending = (event["delta"] for event in events if "delta" in event)
        else:
            ending = server.json("/v1/messages", body)
            deltas = ending["content"]
        return "".join(delta["text"] for delta in deltas), "length" if ending["stop_reason"] == "max_tokens" else "stop"

    def _text(self, choice):
        if self.api == "chat":
            return (choice.delta if self.streams else choice.message).content
        return choice.text


APIS = ("tgi", "completions", "chat", "responses", "messages")
ROUTES = [Route(api, streams) for api in APIS for streams in (False, True)]


@pytest.fixture(params=ROUTES, ids=str)
def route(request):
    return request.param


def test_characters_and_spaces_arrive_whole_and_special_tokens_are_hidden(router, route):
    with router.saying(" naïve  🐟🐠", START, " 日本語\n\ndata: x", END):
        assert route.ask(router, 100) == (" naïve  🐟🐠 日本語\n\ndata: x", "stop")


def test_a_character_cut_by_the_limit_is_left_out(router, route):
    with router.saying("fish🐟") as script:
        assert route.ask(router, len(script) - 1) == ("fish", "length")


@pytest.mark.parametrize(
    ("stop", "before", "match"),
    [(["ick"], "The qu", "ick"), (["k bro"], "The quic", "k bro"), (["fox", "own", "br"], "The quick ", "br")],
    ids=["inside a token", "across tokens", "earliest"],
)
def test_stop_strings(router, route, stop, before, match):
    with router.saying("The quick brown fox"):
        assert route.ask(router, 50, stop=stop) == (before + match if route.api == "tgi" else before, "stop")


@pytest.mark.parametrize(("max_tokens", "reason"), [(2, "length"), (9, "stop")])
def test_text_held_for_a_stop_string_is_sent_in_the_end(router, route, max_tokens, reason):
    with router.saying("The quick", END):
        assert route.ask(router, max_tokens, stop=["quick brown"]) == ("The quick", reason)


def test_a_special_token_can_be_a_stop_string(router, route):
    with router.saying("One", START, "Two"):
        assert route.ask(router, 9, stop=["<|im_start|>"]) == ("One", "stop")


def test_every_end_token_of_the_model_stops_generation(tmp_path):
    shutil.copytree(tokenizer_folder(), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 500}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [501, 502]}))
    with FakeServer(model_folder=tmp_path) as server:
        for end in (END, 500, 501, 502):
            with server.saying("One", end):
                assert [route.ask(server, 9) for route in ROUTES] == [("One", "stop")] * len(ROUTES)


def test_logits_that_are_not_finite_fail_the_request(router):
    with router.saying("One", NOT_FINITE):
        assert router.json("/generate", {"inputs": "Hi"}, 424)["error_type"] == "generation"
        assert "not finite" in router.json("/v1/completions", {"prompt": "Hi", "n": 3}, 500)["error"]["message"]
        first, error = router.events("/v1/completions", {"prompt": "Hi", "stream": True})
        assert (first["choices"][0]["text"], error["error"]["type"]) == ("One", "server_error")
    router.wait_for_metrics(shoal_kv_pages_used=0)
