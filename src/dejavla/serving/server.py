"""The server. Its event loop only moves bytes; each message is answered on a thread."""

import asyncio
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as listen
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from dejavla.client.wire import MESSAGE_BYTES, NATIVE_PATH, SILENT
from dejavla.console import say
from dejavla.errors import UserError
from dejavla.policy import Policy, load
from dejavla.serving.admission import Admission, route
from dejavla.serving.batching import Batcher
from dejavla.serving.native import NativeSession
from dejavla.serving.openpi import OpenPiSession
from dejavla.serving.session import Session
from dejavla.serving.settings import ServeSettings
from dejavla.serving.vla_eval import VlaEvalSession

SESSIONS: dict[str, type[Session]] = {
    "/": OpenPiSession,
    "/vla-eval": VlaEvalSession,
    NATIVE_PATH: NativeSession,
}


def serve(run: str | Path | Policy, **settings: Any) -> None:
    """Serve a run or a loaded policy until interrupted. `settings` are as for `Server`."""
    with Server(run, **settings) as server:
        say(f"Serving at {server.url} for dejavla.connect and openpi, and at {server.url}/vla-eval.")
        server.wait()


class Server:
    """Listens on threads of its own, from when it is made until it is closed.

    `settings` are those of `ServeSettings`. Any others are for `dejavla.load`.
    """

    def __init__(self, run: str | Path | Policy, **settings: Any) -> None:
        loading = (
            {}
            if isinstance(run, Policy)
            else {
                name: settings.pop(name) for name in list(settings) if name not in ServeSettings.model_fields
            }
        )
        self.settings = ServeSettings.parse(settings)
        self._admission = Admission(self.settings, SESSIONS)
        self._batcher = Batcher(self.settings.max_batch)
        self._policy = replace(run if isinstance(run, Policy) else load(run, **loading), pool=self._batcher)
        _try_out(self._policy, self.settings)

        self._answering = ThreadPoolExecutor(self.settings.max_connections, "dejavla-session")
        self._stop: Future[None] = Future()
        bound: Future[int] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._listen(bound),), daemon=True)
        self._thread.start()
        host, port = self.settings.host, self.settings.port
        try:
            self.port = bound.result()
        except (OSError, UnicodeError) as error:
            self.close()
            raise UserError(
                f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
            ) from None
        self.url = url_for(host, self.port)

    def wait(self) -> None:
        """Until another thread closes it."""
        self._stop.result()

    def close(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
        self._thread.join()
        self._answering.shutdown()
        self._batcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _listen(self, bound: Future[int]) -> None:
        try:
            listener = await listen(
                self._converse,
                self.settings.host,
                self.settings.port,
                process_request=self._admission,
                compression=None,
                max_size=MESSAGE_BYTES,
                max_queue=2,
                # Pings only let TCP find dead peers: vla-eval cannot answer one while its simulator resets.
                ping_timeout=None,
                close_timeout=1,
                server_header=None,
                logger=SILENT,
            )
        except Exception as error:
            bound.set_exception(error)
            return
        async with listener:
            bound.set_result(next(iter(listener.sockets)).getsockname()[1])
            await asyncio.wrap_future(self._stop)

    async def _converse(self, connection: ServerConnection) -> None:
        assert connection.request is not None
        path, options = route(connection.request)
        session = SESSIONS[path](self._policy, self.settings, options)
        patience, loop = self.settings.idle_seconds, asyncio.get_running_loop()
        try:
            reply = session.greeting()
            while True:
                async with asyncio.timeout(patience):
                    if reply is not None:
                        await connection.send(reply)
                    frame = await connection.recv()
                reply = await loop.run_in_executor(self._answering, session.answer, frame)
                del frame  # An idle connection need not hold its last pictures.
        except ConnectionClosed:
            pass
        except TimeoutError:
            with suppress(TimeoutError):
                reason = f"Idle for {patience:g} s. --idle-seconds sets that limit."
                await asyncio.wait_for(connection.close(CloseCode.POLICY_VIOLATION, reason), 2)
            connection.transport.abort()  # A client that reads nothing would never take the farewell.
        finally:
            session.end()


def url_for(host: str, port: int) -> str:
    """What a client must be given. The address that means every interface leads no other computer here."""
    name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
    return f"ws://[{name}]:{port}" if ":" in name else f"ws://{name}:{port}"


def _try_out(policy: Policy, settings: ServeSettings) -> None:
    """Find wrong settings now, and spare the first client the slow first pass."""
    robots = [policy] if policy.chosen else [policy.for_robot(name) for name in policy.robots]
    cameras = list(dict.fromkeys(camera for each in robots for camera in each.cameras))
    if unknown := [camera for camera in settings.cameras if camera not in cameras]:
        raise UserError(
            f"--cameras names {unknown[0]!r}, but the policy has {cameras}. Give pairs of the policy's "
            "name and the client's."
        )
    first = robots[0]
    blank = np.zeros((first.image_size, first.image_size, 3), np.uint8)
    observation: Any = {
        "images": dict.fromkeys(first.cameras, blank),
        "state": first.own_scaling.state.centre,
    }
    instruction = settings.prompt or next(iter(first.instructions), "move")
    first.start(instruction, execute=settings.execute).predict(observation)
