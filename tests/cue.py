"""The cue task, which needs memory: a dot shows early and goes out, and later the hand must go where it was.

The hand is locked until a lamp lights, so it can leave itself no note. There is one camera, and no gripper.
"""

from pathlib import Path

import numpy as np
from synthetic import DOT_ROBOT, DOT_SPEED, dot_picture

from dejavla.data import write_dataset
from dejavla.policy import Controller
from dejavla.schema import Picture, Recording, Segment

INSTRUCTION = "go to where the dot was"
GOALS = {"left": np.array([-0.6, 0.4]), "right": np.array([0.6, 0.4])}
CUE_STEPS = range(3, 11)  # Neither the first frame nor the last of the wait shows it.
FREED_AT, LENGTH = 16, 30
_NOWHERE = np.array([9.0, 9.0])


def cue_picture(hand: np.ndarray, side: str, step: int) -> Picture:
    picture = dot_picture(hand, GOALS[side] if step in CUE_STEPS else _NOWHERE)
    picture[:4, : 2 * min(step, FREED_AT), 2] = 255  # The lamp is a bar that fills up.
    return picture


def _start(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform((-0.1, -0.6), (0.1, -0.4))


def cue_recording(index: int, labelled: bool = False) -> Recording:
    side, hand = list(GOALS)[index % 2], _start(index)
    states, actions = [], []
    for step in range(LENGTH):
        way = (GOALS[side] - hand) * (step >= FREED_AT)
        states.append(hand)
        actions.append(way * DOT_SPEED / max(np.linalg.norm(way), DOT_SPEED))
        hand = hand + actions[-1]
    return Recording(
        index=index,
        instruction=INSTRUCTION,
        states=np.array(states, np.float32),
        actions=np.array(actions, np.float32),
        pictures={"top": np.stack([cue_picture(state, side, step) for step, state in enumerate(states)])},
        segments=(Segment(0, FREED_AT, "watch"), Segment(FREED_AT, LENGTH, "go back")) if labelled else (),
    )


def write_cue_dataset(folder: Path, episodes: int = 16, labelled: bool = False) -> Path:
    write_dataset(folder, (cue_recording(index, labelled) for index in range(episodes)), DOT_ROBOT)
    return folder


def play_cue(controller: Controller, side: str, seed: int, steps: int = 48) -> str | None:
    """The first goal that the hand reaches, from a start that no demonstration has."""
    hand = _start(1000 + seed)
    for step in range(steps):
        action = controller.step({"images": {"top": cue_picture(hand, side, step)}, "state": hand})
        hand = hand + action * (step >= FREED_AT)
        for name, goal in GOALS.items():
            if np.linalg.norm(goal - hand) < 0.25:
                return name
    return None
