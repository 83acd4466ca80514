"""The API key's check, for HTTP and gRPC alike."""

from hmac import compare_digest

from shoal_proto.errors import AuthenticationError
from shoal_proto.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = _as_bytes(settings.api_key or "")

    def check(self, authorization: str | None, bare_key: str | None = None) -> None:
        """Takes an `Authorization` header, and the key alone as Anthropic's clients send it. Either will do."""
        if not self._key:
            return
        scheme, _, token = (authorization or "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", bare_key or ""]
        if not any(compare_digest(_as_bytes(key), self._key) for key in offered):
            raise AuthenticationError("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
