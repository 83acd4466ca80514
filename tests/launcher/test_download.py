"""The real huggingface_hub, against a small Hub on loopback. It reads its environment on import, hence subprocesses."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import safetensors.torch
import torch
from server import launching, wait_for

from shoal_launcher.download import resolve_draft_model, resolve_model
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings

REPO = "owner/model"
COMMIT, V2_COMMIT = "a" * 40, "b" * 40
RESOLVE = """
import json, sys
from shoal_launcher.download import resolve_model
from shoal_proto.errors import StartupError
from shoal_proto.settings import Settings
try:
    print(resolve_model(Settings(**json.loads(sys.argv[1]))))
except StartupError as error:
    sys.exit(str(error))
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        hub.tokens.add(self.headers["Authorization"])
        # The branch v2 is a second commit, with the same listing.
        self.commit = V2_COMMIT if "/v2" in path or V2_COMMIT in path else COMMIT
        if failure := hub.failures.pop((path, hub.requests.count(path)), None):
            self.reply(failure[0], headers=failure[1])
        elif path.startswith(f"/{REPO}/resolve/"):
            self.send_file(path.split("/", 5)[5])
        elif path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in hub.files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.removeprefix(f"/api/models/{REPO}") in ("", "/revision/main", "/revision/v2"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": REPO, "sha": self.commit, "siblings": siblings}).encode())
        elif path.endswith("/revision/unmirrored"):
            self.reply(404)
        elif path.startswith(f"/api/models/{REPO}/revision/"):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        else:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        if hub.gated:
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif name not in hub.files:
            self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        elif name in hub.refused and self.command == "GET":
            self.reply(403)
        else:
            content = hub.files[name]
            self.reply(200, content, {"X-Repo-Commit": self.commit, "ETag": digest(content)}, stall=name in hub.stalled)

    def reply(self, status, body=b"", headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stall else body)
            if stall:
                self.server.half_sent.set()
                # Returns when the client hangs up.
                self.rfile.read(1)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.home = files, home
        self.gated, self.refused, self.stalled = False, set(), set()
        self.requests, self.tokens, self.half_sent = [], set(), threading.Event()
        # A status and headers, by a request's path and its 1-based number among the requests for that path.
        self.failures = {}
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        self.env["XDG_CACHE_HOME"] = str(home)

    def resolve(self, model_id=REPO, **settings):
        command = [sys.executable, "-c", RESOLVE, json.dumps({"model_id": model_id, **settings})]
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, timeout=60)

    def download(self, **settings):
        result = self.resolve(**settings)
        assert result.returncode == 0, result.stderr
        folder = Path(result.stdout.strip())
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def fetched(self):
        return {path.split("/", 5)[5] for path in self.requests if "/resolve/" in path}

    def refusal(self, *model_id, **settings):
        result = self.resolve(*model_id, **settings)
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        return result.stderr

    def stop(self):
        self.shutdown()
        self.server_close()


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(model_files, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    hub = Hub(dict(model_files), tmp_path / "home")
    threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
    yield hub
    hub.stop()


def split_weights(hub):
    del hub.files["model.safetensors"]
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}}
    hub.files |= {"model.safetensors.index.json": json.dumps(index).encode()}
    hub.files |= {"one.safetensors": b"1" * 4096, "two.safetensors": b"2" * 4096}


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    split_weights(hub)
    hub.files["chat_template.jinja"] = b"template"
    hub.files |= dict.fromkeys(["preprocessor_config.json", "processor_config.json", "chat_template.json"], b"{}")
    needed = dict(hub.files)
    extras = "consolidated.safetensors model.safetensors pytorch_model.bin modeling.py onnx/config.json trainer.json"
    extras += " pytorch_model.bin.index.json training_args.bin model-q4.gguf"
    hub.files |= {name: name.encode() for name in extras.split()}
    assert hub.download() == needed

    hub.requests.clear()
    assert hub.download() == needed
    assert hub.requests == []


