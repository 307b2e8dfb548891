"""The protocol of `dejavla.connect`: the calls of a `Predictor`, each checked again by a controller here."""

from dataclasses import asdict
from functools import partial
from typing import Any, cast

from dejavla.client.wire import NATIVE_VERSION, pack, revive
from dejavla.control import Controller, Overlap
from dejavla.control.observation import check_keys, read_numbers
from dejavla.control.pictures import OnDemand
from dejavla.errors import UserError
from dejavla.schema import Observation, Picture
from dejavla.serving.pictures import read_picture
from dejavla.serving.session import Session, timing

MOST_SAMPLES = 64
_LISTED = 4096
_CALLS = ("describe", "start", "remember", "instruct", "forecast")


class NativeSession(Session):
    def greeting(self) -> bytes:
        return pack({"dejavla": NATIVE_VERSION})

    def reply(self, message: dict[Any, Any]) -> bytes:
        kind, sent = message.get("type"), {key: revive(value, repr(key)) for key, value in message.items()}
        if kind not in _CALLS or not isinstance(seen := sent.get("seen", []), list):
            raise UserError(
                f"This path is for dejavla.connect, whose messages have one of the types {_CALLS}."
            )
        if kind in ("describe", "start"):
            self.choose(sent.get("robot"))
        if kind == "describe":
            return pack(self._describe())
        if kind == "start":
            started = self.begin(sent.get("instruction"), sent.get("seed", 0), sent.get("execute"))
            return pack({"profile": asdict(started.profile)})
        if (controller := self.controller) is None:
            raise UserError("No episode runs on this connection. Call policy.start.")
        for observation in seen:
            controller.observe(_observation(controller, observation))
        if kind == "instruct":
            self.follow(controller, sent.get("instruction"))
        return pack(self._forecast(controller, sent) if kind == "forecast" else {})

    def _describe(self) -> dict[str, Any]:
        policy = self.policy
        shared = ("robots", "image_size", "chunk", "has_state", "frame_stride")
        told = {name: getattr(policy, name) for name in shared} | {
            "instructions": policy.instructions[:_LISTED]
        }
        try:
            return told | {"robot": asdict(policy.robot)}
        except UserError as error:  # It has several, and none has been chosen.
            return told | {"robot": str(error)}

    def _forecast(self, controller: Controller, sent: dict[Any, Any]) -> dict[str, Any]:
        observation = _observation(controller, sent.get("observation"))
        count, overlap = sent.get("count", 1), None
        if type(count) is not int or count > MOST_SAMPLES:
            controller.observe(observation)  # The client's clock has gone on to this step.
            raise UserError(f"count is {count!r}; a server draws at most {MOST_SAMPLES} chunks at once.")
        if "queued" in sent:
            queued = read_numbers(sent["queued"], '"queued"', (None, self.policy.action_dim))
            delay = sent.get("delay")
            if not 1 <= len(queued) <= self.policy.chunk or type(delay) is not int or delay < 0:
                raise UserError(
                    f'Send 1 to {self.policy.chunk} "queued" actions, and a "delay" in whole steps.'
                )
            overlap = Overlap(queued, delay)
        return controller.forecast(
            observation, noise=sent.get("noise"), count=count, overlap=overlap
        )._asdict()


def _observation(controller: Controller, sent: Any) -> Observation:
    check_keys(sent, controller.profile)
    images = OnDemand(list(given := sent.get("images", {})), partial(_picture, given))
    return cast(Observation, {"images": images, "state": sent["state"], **timing(sent)})


def _picture(images: dict[str, Any], camera: str) -> Picture:
    return read_picture(images[camera], camera)
