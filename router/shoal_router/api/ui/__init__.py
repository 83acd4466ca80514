"""The chat page: one document, whose policy lets it run its own script, and call this server and no other."""

import base64
import hashlib
from importlib.resources import files

from aiohttp import web

from shoal_router.api.route import Route


def routes() -> list[Route]:
    html, style, script = (
        files(__name__).joinpath(f"chat.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    page = html.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}

    async def show(_: web.Request, __: None) -> web.Response:
        return web.Response(text=page, content_type="text/html", headers=headers)

    # A browser brings no key when it opens a page. This one holds nothing about the server, and asks for the key.
    return [Route("GET", "/ui", "A chat page.", show, is_open=True)]


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
