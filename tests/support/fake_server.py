"""The real router, as its own process, in front of fake shards."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

import openai
from fake_shard import FakeShard, shard_info
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families
from server import MODEL, wait_for
from transformers import AutoTokenizer

from shoal_proto.launch import Launch
from shoal_proto.settings import Settings

JSON = {"Content-Type": "application/json"}


@cache
def tokenizer_folder():
    return snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "special_tokens_map.json"])


@cache
def reference_tokenizer():
    return AutoTokenizer.from_pretrained(tokenizer_folder())


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class FakeServer(ExitStack):
    """`shards` has the changes to each shard's ShardInfo. Other keywords are settings."""

    def __init__(self, shards=({},), model_folder=None, **settings):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.launch = launch = Launch(
            settings=Settings(**{"model_id": MODEL, "num_shards": len(shards), "port": 0} | settings),
            private_folder=folder,
            model_folder=str(model_folder or tokenizer_folder()),
            threads_per_shard=1,
            memory_budget_bytes=1 << 30,
        )
        self.start_shards(*shards)
        self.callback(self.stop_shards)
        self._log = Path(folder, "log")
        command = [sys.executable, "-P", "-m", "shoal_router", launch.save()]
        with self._log.open("w") as log:
            self.process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log))
        self.callback(self.process.kill)
        wait_for(lambda: "Ready" in self.log or self.process.poll() is not None)
        if ready := re.search(r"HTTP port (\d+) and gRPC port (\d+)", self.log):
            self.port, self.grpc_port = map(int, ready.groups())
            self.address = f"127.0.0.1:{self.grpc_port}"
            base_url = f"http://127.0.0.1:{self.port}/v1"
            self.openai = self.enter_context(openai.OpenAI(base_url=base_url, api_key="none", max_retries=0))

    def start_shards(self, *changes):
        self.shards = [
            FakeShard(self.launch.shard_address(rank), shard_info(rank=rank, **each))
            for rank, each in enumerate(changes)
        ]
        self.model = self.shards[0].model

    def stop_shards(self):
        for shard in self.shards:
            shard.stop()

    @property
    def log(self):
        return self._log.read_text()

    @contextmanager
    def saying(self, *pieces):
        """Makes the model answer with these texts and token ids, over and over."""
        encode = reference_tokenizer().encode
        self.model.script = [id for piece in pieces for id in (encode(piece) if isinstance(piece, str) else [piece])]
        try:
            yield self.model.script
        finally:
            self.model.script = None

    @contextmanager
    def slowly(self, step_delay_s=0.02):
        self.shards[0].step_delay_s = step_delay_s
        try:
            yield
        finally:
            self.shards[0].step_delay_s = 0

    def send(self, path, body=None, headers=JSON):
        """An open connection that has sent a request: a POST if there is a body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, headers=JSON):
        """A response, with its `text`."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None, status=200, headers=JSON):
        response = self.fetch(path, body, headers)
        assert response.status == status, response.text
        return strict_json(response.text)

    def events(self, path, body):
        response = self.fetch(path, body)
        assert (response.status, response.getheader("Content-Type")) == (200, "text/event-stream"), response.text
        return parse_events(response.text)

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return {
            ":".join([sample.name, *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for_metrics(self, **expected):
        wait_for(lambda: expected.items() <= self.metrics().items())


def parse_events(text):
    """The data of each event. Names of events and keep-alives are passed over."""
    lines = text.split("\n")
    assert text.endswith("\n\n") and all(line.startswith(("data: ", "event: ", ":")) for line in lines if line)
    data = [line[6:] for line in lines if line.startswith("data: ")]
    return [each if each == "[DONE]" else strict_json(each) for each in data]
