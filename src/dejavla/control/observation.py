"""Check what a caller hands to a controller, and copy it into arrays of known shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UserError
from ..schema import Floats, Picture, Robot
from .pictures import stretch
from .predictor import Profile


def check_instruction(instruction: Any) -> None:
    if not isinstance(instruction, str):
        raise UserError('The instruction must be text, such as "stack the cups".')


def check_seed(seed: Any) -> None:
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise UserError(f"The seed is {seed!r}; it must be a whole number from 0 to 2**64 - 1.")


def check_actions(actions: Floats) -> None:
    if not np.isfinite(actions).all():
        raise UserError(
            "The policy gave actions that are not finite: its weights are damaged. Train it again."
        )


def check_keys(observation: Any, profile: Profile) -> None:
    """Check the camera names too, without reading a picture."""
    robot = profile.robot
    if not isinstance(observation, Mapping) or "state" not in observation:
        raise UserError('An observation is a mapping such as {"images": {name: picture}, "state": state}.')
    images = observation.get("images", {})
    if not isinstance(images, Mapping):
        raise UserError(f'"images" must map each of the cameras {list(robot.cameras)} to its picture.')
    given = list(images)
    # Beside a name that it does not know, a missing camera is more likely misspelt than left out.
    if profile.cameras_optional and given and set(given) <= set(robot.cameras):
        return
    if missing := [camera for camera in robot.cameras if camera not in given]:
        raise UserError(
            f"The policy expects the cameras {list(robot.cameras)} and got {given}. "
            f'Pass each picture under its training name, as in "images": {{{missing[0]!r}: picture}}.'
        )


def read_numbers(values: Any, what: str, shape: tuple[int | None, ...]) -> Floats:
    """A finite copy of `values`. None in `shape` stands for any length."""
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    try:
        with np.errstate(over="ignore"):
            numbers = np.asarray(values, np.float32).copy()
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{what} must be numbers of shape ({wanted}).") from None
    if shape[0] is None and (numbers.size == 0 or numbers.shape == shape[1:]):  # No rows, or a single one.
        numbers = numbers.reshape(min(numbers.size, 1), *(size or 0 for size in shape[1:]))
    fits = numbers.ndim == len(shape) and all(
        size in (None, actual) for size, actual in zip(shape, numbers.shape, strict=True)
    )
    if not fits:
        raise UserError(f"{what} has shape {numbers.shape}; the policy expects ({wanted}).")
    if not np.isfinite(numbers).all():
        place = np.argwhere(~np.isfinite(numbers))[0].tolist()
        raise UserError(f"{what} holds NaN or infinity at {place}; the policy expects finite numbers.")
    return numbers


def read_state(state: Any, robot: Robot) -> Floats:
    """[S], from numbers in the training order or from a mapping by name."""
    if isinstance(state, Mapping):
        if not all(name in state for name in robot.state_names):
            raise UserError(
                f"The policy expects the state names {list(robot.state_names)}, not {list(state)}."
            )
        state = [state[name] for name in robot.state_names]
    return read_numbers(state, "The state", (robot.state_dim,))


def read_picture(images: Mapping[str, Any], camera: str) -> Picture:
    picture = np.asarray(images[camera])
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3 or not picture.size:
        raise UserError(
            f"The picture from {camera!r} is {picture.dtype} of shape {picture.shape}; "
            "the policy expects uint8 of shape (height, width, 3), in RGB order."
        )
    return picture


def read_pictures(images: Mapping[str, Any], profile: Profile) -> dict[str, Picture]:
    """Copies, in the order of training. Stretching is done here, so that they travel small."""
    pictures = {}
    for camera in filter(set(images).__contains__, profile.robot.cameras):
        picture = read_picture(images, camera)
        pictures[camera] = (
            stretch(picture, profile.image_size) if profile.framing == "stretch" else picture.copy()
        )
    return pictures
