"""What the pages of other sites may do through their visitor's browser: nothing, unless the operator names them.

A page can post JSON to another site, or read its reply, only with that site's leave (CORS). But it can point its own
name at a loopback address, and then it is no other site. The `Host` header gives that away.
"""

import re

from aiohttp import hdrs, web

from shoal_proto.settings import Settings
from shoal_router.api.errors import HttpError

# Names that no public DNS server can answer for. Docker's containers reach their host by the last.
_LOCAL_NAME = r"localhost|[\w.-]+\.localhost|host\.docker\.internal"
_LOCAL_HOST = re.compile(rf"({_LOCAL_NAME}|\d+(\.\d+){{3}}|\[[0-9a-f:.]+\])(:\d+)?")
_LOCAL_ORIGIN = re.compile(rf"https?://({_LOCAL_NAME}|127(\.\d+){{3}}|\[::1\])(:\d+)?")
_PREFLIGHT_LIFE_S = 600


class Sites:
    def __init__(self, settings: Settings, is_loopback: bool) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_allow_origin}
        self._hosts = {settings.hostname.lower(), *(_name(origin.partition("://")[2]) for origin in self._origins)}
        self._is_guarded = is_loopback and not settings.api_key and "*" not in self._origins

    def check(self, http: web.Request) -> None:
        if not self._is_guarded:
            return
        host, origin = http.headers.get(hdrs.HOST, "localhost").lower(), http.headers.get(hdrs.ORIGIN)
        is_own_host = _LOCAL_HOST.fullmatch(host) or _name(host) in self._hosts
        if not (is_own_host and (origin is None or _LOCAL_ORIGIN.fullmatch(origin) or self._allows(origin))):
            raise HttpError(
                403,
                f"This request's {'Origin' if is_own_host else 'Host'} names another site, and the server is on a "
                "loopback address with no key. Set --api-key, or name the site with --cors-allow-origin.",
            )

    def preflight(self, http: web.Request) -> web.Response:
        if not self._allows(http.headers[hdrs.ORIGIN]):
            raise HttpError(403, "Pages from this site may not call the server. Name it with --cors-allow-origin.")
        # A wildcard would not cover Authorization.
        asked = re.findall(r"[\w-]+", http.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""), re.ASCII)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": ", ".join(asked),
            "Access-Control-Max-Age": str(_PREFLIGHT_LIFE_S),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add(hdrs.VARY, hdrs.ORIGIN)
            if (origin := http.headers.get(hdrs.ORIGIN)) and self._allows(origin):
                response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if "*" in self._origins else origin
                response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins


def _name(host: str) -> str:
    return re.sub(r":\d+$", "", host)
