"""Times streamed chat requests to an OpenAI-compatible server."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from shoal._channels import root_url
from shoal_proto.errors import ShoalError, UnavailableError

_TIMEOUT_S = 600


@dataclass
class Reply:
    first_token_s: float
    gaps_s: list[float]
    prompt_tokens: int
    output_tokens: int
    text: str


class Target:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._url = urlsplit(root_url(url))
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.model = model or self._first_model()

    def chat(self, messages: list[dict[str, str]], max_tokens: int, temperature: float) -> Reply:
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"top_p": 0.9} if temperature else {})
        arrivals, pieces, usage = [], [], None
        sent = time.perf_counter()
        with self._request("/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
                    event = json.loads(line[5:])
                    usage = event.get("usage") or usage
                    if event.get("choices") and (piece := event["choices"][0]["delta"].get("content")):
                        arrivals.append(time.perf_counter())
                        pieces.append(piece)
        if usage is None:
            raise ShoalError("A stream ended without its usage.")
        first = (arrivals[0] if arrivals else time.perf_counter()) - sent
        gaps = [b - a for a, b in pairwise(arrivals)]
        return Reply(first, gaps, usage["prompt_tokens"], usage["completion_tokens"], "".join(pieces))

    def _first_model(self) -> str:
        with self._request("/v1/models") as response:
            return json.load(response)["data"][0]["id"]

    @contextmanager
    def _request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        connect = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        where = self._url.geturl() + path
        try:
            with closing(connect(self._url.netloc, timeout=_TIMEOUT_S)) as connection:
                connection.request(
                    "POST" if body else "GET", self._url.path + path, body and json.dumps(body), self._headers
                )
                response = connection.getresponse()
                if response.status != 200:
                    raise ShoalError(f"{where} gave HTTP {response.status}: {response.read(300)!r}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"No answer from {where}: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise ShoalError(f"{where} does not answer as OpenAI's API does: {error!r}") from None