def make_embedder(hub):
    stages = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in stages.items()]
    config = json.loads(hub.files["config.json"]) | {"architectures": ["BertModel"]}
    hub.files |= {"config.json": json.dumps(config).encode(), "modules.json": json.dumps(modules).encode()}
    hub.files |= dict.fromkeys(["sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"], b"{}")
    hub.files["2_Dense/model.safetensors"] = b"dense"


def test_an_embedding_model_comes_with_its_modules_even_where_transformers_cached_it_without(hub):
    make_embedder(hub)
    needed = dict(hub.files)
    hub.files |= dict.fromkeys(["2_Dense/pytorch_model.bin", "onnx/model.safetensors", "data_config.json"], b"extra")
    cached = hub.home / "hub/models--owner--model"
    for part in ("refs", f"snapshots/{COMMIT}"):
        (cached / part).mkdir(parents=True)
    (cached / "refs/main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (cached / "snapshots" / COMMIT / name).write_bytes(hub.files[name])
    assert hub.download() == needed

    hub.stop()
    assert hub.download() == needed


def test_a_models_code_is_fetched_only_with_consent(hub):
    needed = dict(hub.files)
    hub.files["modeling.py"] = b"code"
    assert hub.download() == needed
    assert hub.download(trust_remote_code=True) == hub.files


def test_a_model_that_needs_its_own_code_is_refused_before_any_weights_are_fetched(hub):
    own = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "modeling.NovelForCausalLM"}}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | own).encode()
    assert "--trust-remote-code" in hub.refusal()
    assert "model.safetensors" not in hub.fetched()
    assert "model.safetensors" in hub.download(model_family="mine:family")


def test_code_that_a_model_borrows_is_asked_for_by_its_own_name(hub):
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModel": "owner/code--modeling.Model"}}
    hub.files["config.json"] = json.dumps(config).encode()
    assert "owner/code is not a folder, and was not found" in hub.refusal(trust_remote_code=True)


def test_download_only_prints_the_revisions_folder_and_starts_nothing(hub, tmp_path):
    flags = ["--download-only", "--revision", "v2", "--huggingface-hub-cache", tmp_path / "cache"]
    with launching(*flags, model=REPO, env=hub.env | {"HF_API_TOKEN": "hf_secret"}) as server:
        folder = Path(server.process.stdout.read().strip())
        assert server.process.wait(30) == 0
        assert "Starting" not in server.log()
    assert folder == tmp_path / "cache/models--owner--model/snapshots" / V2_COMMIT
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == hub.files
    assert "Bearer hf_secret" in hub.tokens


def test_download_only_does_not_call_half_a_download_a_success(hub):
    hub.stalled = {"model.safetensors"}
    with launching("--download-only", model=REPO, env=hub.env) as server:
        wait_for(hub.half_sent.is_set)
        server.process.terminate()
        assert server.process.wait(30) == 1


def test_weights_from_another_folder_are_not_fetched(hub, tmp_path):
    split_weights(hub)
    (tmp_path / "weights").mkdir()
    own = {"one.safetensors": b"mine", "two.safetensors": b"mine too"}
    for name, content in own.items():
        (tmp_path / "weights" / name).write_bytes(content)
    assert hub.download(weights_cache_override=str(tmp_path / "weights")) == hub.files | own
    assert not hub.fetched() & own.keys()


def test_dummy_weights_are_not_fetched(hub):
    assert hub.download(load_format="dummy").keys() == {"config.json", "tokenizer.json"}


@pytest.mark.parametrize("name", ["generation_config.json", "two.safetensors"])
def test_a_failed_download_is_not_taken_as_complete(hub, name):
    split_weights(hub)
    hub.files["generation_config.json"] = b'{"eos_token_id": 1}'
    hub.refused = {name}
    assert "Cannot download" in hub.refusal()
    assert "Cannot download" in hub.refusal()
    hub.refused = set()
    assert hub.download() == hub.files


