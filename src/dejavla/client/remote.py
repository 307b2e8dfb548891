"""A policy and its episodes, on the other side of a connection."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ..control import Controller, Forecast, Overlap, Profile, RealtimeController, Report
from ..control.observation import check_instruction, check_seed
from ..control.predictor import ForRobot
from ..errors import UserError
from ..schema import ActionDimension, Floats, Robot
from .link import Link
from .wire import read_key

TIMEOUT = 60
_UNSENT_BYTES = 4 << 20
_LONGEST_TIMEOUT = 86_400


def connect(
    url: str, api_key: str | None = None, *, robot: str | None = None, timeout: float = TIMEOUT
) -> "RemotePolicy":
    """The policy of the `dejavla serve` at `url`. The key is DEJAVLA_API_KEY's by default.

    `timeout` is the longest wait for one request and its reply, in seconds.
    """
    if not isinstance(url, str):
        raise UserError('The address must be text, such as "ws://localhost:8000".')
    if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT:
        raise UserError(f"timeout is {timeout!r}; it must be seconds, above 0 and up to {_LONGEST_TIMEOUT}.")
    return RemotePolicy(partial(Link, url, read_key(api_key), timeout), robot)


class RemotePolicy(ForRobot):
    """It holds no connection. Each of its controllers has one."""

    def __init__(self, open_link: Callable[[], Link], robot: str | None) -> None:
        self._open_link, self._robot_name = open_link, robot
        with closing(open_link()) as link:
            told = link.call({"type": "describe", "robot": robot})
        self.robots: tuple[str, ...] = tuple(told["robots"])
        self.instructions: tuple[str, ...] = tuple(told["instructions"])
        self.image_size: int = told["image_size"]
        self.chunk: int = told["chunk"]
        self.has_state: bool = told["has_state"]
        self.frame_stride: int = told["frame_stride"]
        self._robot = told["robot"]  # Or why there is none.

    def for_robot(self, name: str | None) -> "RemotePolicy":
        return self if name is None else RemotePolicy(self._open_link, name)

    @property
    def robot(self) -> Robot:
        if isinstance(self._robot, str):
            raise UserError(self._robot)
        return _read_robot(self._robot)

    def start(
        self,
        instruction: str,
        seed: int = 0,
        *,
        execute: int | None = None,
        realtime: bool = False,
        robot: str | None = None,
    ) -> Controller:
        """Begin an episode, as a local policy's `start` does."""
        check_instruction(instruction)
        check_seed(seed)
        link = self._open_link()
        episode = {"instruction": instruction, "seed": seed, "execute": execute}
        try:
            told = link.call({"type": "start", "robot": robot or self._robot_name, **episode})
        except BaseException:
            link.close()
            raise
        kind = RealtimeController if realtime else Controller
        return kind(_read_profile(told["profile"]), _RemotePredictor(link))


class _RemotePredictor:
    """Frames for memory travel with the next request for a chunk, so that a chunk takes one round trip."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unsent: list[Report] = []

    def remember(self, report: Report) -> None:
        self._unsent.append(report)
        if sum(picture.nbytes for each in self._unsent for picture in each.pictures.values()) > _UNSENT_BYTES:
            self._call("remember")

    def forecast(self, report: Report, noise: Floats | int, overlap: Overlap | None) -> Forecast:
        draw = {"noise" if isinstance(noise, np.ndarray) else "count": noise}
        joint = {} if overlap is None else overlap._asdict()
        told = self._call("forecast", observation=_observation(report), **draw, **joint)
        return Forecast(told["chunks"].copy(), told["limit"], told["trace"])

    def instruct(self, instruction: str) -> None:
        self._call("instruct", instruction=instruction)

    def close(self) -> None:
        self._link.close()

    def _call(self, kind: str, **fields: Any) -> dict[str, Any]:
        seen, self._unsent = [_observation(report) for report in self._unsent], []
        return self._link.call({"type": kind, "seen": seen, **fields})


def _observation(report: Report) -> dict[str, Any]:
    return {
        "images": report.pictures,
        "state": report.state,
        "step": report.step,
        "executed": report.executed,
    }


def _read_profile(told: dict[str, Any]) -> Profile:
    return Profile(**_frozen(told | {"robot": _read_robot(told["robot"])}))


def _read_robot(told: dict[str, Any]) -> Robot:
    return Robot(**_frozen(told | {"actions": [ActionDimension(**action) for action in told["actions"]]}))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    """msgpack makes every tuple a list."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
