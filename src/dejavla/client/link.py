"""One connection to a server."""

import socket
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from ..errors import UserError
from .wire import MESSAGE_BYTES, NATIVE_PATH, NATIVE_VERSION, SILENT, pack, revive, unpack

_OPENING_SECONDS = 10


class Link:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._timeout, self._where = timeout, "that address"
        self._closing = ExitStack()
        try:
            parts = urlsplit(url if "://" in url else f"ws://{url}")
            self._where = parts.netloc.rpartition("@")[2]  # The rest may hold a key.
            scheme = {"http": "ws", "https": "wss"}.get(parts.scheme, parts.scheme)
            path = parts.path.rstrip("/").removesuffix(NATIVE_PATH) + NATIVE_PATH
            opening = connect(
                parts._replace(scheme=scheme, path=path).geturl(),
                additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
                compression=None,
                proxy=None,
                max_size=MESSAGE_BYTES,
                open_timeout=min(timeout, _OPENING_SECONDS),
                ping_timeout=timeout,
                close_timeout=1,
                logger=SILENT,
            )
            self._connection = self._closing.enter_context(opening)
        except InvalidStatus as error:
            reason = bytes(error.response.body[:500]).decode(errors="replace").strip()
            raise UserError(f"The server at {self._where} refused the connection. {reason}") from None
        except (OSError, ValueError, WebSocketException) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise UserError(
                f"There is no answer from {self._where} ({cause}). Start `dejavla serve RUN`, and give the "
                "address that it prints, such as ws://localhost:8000."
            ) from None
        # The connection's own thread would keep it open, and the episode alive on the server.
        weakref.finalize(self, _hang_up, self._connection.socket)
        if self._exchange(None).get("dejavla") != NATIVE_VERSION:
            self.close()
            raise UserError(
                f"The server at {self._where} is not dejavla's, or is of another release. Install the same "
                "release on both computers."
            )

    def call(self, message: dict[str, Any]) -> dict[str, Any]:
        frame = pack(message)
        if len(frame) > MESSAGE_BYTES:
            raise UserError(f"A message may hold {MESSAGE_BYTES >> 20} MiB. Pass smaller pictures.")
        return self._exchange(frame)

    def close(self) -> None:
        self._closing.close()

    def _exchange(self, frame: bytes | None) -> dict[str, Any]:
        deadline = time.monotonic() + self._timeout
        # Sending has no timeout of its own, and blocks once a silent server has let the buffers fill.
        watchdog = threading.Timer(self._timeout, _hang_up, [self._connection.socket])
        watchdog.daemon = True
        try:
            watchdog.start()
            if frame is not None:
                self._connection.send(frame)
            reply = self._connection.recv(self._timeout)
        except BaseException as error:
            _hang_up(self._connection.socket)  # A late reply would pass for that of the next call.
            is_late = isinstance(error, ConnectionClosed) and time.monotonic() >= deadline
            if is_late or isinstance(error, TimeoutError):
                raise UserError(
                    f"The server at {self._where} did not answer in {self._timeout:g} s, which ends the "
                    "episode. Check it, or connect with a longer timeout."
                ) from None
            if isinstance(error, ConnectionClosed):
                raise UserError(
                    f"The connection to {self._where} is closed ({error}), which ends the episode. "
                    "Start a new one once the server is back."
                ) from None
            raise
        finally:
            watchdog.cancel()
        if isinstance(reply, str):
            raise UserError(reply)
        return revive(unpack(reply))


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
