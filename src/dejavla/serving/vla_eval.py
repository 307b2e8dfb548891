"""vla-eval's protocol: episodes are announced, and every step's observation gets one action."""

import time
from importlib.metadata import version
from typing import Any, NoReturn

import numpy as np

from dejavla.client.wire import pack, revive
from dejavla.control import Controller
from dejavla.control.holding import can_hold_still, hold_still
from dejavla.control.observation import read_state
from dejavla.control.pictures import OnDemand
from dejavla.errors import UserError
from dejavla.schema import Floats
from dejavla.serving.session import Session

PROTOCOL_VERSION = 1
_UNANSWERED = ("episode_start", "episode_end")
_STATE_KEYS = ("states", "joint_state", "state")
_FILMS = {"agentview": "video_history", "wrist": "wrist_video_history"}  # RoboMME's.

# What an adapter must be asked for, by a part of its name. It warns of a parameter that it does not take.
_EVERYTHING = ("send_wrist_image", "send_state", "quat_no_antipodal")
_PARAMETERS = {
    "libero": _EVERYTHING,
    "calvin": _EVERYTHING[:2],
    "robomme": _EVERYTHING[:2],
    "simpler": ("send_state",),
    "robotwin": (),
    "vlabench": (),
}


class VlaEvalSession(Session):
    _is_announced = False  # Whether the next observation is the first of an episode.
    _is_live = False
    _fault: str | None = None  # Of an announcement, which gets no reply of its own.
    _state: Any = None

    def reply(self, message: dict[Any, Any]) -> bytes | None:
        kind, payload = message.get("type"), message.get("payload")
        if kind in _UNANSWERED:
            self._forget(None)
        if not isinstance(payload, dict) or kind not in ("hello", "observation", *_UNANSWERED):
            raise UserError(
                'A message has a map as its "payload", and one of the types hello, episode_start, '
                f"observation and episode_end. This one's type is {kind!r}, and its keys are {list(message)}."
            )
        if kind == "hello":
            return _envelope("hello", self._hello(payload), message)
        if kind == "observation":
            return _envelope("action", {"actions": self._act(revive(payload))}, message)
        if kind == "episode_start":
            self._is_announced, self._is_live = True, payload.get("mode") == "live"
        return None

    def refusal(self, text: str, heading: dict[Any, Any]) -> bytes | None:
        if heading.get("type") in _UNANSWERED:  # A reply would pass for the next observation's.
            self._forget(text)
            return None
        return _envelope("error", {"error": text}, heading)

    def _forget(self, fault: str | None) -> None:
        self.end()
        self._is_announced = self._is_live = False
        self._fault, self._state = fault, None

    def _hello(self, payload: dict[Any, Any]) -> dict[str, Any]:
        if payload.get("protocol_version", PROTOCOL_VERSION) != PROTOCOL_VERSION:
            raise UserError(
                f"This server speaks version {PROTOCOL_VERSION} of the protocol. Use vla-eval 0.8."
            )
        benchmark = str(payload.get("benchmark")).lower()
        wanted = next((names for part, names in _PARAMETERS.items() if part in benchmark), _EVERYTHING)
        return {
            "harness_version": f"dejavla {version('dejavla')}",
            "protocol_version": PROTOCOL_VERSION,
            "model_server": "dejavla",
            "capabilities": {},
            "observation_params": dict.fromkeys(wanted, True),
        }

    def _act(self, sent: Any) -> Floats:
        if self._fault is not None:
            raise UserError(self._fault)
        if not isinstance(sent, dict):
            raise UserError('An observation is a map with "images", "states" and "task_description".')
        if self.controller is None:
            self.choose(None)
        # RoboTwin can leave out all but the instruction, on steps that it does not render.
        is_bare = "images" not in sent and self._state is not None
        state = self._state if is_bare and sent.keys().isdisjoint(_STATE_KEYS) else self._read_state(sent)
        images = (
            OnDemand(self.policy.cameras, self._not_rendered)
            if is_bare
            else self.pictures(sent.get("images", {}))
        )
        observation: Any = {"images": images, "state": state}
        if self.controller is not None:
            self.follow(self.controller, sent.get("task_description"))
            action = self.controller.step(observation)
        else:
            action = self._first_action(sent, observation)
        self._is_announced, self._state = False, state
        return action

    def _read_state(self, sent: dict[Any, Any]) -> Floats:
        key = next((key for key in _STATE_KEYS if key in sent), None)
        if key is None and self.policy.state_dim:
            raise UserError(
                f"The policy needs a state of {self.policy.state_dim} numbers, and the observation has only "
                f'{list(sent)}. Have the benchmark send "states", as with its parameter send_state.'
            )
        return read_state([] if key is None else sent[key], self.policy.robot)

    def _first_action(self, sent: dict[Any, Any], observation: Any) -> Floats:
        if not self._is_announced and self.policy.has_state:
            raise UserError(
                "No episode has begun on this connection, and this policy remembers. If the connection was "
                "lost or the server failed, the episode's memory is gone. Send episode_start."
            )
        seed = self.options.get("seed", "0")
        has_film = _FILMS["agentview"] in sent and bool(self.policy.profile().strides)
        controller = self.begin(
            sent.get("task_description"),
            int(seed) if seed.isdecimal() and len(seed) <= 20 else seed,
            # In live mode observations do not wait for their replies, so they would pile up behind a chunk.
            realtime=self._is_live and not has_film and can_hold_still(self.policy.robot),
        )
        try:
            later = self._watch(controller, sent, observation["state"]) if has_film else {}
            return controller.step(observation | later)
        except UserError:
            self.end()
            raise

    def _watch(self, controller: Controller, sent: dict[Any, Any], state: Floats) -> dict[str, Any]:
        """Show memory the film before the first action, as steps of standing still. Gives the next's time."""
        films = {camera: sent[key] for camera, key in _FILMS.items() if key in sent}
        if not all(isinstance(film, list) for film in films.values()) or len({*map(len, films.values())}) > 1:
            raise UserError(f"{' and '.join(_FILMS.values())} must be equally long lists of pictures.")
        scaling = self.policy.own_scaling
        resting = np.where(scaling.anchors >= 0, state[scaling.anchors], scaling.action.centre)
        still = hold_still(self.policy.robot, resting)[None]
        for step, pictures in enumerate(zip(*films.values(), strict=True)):
            images = self.pictures(dict(zip(films, pictures, strict=True)))
            controller.observe({"images": images, "state": state, "step": step, "executed": still[:step]})
        steps = len(films["agentview"])
        return {"step": steps, "executed": still[:steps]}

    def _not_rendered(self, camera: str) -> NoReturn:
        raise UserError("The policy needs this step's pictures, and none came. Set render_every to 1.")


def _envelope(kind: str, payload: dict[str, Any], request: dict[Any, Any]) -> bytes:
    seq = request.get("seq")
    message = {
        "type": kind,
        "payload": payload,
        "seq": seq if type(seq) is int else 0,
        "timestamp": time.time(),
    }
    return pack(message, text_keys=True)
