"""From one row of LeRobot's batch to what a controller reads."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lerobot.utils.constants import OBS_STATE
from torch import Tensor

from lerobot_policy_dejavla.control.pictures import OnDemand
from lerobot_policy_dejavla.errors import UserError

_CAMERA_KEY = re.compile(r"observation\.(?:images?\.)?(.+)")


def observation_in(
    batch: Mapping[str, Any], row: int, cameras: Sequence[str], optional: bool
) -> dict[str, Any]:
    """If cameras are `optional`, some may be missing, as long as no picture is left without its camera."""
    keys = {
        match[1]: key
        for key, value in batch.items()
        if (match := _CAMERA_KEY.fullmatch(key)) and isinstance(value, Tensor) and value.ndim == 4
    }
    missing = [camera for camera in cameras if camera not in keys]
    if missing and not (optional and keys and set(keys) <= set(cameras)):
        spare = next((key for camera, key in keys.items() if camera not in cameras), "KEY")
        raise UserError(
            f"The policy needs the cameras {list(cameras)}, and LeRobot gives {list(keys.values())}. "
            f"""Map them, as in --rename_map='{{"{spare}": "observation.images.{missing[0]}"}}'."""
        )
    images = OnDemand(list(keys), lambda camera: _picture(batch[keys[camera]][row]))
    return {"images": images, "state": batch[OBS_STATE][row].numpy(force=True)}


def _picture(image: Tensor) -> np.ndarray:
    """Floats [3, H, W] from 0 to 1, back as uint8 [H, W, 3]."""
    return (255 * image).round().byte().permute(1, 2, 0).numpy(force=True)
