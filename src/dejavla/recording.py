"""Trials on a real robot, recorded as a LeRobot folder with the outcome that the user gives each.

Axes: S state width, A action width.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from filelock import FileLock, Timeout

from dejavla.control import Controller
from dejavla.control.observation import check_keys, read_numbers, read_picture, read_state
from dejavla.control.pictures import stretch
from dejavla.data.lerobot.appender import OUTCOMES, NextEpisode
from dejavla.data.previews import browser_video
from dejavla.errors import UserError
from dejavla.files import replacing, write_json
from dejavla.schema import Floats, Observation, Picture, Recording

if TYPE_CHECKING:
    from dejavla.client import RemotePolicy
    from dejavla.policy import Policy

_BACKLOG = 256  # Steps whose pictures may wait for the encoders. Beyond that `step` waits, and loses none.
_PREVIEW_SIZE, _PREVIEW_FPS = 128, 5


def record(policy: "Policy | RemotePolicy", folder: str | Path, instruction: str, **options: Any) -> "Trial":
    """Begin an episode as `policy.start` does, and add it to the LeRobot folder when it ends.

    `dejavla report RUN` shows the folders in RUN/trials.
    """
    return Trial(policy.start(instruction, **options), Path(folder).expanduser(), instruction)


class Trial:
    """A controller that keeps what it sees and does. Use it in a `with` block, or call `finish`."""

    def __init__(self, controller: Controller, folder: Path, instruction: str) -> None:
        self.controller, self._folder, self._instruction = controller, folder, instruction
        self._robot = controller.profile.robot
        with ExitStack() as held:
            held.enter_context(controller)
            _take(folder, held)
            self._episode = NextEpisode(folder, self._robot)
            self._held: ExitStack | None = held.pop_all()
        self._workers = {camera: ThreadPoolExecutor(1, "dejavla-video") for camera in self._robot.cameras}
        self._encoding: deque[Future[None]] = deque()
        self._states: list[Floats] = []
        self._actions: list[Floats] = []
        self._notes: list[dict[str, Any]] = []
        self._preview: dict[str, list[Picture]] = {camera: [] for camera in self._robot.cameras}
        self._preview_stride = max(round(self._robot.fps / _PREVIEW_FPS), 1)

    def step(self, observation: Observation) -> Floats:
        """The controller's action [A]. It reads every camera at every step."""
        if self._held is None:
            raise UserError("This trial has ended. Call dejavla.record for the next.")
        check_keys(observation, self.controller.profile)
        step, state = len(self._actions), read_state(observation["state"], self._robot)
        pictures = {camera: self._read(observation, camera) for camera in self._robot.cameras}
        told: Any = {**observation, "images": pictures}
        earlier_trace = self.controller.trace
        action = self.controller.step(told)
        if step and "executed" in observation:
            ran = read_numbers(observation["executed"], '"executed"', (None, self._robot.action_dim))
            self._actions[-1] = ran[-1] if len(ran) else self._actions[-1]
        if self.controller.trace is not earlier_trace:
            self._notes.append(self.controller.trace | {"step": step})
        self._states.append(state)
        self._actions.append(action.copy())
        for camera, picture in pictures.items():
            self._episode.shapes[camera] = picture.shape
            self._encoding.append(self._workers[camera].submit(self._encode, camera, picture, step))
        while self._encoding and (self._encoding[0].done() or len(self._encoding) > _BACKLOG * len(pictures)):
            self._encoding.popleft().result()
        return action

    def finish(self, success: bool | None, note: str = "") -> None:
        """Save the episode. `note` tells why it failed. With None it is shown, but not scored."""
        if not isinstance(success, bool | np.bool_ | None) or not isinstance(note, str):
            raise UserError("The outcome is True, False or None, and the note is text. Call finish again.")
        if self._held is None:
            raise UserError(
                f"This trial has been saved already. Its outcome is in {self._folder / OUTCOMES}."
            )
        with self._held:
            self._held = None
            with ExitStack() as videos:
                for camera, worker in self._workers.items():
                    videos.enter_context(closing(self._episode.encoders[camera]))
                    videos.callback(worker.shutdown)
                for job in self._encoding:
                    job.result()
            if self._actions:
                self._save(None if success is None else bool(success), note)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            self.finish(None)

    def _read(self, observation: Observation, camera: str) -> Picture:
        if camera not in list(observation.get("images", {})):
            raise UserError(
                f"A recorded trial needs every camera, and {camera!r} is missing. Pass its picture."
            )
        picture = read_picture(observation["images"], camera).copy()
        if picture.shape != (shape := self._episode.shapes.get(camera, picture.shape)):
            raise UserError(
                f"The picture from {camera!r} has shape {picture.shape}, and {self._folder} holds {shape}. "
                "Keep to one size, or choose another folder."
            )
        return picture

    def _encode(self, camera: str, picture: Picture, step: int) -> None:
        self._episode.encoders[camera].write(self._episode.index, picture, step)
        if step % self._preview_stride == 0:
            self._preview[camera].append(stretch(picture, _PREVIEW_SIZE))

    def _save(self, success: bool | None, note: str) -> None:
        index, fps = self._episode.index, self._robot.fps
        numbers: dict[str, Any] = {"states": np.stack(self._states), "actions": np.stack(self._actions)}
        self._episode.commit(
            Recording(index=index, instruction=self._instruction, pictures={}, **numbers), bool(success)
        )
        outcome = self._folder / OUTCOMES / f"{index:06d}.json"
        facts = {"episode": index, "instruction": self._instruction, "success": success, "note": note}
        date = datetime.now(UTC).isoformat(timespec="seconds")
        write_json(
            outcome,
            facts
            | {"date": date, "steps": len(self._actions), "seconds_per_step": 1 / fps, "trace": self._notes},
        )
        if frames := [np.hstack(side_by_side) for side_by_side in zip(*self._preview.values(), strict=True)]:
            with replacing(outcome.with_suffix(".mp4")) as draft:
                draft.write_bytes(browser_video(frames, fps / self._preview_stride))


def _take(folder: Path, held: ExitStack) -> None:
    if folder.exists() and not (folder / OUTCOMES).is_dir() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} holds something other than trials. Choose a new or empty folder.")
    try:
        (folder / OUTCOMES).mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder / OUTCOMES / ".lock", timeout=0, thread_local=False))
    except Timeout:
        raise UserError(f"Another trial is being recorded in {folder}. Finish it first.") from None
    except OSError as error:
        raise UserError(f"Cannot record in {folder} ({error.strerror}). Choose another folder.") from None
