"""What `peer/save_with_lerobot.py` records beside a checkpoint."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np


def recorded_cases(path: Path) -> Iterator[tuple[dict, dict]]:
    """Each observation, with the task, noise, tokens and actions that LeRobot had for it."""
    cases: dict[str, dict] = {}
    for key, value in np.load(path).items():
        number, name = key.split("/")
        cases.setdefault(number, {})[name] = value
    for case in cases.values():
        images = {name: value for name, value in case.items() if value.dtype == np.uint8}
        yield {"images": images, "state": case["state"]}, case
