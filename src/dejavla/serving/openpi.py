"""openpi's protocol: an observation in, a chunk out, and no word about episodes.

Axes: H chunk length, A action width.
"""

import time
from contextlib import suppress
from typing import Any, cast

import numpy as np

from dejavla.client.wire import pack, revive
from dejavla.control import Controller
from dejavla.control.observation import check_seed, read_numbers
from dejavla.errors import UserError
from dejavla.schema import Observation
from dejavla.serving.session import Session, timing

_PREFIX = "observation/"
_DROID_STATE = ("observation/joint_position", "observation/gripper_position")
_DROID_ROWS = 10  # Its client insists on so many.
_LISTED = 100


class OpenPiSession(Session):
    _seed, _robot = 0, None  # As the running episode's first request gave them.

    def greeting(self) -> bytes:
        told = {name: getattr(self.policy, name) for name in ("robots", "chunk", "has_state", "frame_stride")}
        with suppress(UserError):  # Of several robots, none may have been chosen yet.
            self.choose(None)
            told |= {
                name: getattr(self.policy, name) for name in ("cameras", "state_dim", "action_dim", "fps")
            }
        return pack(told | {"instructions": self.policy.instructions[:_LISTED]})

    def reply(self, message: dict[Any, Any]) -> bytes:
        began = time.perf_counter()
        if message.get("type") == "hello":
            raise UserError(
                "This path speaks openpi's protocol. For vla-eval, end the address with /vla-eval."
            )
        sent = revive(message)
        if not isinstance(sent, dict):
            raise UserError('Send a map such as {"images": {name: picture}, "state": state, "prompt": text}.')
        controller = self._controller_for(sent)
        observation = {"images": self.pictures(_images(sent), padded=True), "state": _state(sent)}
        if self.policy.has_state:
            observation |= timing(sent)
        asked = time.perf_counter()
        actions = controller.predict(cast(Observation, observation))
        answered = time.perf_counter()
        if _DROID_STATE[0] in sent:
            actions = actions[:_DROID_ROWS]
        return pack(
            {
                "actions": actions,
                "execute": min(controller.remaining, len(actions)),
                "policy_timing": {"infer_ms": 1000 * (answered - asked)},
                "server_timing": {"infer_ms": 1000 * (answered - began)},
            }
        )

    def refusal(self, text: str, heading: dict[Any, Any]) -> str:
        if heading.get("step") == 0:
            self.end()  # The last episode is over all the same.
        return text

    def _controller_for(self, sent: dict[Any, Any]) -> Controller:
        step, seed, remembers = sent.get("step"), sent.get("seed", self._seed), self.policy.has_state
        if step is None and remembers:
            raise UserError(
                "This policy remembers, so it must be told when an episode begins. Add this line before "
                'client.infer(observation):\n    observation["step"] = step  # Of this episode\n'
                f"Step 0 starts a new episode.{self._cadence()}"
            )
        if step is not None and (type(step) is not int or step < 0):
            raise UserError(f'"step" is {step!r}; it must be a whole number, from 0 in each episode.')
        check_seed(seed)
        robot = sent.get("robot", self._robot)
        is_other = self.controller is None or seed != self._seed or str(robot) != str(self._robot)
        if step == 0 or (is_other and not remembers):
            self.choose(robot)
            self._seed, self._robot = sent.get("seed", 0), robot
            return self.begin(sent.get("prompt"), self._seed)
        if self.controller is None:
            raise UserError(
                f'"step" is {step}, but no episode has begun on this connection. Send step 0 first.'
            )
        self.follow(self.controller, sent.get("prompt"))
        return self.controller

    def _cadence(self) -> str:
        if not any(method.frame_stride for method in self.policy.model.methods):
            return ""
        return f" Memory reads pictures, so call at every multiple of {self.policy.frame_stride} steps."


def _images(sent: dict[Any, Any]) -> Any:
    """Under "images", or each under a key of its own, as the LIBERO and DROID clients have them."""
    if "images" in sent:
        return sent["images"]
    flat = (key for key in sent if isinstance(key, str) and key.startswith(_PREFIX))
    return {key.removeprefix(_PREFIX): sent[key] for key in flat if getattr(sent[key], "ndim", 0) > 1}


def _state(sent: dict[Any, Any]) -> Any:
    for key in ("state", "observation/state"):
        if key in sent:
            return sent[key]
    if all(key in sent for key in _DROID_STATE):
        joints, gripper = (sent[key] for key in _DROID_STATE)
        gripper = [gripper] if isinstance(gripper, float) else gripper
        return np.concatenate([read_numbers(part, "The state", (None,)) for part in (joints, gripper)])
    raise UserError(
        f'The observation has no "state", only {list(sent)}. Send the robot\'s state under that key.'
    )
