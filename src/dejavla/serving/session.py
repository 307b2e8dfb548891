"""What the three protocols share: one connection's episode, and how what it sends becomes an observation."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from dejavla.client.wire import skim, unpack
from dejavla.console import say
from dejavla.control import Controller
from dejavla.control.pictures import OnDemand
from dejavla.errors import UserError
from dejavla.policy import Policy
from dejavla.schema import Picture
from dejavla.serving.cameras import match_cameras
from dejavla.serving.pictures import read_picture, without_padding
from dejavla.serving.settings import ServeSettings

Frame = bytes | str

LONGEST_INSTRUCTION = 2000
MOST_EXECUTED = 8192
_LONGEST_ERROR = 2000
_say_once = lru_cache(maxsize=256)(say)


class Session(ABC):
    """Its methods are called one at a time, off the event loop."""

    def __init__(self, policy: Policy, settings: ServeSettings, options: Mapping[str, str]) -> None:
        """`options` are those in the connection's address."""
        self._served, self.settings, self.options = policy, settings, options
        self.policy = policy  # For the robot of the running episode.
        self.controller: Controller | None = None
        self._instruction = ""

    def greeting(self) -> Frame | None:
        return None

    def answer(self, frame: Frame) -> Frame | None:
        """Never raises: the connection outlives any message."""
        try:
            return self.reply(unpack(frame))
        except UserError as error:
            text = str(error)
        except Exception as error:
            say(traceback.format_exc())
            self.end()  # Its memory cannot be trusted.
            text = f"The server failed ({type(error).__name__}), which ends the episode. Its log tells more."
        if len(text) > _LONGEST_ERROR:  # It quotes the client.
            text = f"{text[: _LONGEST_ERROR // 2]} ... {text[-_LONGEST_ERROR // 2 :]}"
        return self.refusal(text, skim(frame))

    @abstractmethod
    def reply(self, message: dict[Any, Any]) -> Frame | None:
        """Given plain values, from `unpack`."""

    def refusal(self, text: str, heading: dict[Any, Any]) -> Frame | None:
        """`heading` is what `skim` could read of the message."""
        return text

    def choose(self, robot: Any) -> None:
        """End the episode, and take this robot for the next: else the address's, else the server's."""
        self.end()
        name = self.options.get("robot") if robot is None else robot
        if not isinstance(name, str | None):
            raise UserError(f'"robot" must be one of the names {list(self._served.robots)}.')
        self.policy = self._served.for_robot(name)

    def begin(self, instruction: Any, seed: Any, execute: Any = None, realtime: bool = False) -> Controller:
        self.end()
        if instruction is None:
            instruction = self._default_instruction()
        self._instruction = _read_instruction(instruction)
        execute = self.settings.execute if execute is None else execute
        self.controller = self.policy.start(self._instruction, seed, execute=execute, realtime=realtime)
        return self.controller

    def follow(self, controller: Controller, instruction: Any) -> None:
        """Keep to the instruction that the client now sends, if it sends one."""
        if instruction is not None and (text := _read_instruction(instruction)) != self._instruction:
            controller.instruct(text)
            self._instruction = text

    def end(self) -> None:
        if self.controller is not None:
            self.controller.close()
        self.controller = None

    def pictures(self, sent: Any, *, padded: bool = False) -> OnDemand:
        """A stock client's pictures, under the policy's names. With `padded`, they may have black bars."""
        cameras = self.policy.cameras
        if not isinstance(sent, dict):
            raise UserError(f'"images" must map each of the cameras {list(cameras)} to its picture.')
        names = match_cameras(cameras, sent, self.settings.cameras, self.policy.profile().cameras_optional)
        shapes = self.policy.member.recorded_shapes if padded else {}
        for camera, name in names.items():
            if name != self.settings.cameras.get(camera, camera):
                _say_once(f"Taking {name!r} for the policy's camera {camera!r}. --cameras overrides that.")

        def read(camera: str) -> Picture:
            picture = read_picture(sent[names[camera]], names[camera])
            return without_padding(picture, shapes[camera]) if camera in shapes else picture

        return OnDemand(list(names), read)

    def _default_instruction(self) -> str:
        known = self.policy.instructions
        if self.settings.prompt is None and len(known) != 1:
            raise UserError(
                f"No instruction came with the observation. Send one, such as {list(known[:3])}, or start "
                "the server with --prompt."
            )
        return known[0] if self.settings.prompt is None else self.settings.prompt


def timing(sent: Mapping[Any, Any]) -> dict[str, Any]:
    """The step and the executed actions, where the client gives them."""
    executed = sent.get("executed")
    if isinstance(executed, np.ndarray) and len(executed) > MOST_EXECUTED:
        raise UserError(f'"executed" may hold {MOST_EXECUTED} actions. Call the server more often.')
    return {key: sent[key] for key in ("step", "executed") if key in sent}


def _read_instruction(sent: Any) -> str:
    text = sent.decode(errors="replace") if isinstance(sent, bytes) else sent
    if not isinstance(text, str) or len(text) > LONGEST_INSTRUCTION:
        raise UserError(f"The instruction must be text of at most {LONGEST_INSTRUCTION} characters.")
    return text