@pytest.mark.parametrize(("end", "status"), [("terminate", 0), ("kill", -9)])
def test_a_download_ended_halfway_is_finished_by_the_next_start(hub, end, status):
    hub.stalled = {"model.safetensors"}
    with launching(model=REPO, env=hub.env) as server:
        wait_for(hub.half_sent.is_set)
        getattr(server.process, end)()
        assert server.process.wait(30) == status
    hub.stalled = set()
    assert hub.download() == hub.files


def test_too_many_shards_are_refused_before_any_weights_are_fetched(hub):
    assert "only 4 attention heads" in hub.refusal(num_shards=5)
    assert not [path for path in hub.requests if "safetensors" in path]


def test_an_index_of_files_that_are_gone_gives_way_to_the_one_file(hub):
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode()
    assert hub.download() == hub.files


def test_a_missing_model(hub):
    assert "owner/other is not a folder, and was not found on the Hub" in hub.refusal("owner/other")


def test_a_missing_revision(hub):
    assert "no revision 'v9'" in hub.refusal(revision="v9")
    assert "does not have revision 'unmirrored'" in hub.refusal(revision="unmirrored")


def test_a_gated_model(hub):
    hub.gated = True
    assert "is gated" in hub.refusal()


def test_an_unreachable_hub(hub):
    hub.stop()
    assert f"Cannot download {REPO} from {hub.env['HF_ENDPOINT']}" in hub.refusal()


def test_transient_failures_of_each_request_are_retried(hub):
    hub.failures[f"/api/models/{REPO}", 1] = 429, {"Retry-After": "1"}
    hub.failures[f"/api/models/{REPO}/tree/{COMMIT}", 1] = 503, {}
    assert hub.download() == hub.files
    assert not hub.failures


def test_a_failed_listing_does_not_yield_a_partly_cached_snapshot(hub):
    hub.files["chat_template.jinja"] = b"template"
    (snapshot := hub.home / "hub/models--owner--model/snapshots" / COMMIT).mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json"):
        (snapshot / name).write_bytes(hub.files[name])
    hub.failures[f"/api/models/{REPO}/revision/main", 1] = 503, {}
    assert hub.download() == hub.files
    assert not hub.failures


def test_a_long_rate_limit_is_reported_as_such(hub):
    hub.failures[f"/api/models/{REPO}", 1] = 429, {"Retry-After": "3600"}
    message = hub.refusal()
    assert "HTTP 429, retry after 3600 s" in message and "disk" not in message


@pytest.mark.parametrize("variable", ["HF_HOME", "XDG_CACHE_HOME"])
def test_an_unwritable_hub_cache_is_reported_with_its_variable(hub, tmp_path, variable):
    (tmp_path / "file").touch()
    del hub.env["HF_HOME"]
    hub.env[variable] = str(tmp_path / "file/cache")
    assert re.search(f"Cannot write to {tmp_path}/file.*Set {variable} ", hub.refusal())


def test_an_adapter_stored_with_base_weights_is_refused(hub, model_folder, tmp_path):
    hub.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
    assert "adapter_config.json" in hub.refusal()
    assert not hub.fetched()

    (plain_directory := tmp_path / "plain").mkdir()
    shutil.copytree(model_folder, plain_directory, dirs_exist_ok=True)
    (model_folder / "adapter_config.json").write_text("{}")
    plain_id, adapted_id = str(plain_directory), str(model_folder)
    for options in ({"model_id": adapted_id}, {"weights_cache_override": adapted_id}, {"draft_model": adapted_id}):
        settings = Settings(**{"model_id": plain_id} | options)
        with pytest.raises(StartupError, match=f"{model_folder} contains a PEFT adapter"):
            resolve_draft_model(settings, resolve_model(settings))


def test_an_adapter_is_refused_if_only_the_base_weights_are_cached(hub):
    hub.files["adapter_config.json"] = b"{}"
    code = f"from huggingface_hub import snapshot_download; snapshot_download({REPO!r}, ignore_patterns='adapter*')"
    subprocess.run([sys.executable, "-c", code], env=os.environ | hub.env, check=True)
    assert "PEFT adapter" in hub.refusal()


