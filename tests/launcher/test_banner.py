import json
import shlex

import pytest

from shoal_launcher.banner import banner
from shoal_proto.process import Ready
from shoal_proto.settings import Settings


def curl_words(folder, **settings):
    text = banner(Settings(model_id="m", **settings), folder, Ready(port=80, grpc_port=81))
    return shlex.split(text.splitlines()[-1])


@pytest.mark.parametrize(
    ("file", "content", "route", "field"),
    [
        ("tokenizer_config.json", "{}", "/v1/completions", "prompt"),
        ("tokenizer_config.json", '{"chat_template": "x"}', "/v1/chat/completions", "messages"),
        ("chat_template.jinja", "x", "/v1/chat/completions", "messages"),
    ],
)
def test_the_curl_line_chats_only_with_a_model_that_can(model_folder, file, content, route, field):
    (model_folder / file).write_text(content)
    words = curl_words(model_folder)
    assert f"http://127.0.0.1:80{route}" in words
    assert field in json.loads(words[-1])


@pytest.mark.parametrize(("hostname", "host"), [("0.0.0.0", "127.0.0.1"), ("::", "[::1]"), ("localhost", "localhost")])
def test_the_address_is_one_that_a_client_can_use(model_folder, hostname, host):
    assert f"http://{host}:80/v1/completions" in curl_words(model_folder, hostname=hostname)


@pytest.mark.parametrize(
    ("changes", "route", "field"),
    [
        ({"architectures": ["BertModel"]}, "/v1/embeddings", "input"),
        ({"architectures": ["BertForSequenceClassification"]}, "/classify", "input"),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}, "/v1/rerank", "documents"),
    ],
)
def test_the_curl_line_suits_the_task(model_folder, changes, route, field):
    config = model_folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    words = curl_words(model_folder)
    assert f"http://127.0.0.1:80{route}" in words
    assert field in json.loads(words[-1])


def test_the_curl_line_asks_for_the_key_and_does_not_show_it(model_folder):
    words = curl_words(model_folder, api_key="sesame")
    assert "Authorization: Bearer $API_KEY" in words
    assert "sesame" not in " ".join(words)


def test_the_curl_line_uses_the_variable_that_holds_the_key(model_folder, monkeypatch):
    monkeypatch.setenv("SHOAL_API_KEY", "sesame")
    assert "Authorization: Bearer $SHOAL_API_KEY" in curl_words(model_folder, api_key="sesame")
