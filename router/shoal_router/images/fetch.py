"""Downloads an image for a client, and reaches nothing that the client could not reach from the internet."""

import ipaddress
import socket
from collections.abc import Callable

import aiohttp

from shoal_proto.errors import InvalidRequestError

TIMEOUT_S = 20
MAX_REDIRECTS = 5
# IPv6 addresses that a gateway turns into the IPv4 address in their last four bytes.
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _TRANSLATED else None
        if not (inner := ip.ipv4_mapped or ip.sixtofour or translated) and ip.is_site_local:
            return False
        ip = inner or ip
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


async def fetch(url: str, max_bytes: int, may_reach: Callable[[str], bool] = is_public) -> bytes:
    """Gives one byte more than `max_bytes` or so, if the file has more."""

    def open_socket(target: aiohttp.AddrInfoType) -> socket.socket:
        # Every connection passes here, with the very address that it will use, whatever name or redirect led to it.
        family, kind, protocol, _, (address, *_) = target
        if not may_reach(str(address)):
            raise PermissionError
        return socket.socket(family, kind, protocol)

    connector, timeout = aiohttp.TCPConnector(socket_factory=open_socket), aiohttp.ClientTimeout(TIMEOUT_S)
    headers, file = {"Accept": "image/*", "Accept-Encoding": "identity"}, bytearray()
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as session,
            session.get(url, headers=headers, max_redirects=MAX_REDIRECTS + 1) as response,
        ):
            if response.status != 200:
                raise InvalidRequestError(f"could not be fetched: its server answered {response.status}")
            while len(file) <= max_bytes and (chunk := await response.content.readany()):
                file += chunk
            return bytes(file)
    except TimeoutError as error:
        raise InvalidRequestError(f"could not be fetched within {TIMEOUT_S} s") from error
    except aiohttp.TooManyRedirects as error:
        raise InvalidRequestError(f"is redirected more than {MAX_REDIRECTS} times") from error
    except (aiohttp.ClientError, ValueError) as error:
        # One message for all, so that it tells nothing of which internal names exist.
        raise InvalidRequestError("could not be fetched: it must be at a public http or https address") from error
