"""grpcurl, which knows the service only through reflection."""

import json
import shutil
import subprocess

import pytest
from fake_server import FakeServer

pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")

REQUEST = {"chat": {"messages": [{"role": "user", "content": "Hello"}]}, "options": {"max_tokens": 8, "seed": 1}}


def test_grpcurl():
    def grpcurl(*words, data=None, key="sesame"):
        flags = ["-H", f"authorization: Bearer {key}"] + (["-d", json.dumps(data)] if data else [])
        ended = subprocess.run(
            ["grpcurl", "-plaintext", *flags, server.address, *words], capture_output=True, text=True
        )
        return ended.stderr if ended.returncode else ended.stdout

    def replies(method, data=None):
        return json.loads("[" + grpcurl(method, data=data).replace("}\n{", "},{") + "]")

    with FakeServer(api_key="sesame") as server:
        assert {"grpc.health.v1.Health", "shoal.v1.Shoal"} < set(grpcurl("list").split())
        assert "rpc Embed" in grpcurl("describe", "shoal.v1.Shoal")
        assert replies("grpc.health.v1.Health/Check") == [{"status": "SERVING"}]

        ((choice,),) = (reply["choices"] for reply in replies("shoal.v1.Shoal/Generate", REQUEST))
        assert "".join(piece["text"] for piece in replies("shoal.v1.Shoal/GenerateStream", REQUEST)) == choice["text"]
        (tokenized,) = replies("shoal.v1.Shoal/Tokenize", {"chat": REQUEST["chat"]})
        assert len(tokenized["ids"]) == choice["usage"]["prompt_tokens"]

        assert "InvalidArgument" in grpcurl("shoal.v1.Shoal/Generate", data={"prompt": "Hi", "options": {"top_p": 7}})
        assert "Unauthenticated" in grpcurl("list", key="wrong")