def test_offline_mode(hub):
    hub.env["HF_HUB_OFFLINE"] = "1"
    assert "HF_HUB_OFFLINE" in hub.refusal()
    assert hub.requests == []


def test_a_mistyped_folder(hub):
    assert "neither a folder nor a model's id" in hub.refusal("/no/such/folder")


def test_a_model_with_only_bin_files_is_converted(hub):
    del hub.files["model.safetensors"]
    torch.save({"a": torch.arange(3.0)}, file := io.BytesIO())
    index = json.dumps({"weight_map": {"a": "part.bin"}}).encode()
    hub.files |= {"pytorch_model.bin.index.json": index, "part.bin": file.getvalue(), "training_args.bin": b"extra"}
    files = hub.download()
    converted = json.loads(files["model.safetensors.index.json"])["weight_map"]["a"]
    assert safetensors.torch.load(files[converted])["a"].tolist() == [0, 1, 2]
    assert "training_args.bin" not in hub.fetched()


def test_a_model_without_weights(hub):
    hub.files["tf_model.h5"] = hub.files.pop("model.safetensors")
    assert "lacks weights that shoal needs: model.safetensors" in hub.refusal()


def test_a_gguf_repository_is_refused_before_any_download(hub):
    hub.files["Q4/model-Q4_K_M.gguf"] = hub.files.pop("model.safetensors")
    assert re.search("only as GGUF.*--quantize", hub.refusal())
    assert not hub.fetched()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.GGUF", "", "only as GGUF"),
        ("adapter_config.json", "{}", "is an adapter"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../other.safetensors"}}', "not inside"),
        ("pytorch_model.bin.index.json", '{"weight_map": {"a": "gone.bin"}}', "lacks weights .*: gone.bin"),
        ("pytorch_model.bin.index.json", "{}", "pytorch_model.bin.index.json.*weight_map"),
    ],
)
def test_a_folder_with_something_else_for_weights_is_told_what(model_folder, name, content, message):
    (model_folder / "model.safetensors").unlink()
    (model_folder / name).write_text(content)
    with pytest.raises(StartupError, match=message):
        resolve_model(Settings(model_id=str(model_folder)))


@pytest.mark.parametrize(("name", "message"), [("model.gguf", "only as GGUF"), ("config.json", "is a file")])
def test_a_file_is_not_a_model(model_folder, name, message):
    (model_folder / name).touch()
    with pytest.raises(StartupError, match=message):
        resolve_model(Settings(model_id=str(model_folder / name)))


def test_a_local_folder_is_served_in_place(model_folder, monkeypatch):
    monkeypatch.chdir(model_folder.parent)
    assert resolve_model(Settings(model_id=model_folder.name)) == model_folder.resolve()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_missing_from_a_local_folder_is_named(model_folder, name):
    (model_folder / name).unlink()
    with pytest.raises(StartupError, match=name):
        resolve_model(Settings(model_id=str(model_folder)))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.json", '"vocab_size": 8', '"vocab_size": 9', "9 tokens, not 8"),
        ("tokenizer.json", '"b": 1', '"c": 1', "other tokens"),
    ],
)
def test_a_draft_model_must_have_the_same_vocabulary(model_folder, name, old, new, message):
    (model_folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0, "b": 1}}}))
    draft = shutil.copytree(model_folder, model_folder.with_name("draft"))
    settings = Settings(model_id=str(model_folder), draft_model=str(draft))
    assert resolve_draft_model(settings, model_folder) == draft.resolve()

    (draft / name).write_text((draft / name).read_text().replace(old, new))
    with pytest.raises(StartupError, match=message):
        resolve_draft_model(settings, model_folder)


def test_a_draft_is_compared_with_a_vocabulary_that_the_config_leaves_out(model_folder, tmp_path):
    config = {"model_type": "gemma3", "text_config": {"hidden_size": 2560}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="8 tokens, not 262208"):
        resolve_draft_model(Settings(model_id=str(tmp_path), draft_model=str(model_folder)), tmp_path)
