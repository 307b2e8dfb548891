"""Small seeded episodes and datasets for tests."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dejavla.data import write_dataset
from dejavla.schema import ActionDimension, Episode, Picture, Recording, Robot, Segment


def random_recording(
    index: int = 0,
    length: int = 12,
    *,
    cameras: Sequence[str] = ("top",),
    shape: tuple[int, int] = (16, 16),
    state_dim: int = 3,
    action_dim: int = 2,
    instruction: str = "move the block",
    segments: tuple[Segment, ...] = (),
) -> Recording:
    """Noise, seeded by `index`, in which every row and every picture differs from every other."""
    random = np.random.default_rng(index)
    return Recording(
        index=index,
        instruction=instruction,
        states=random.standard_normal((length, state_dim), np.float32),
        actions=random.standard_normal((length, action_dim), np.float32),
        pictures={camera: random.integers(0, 256, (length, *shape, 3), np.uint8) for camera in cameras},
        segments=segments,
    )


def robot_for(episode: Episode, fps: float = 10) -> Robot:
    """A robot with the episode's cameras and widths, whose actions are all deltas."""
    return Robot(
        cameras=episode.cameras,
        state_names=tuple(f"s{dimension}" for dimension in range(episode.states.shape[1])),
        actions=tuple(ActionDimension(f"a{number}", "delta") for number in range(episode.actions.shape[1])),
        fps=fps,
    )


# The dot task: a hand in the square from -1 to 1 must reach a dot that only the picture shows.
DOT_ROBOT = Robot(
    cameras=("top",),
    state_names=("x", "y"),
    actions=(ActionDimension("dx", "delta"), ActionDimension("dy", "delta")),
    fps=10,
)
DOT_INSTRUCTION = "reach the red dot"
DOT_SPEED = 0.1  # The longest step.


def dot_picture(hand: np.ndarray, dot: np.ndarray, size: int = 32) -> Picture:
    """The dot in red and the hand in green, as soft blobs that show positions finer than a pixel."""
    x, y = np.meshgrid(np.linspace(-1, 1, size), np.linspace(-1, 1, size))
    blobs = [np.exp(-((x - point[0]) ** 2 + (y - point[1]) ** 2) / 0.02) for point in (dot, hand)]
    return (255 * np.stack([*blobs, np.zeros_like(x)], axis=-1)).astype(np.uint8)


def dot_recording(index: int, length: int = 24, size: int = 32) -> Recording:
    """An expert heads straight for the dot and stays on it."""
    hand, dot = np.random.default_rng(index).uniform(-0.8, 0.8, (2, 2))
    states, actions = [], []
    for _ in range(length):
        states.append(hand)
        actions.append((dot - hand) * DOT_SPEED / max(np.linalg.norm(dot - hand), DOT_SPEED))
        hand = hand + actions[-1]
    return Recording(
        index=index,
        instruction=DOT_INSTRUCTION,
        states=np.array(states, np.float32),
        actions=np.array(actions, np.float32),
        pictures={"top": np.stack([dot_picture(state, dot, size) for state in states])},
    )


def write_dot_dataset(folder: Path, episodes: int = 20, length: int = 24, size: int = 32) -> Path:
    write_dataset(folder, (dot_recording(index, length, size) for index in range(episodes)), DOT_ROBOT)
    return folder
