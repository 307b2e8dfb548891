"""Three robots that differ in everything, and video of none of them."""

from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from small import ARM, SIZE, TASKS, labelled_episodes, write_arm_dataset
from synthetic import random_recording

from dejavla.schema import ActionDimension, Recording, Robot, Segment

# Its numbers are in the hundreds, and it has one camera.
CART = Robot(
    cameras=("front",),
    state_names=("x", "y"),
    actions=(ActionDimension("to_x", "absolute", anchor=0), ActionDimension("to_y", "absolute", anchor=1)),
    fps=30,
)
HAND = Robot(
    cameras=("hand", "side"),
    state_names=tuple("abcde"),
    actions=tuple(ActionDimension(f"d{n}", "delta") for n in range(6)),
    fps=5,
)
ROBOTS = {"arm": ARM, "cart": CART, "hand": HAND}


def episodes_of(name: str) -> list[Recording]:
    if name == "arm":
        return labelled_episodes()
    robot, first, unit = {"cart": (CART, 300, 50), "hand": (HAND, 400, 0.01)}[name]
    sizes = {"shape": (SIZE, SIZE), "state_dim": robot.state_dim, "action_dim": robot.action_dim}
    episodes = [random_recording(first + n, 12 + n, cameras=robot.cameras, **sizes) for n in range(4)]
    return [
        replace(
            each,
            instruction=TASKS[0],
            states=unit * (each.states + 10),
            actions=unit * (each.actions + 10),
            segments=(Segment(0, 6, "reach out"), Segment(6, len(each), "go home")),
        )
        for each in episodes
    ]


def write_robots(folder: Path) -> list[Path]:
    return [write_arm_dataset(folder / name, episodes_of(name), robot) for name, robot in ROBOTS.items()]


def write_videos(folder: Path, captions=(TASKS[0], TASKS[1], ""), fps=20) -> Path:
    """Frame t of each is the grey level 8 t."""
    folder.mkdir()
    for number, caption in enumerate(captions):
        if caption:
            (folder / f"{number}.txt").write_text(caption)
        with av.open(folder / f"{number}.mp4", "w") as file:
            stream = file.add_stream("libx264rgb", fps, options={"crf": "0", "preset": "ultrafast"})
            stream.height, stream.width, stream.pix_fmt = 24, 48, "rgb24"
            for step in range(24 + number):
                picture = np.full((24, 48, 3), 8 * step, np.uint8)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
            file.mux(stream.encode())
    return folder
