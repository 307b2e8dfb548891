"""Who may connect: decided on the HTTP request, before any message is read."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from websockets.asyncio.server import ServerConnection
from websockets.http11 import Request, Response
from websockets.protocol import State

from dejavla.client.wire import KEY_VARIABLE, read_key
from dejavla.errors import UserError
from dejavla.serving.settings import ServeSettings


def route(request: Request) -> tuple[str, dict[str, str]]:
    """The path, and the options after it. A plus stays a plus, as keys often hold one."""
    path, _, query = request.path.partition("?")
    return path.rstrip("/") or "/", dict(parse_qsl(query.replace("+", "%2B")))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Admission:
    def __init__(self, settings: ServeSettings, paths: Collection[str]) -> None:
        key = read_key(settings.api_key)
        if not key and not is_loopback(settings.host):
            raise UserError(
                f"Other computers could reach --host {settings.host!r}, so it needs an API key. Set "
                f"{KEY_VARIABLE} to one, such as the output of `openssl rand -hex 16`, here and for clients."
            )
        self._key = _digest(key) if key else None
        self._paths, self._capacity = paths, settings.max_connections
        self._admitted: list[ServerConnection] = []

    def __call__(self, connection: ServerConnection, request: Request) -> Response | None:
        """The answer to anything but a client that is let in."""
        path, options = route(request)
        if path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if path == "/health":
            response = connection.respond(HTTPStatus.OK, '{"status": "ok"}')
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = "application/json"
            return response
        if refusal := self._refusal(request, path, options):
            return connection.respond(refusal[0], f"{refusal[1]}\n")
        self._admitted.append(connection)
        return None

    def _refusal(self, request: Request, path: str, options: dict[str, str]) -> tuple[HTTPStatus, str] | None:
        if self._key is not None:
            offered = [header.partition(" ")[2] for header in request.headers.get_all("Authorization")]
            if not any(
                hmac.compare_digest(_digest(key), self._key) for key in [*offered, options.get("key", "")]
            ):
                return HTTPStatus.UNAUTHORIZED, (
                    f"The API key is missing or wrong. Pass api_key, set {KEY_VARIABLE}, or end the address "
                    "with ?key=KEY."
                )
        # A browser lets any page open a websocket to loopback, but tells where the page came from.
        elif not all(map(_is_local_page, request.headers.get_all("Origin"))):
            return HTTPStatus.FORBIDDEN, "A web page may connect only to a server that has an API key."
        if path not in self._paths:
            return HTTPStatus.NOT_FOUND, f"There is no such path. Use one of {', '.join(self._paths)}."
        self._admitted = [each for each in self._admitted if each.state is not State.CLOSED]
        if len(self._admitted) >= self._capacity:
            return HTTPStatus.SERVICE_UNAVAILABLE, (
                f"All {self._capacity} connections are in use. Close the controllers of finished episodes, "
                "or raise --max-connections."
            )
        return None


def _digest(key: str) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
