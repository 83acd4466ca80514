"""Sends rows to a server's HTTP routes, until each has a reply that is about the row and not about the moment."""

import asyncio
import random
import socket
import time
from collections.abc import Callable
from typing import Any, Self

import aiohttp
import msgspec

from shoal._flags import printable
from shoal._private import PrivateServer
from shoal.batch.identity import describe_server, differences
from shoal.batch.rows import Json
from shoal_proto.errors import AuthenticationError, ShoalError, UnavailableError

# Where nothing has answered yet, the likeliest cause is a wrong address.
_FIRST_PATIENCE_S = 10
_FIRST_DELAY_S, _MAX_DELAY_S = 0.1, 5
_CONNECT_TIMEOUT_S = 30
_SILENCE_BEFORE_PROBING_S = 60
_ROW_STATUSES = (200, 400, 413, 422)


class _SetbackError(Exception):
    """The same request may yet succeed."""


class Endpoint:
    def __init__(
        self, server: str | PrivateServer, api_key: str | None, patience_s: float, warn: Callable[[str], None]
    ) -> None:
        """`server` is a URL, or one that has started."""
        self._server, self._patience_s, self._warn = server, patience_s, warn
        self._url = server if isinstance(server, str) else "http://localhost"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._has_warned = False
        self.info: Json = {}

    async def __aenter__(self) -> Self:
        connector: aiohttp.BaseConnector
        if isinstance(self._server, str):
            connector = aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket)
        else:
            connector = aiohttp.UnixConnector(self._server.launch.private_http_socket, limit=0)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def describe(self) -> Json:
        """The facts that decide the server's answers. It is held to them from now on."""
        _, self.info = await self._send("/info", None, min(self._patience_s, _FIRST_PATIENCE_S))
        try:
            return describe_server(self.info)
        except KeyError:
            raise ShoalError(f"{self._url} is not a shoal server.") from None

    async def post(self, path: str, body: Json) -> tuple[int, Json]:
        return await self._send(path, msgspec.json.encode(body), self._patience_s)

    async def _send(self, path: str, body: bytes | None, patience_s: float) -> tuple[int, Json]:
        delay_s, failing_since = _FIRST_DELAY_S, None
        while True:
            try:
                if failing_since and self.info:
                    await self._check_same_server()
                if reply := await self._attempt(path, body):
                    return reply
                failing_since = None
            except _SetbackError as error:
                failing_since = failing_since or time.monotonic()
                self._note(error, has_given_up=time.monotonic() - failing_since >= patience_s)
            # At random, so that the rows that were refused together do not come back together.
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))
            delay_s = min(2 * delay_s, _MAX_DELAY_S)

    async def _attempt(self, path: str, body: bytes | None) -> tuple[int, Json] | None:
        """None if the server is overloaded."""
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self._url + path, data=body, allow_redirects=False) as response:
                status, data = response.status, await response.read()
        except aiohttp.InvalidURL:
            raise ShoalError(f"{self._url} is not a URL.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _SetbackError(str(error) or type(error).__name__) from None
        reply = _object_in(data)
        # A generation error is the row's own: its logits were not finite, or it kept killing a shard.
        if reply and (status in _ROW_STATUSES or reply.get("error_type") == "generation"):
            return status, reply
        if status == 429:
            return None
        complaint = f"HTTP {status} from {path}: {printable(message_of(reply))[:300]}"
        if status in (200, 408) or status >= 500:
            raise _SetbackError(complaint)
        raise (AuthenticationError if status == 401 else ShoalError)(f"{self._url} gave {complaint}")

    async def _check_same_server(self) -> None:
        if not (reply := await self._attempt("/info", None)):
            raise _SetbackError("It is overloaded.")
        if found := differences(describe_server(self.info), describe_server(self.info | reply[1])):
            raise ShoalError(f"The server came back with other settings: {'; '.join(found)}.")

    def _note(self, setback: _SetbackError, has_given_up: bool) -> None:
        if isinstance(self._server, PrivateServer) and self._server.failure:
            raise UnavailableError(f"The engine has stopped. {self._server.failure}") from None
        if has_given_up:
            raise UnavailableError(f"No answer from {self._url}: {setback}") from None
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"No answer from {self._url}. Trying again. ({setback})")


def message_of(reply: Json) -> str:
    error = reply.get("error", "the reply is not shoal's.")
    return str(error.get("message") if isinstance(error, dict) else error)


def _object_in(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except ValueError:
        return {}


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A row may take hours, so no timeout can tell that its connection was lost without a word. Probes can."""
    result = socket.socket(*address[:3])
    result.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]
    result.setsockopt(socket.IPPROTO_TCP, idle, _SILENCE_BEFORE_PROBING_S)
    return result
