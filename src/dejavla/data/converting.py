"""Rewriting a dataset of any format as LeRobot v3.0."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dejavla.console import progress_bar, say
from dejavla.data.doctor import require_sound
from dejavla.data.editing import trimmed
from dejavla.data.lerobot.writer import write_dataset
from dejavla.data.opening import open_selected
from dejavla.data.pictures import rescale
from dejavla.data.selection import Selection
from dejavla.errors import UserError
from dejavla.schema import Episode, Picture

MAX_IMAGE_SIZE = 4096


def convert(
    source: str | Path,
    out: str | Path,
    *,
    image_size: int | None = None,
    overwrite: bool = False,
    **selection: Any,
) -> Path:
    """Write what `selection` takes from a dataset to the folder `out`, and return that.

    `image_size` is the shorter side of each camera's pictures. By default they keep their size.
    """
    if image_size is not None and not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"--image-size is {image_size}. Give 16 to {MAX_IMAGE_SIZE} pixels.")
    folder, origin = Path(out).expanduser(), Path(source).expanduser().resolve()
    inside_output = any(origin.is_relative_to(folder.resolve() / part) for part in ("meta", "data", "videos"))
    if folder.resolve().is_relative_to(origin) or inside_output:
        raise UserError(
            f"Writing {out} would change {source}, which is being read. Choose a folder outside it."
        )
    chosen = Selection.parse(selection)
    dataset = open_selected(source, chosen.changed(trim_idle=False), [source])
    if not dataset.action_names:
        raise UserError(f"{source} has no actions, which LeRobot's format needs. Train on it as it is.")
    robot = require_sound(dataset)
    if chosen.trim_idle:
        dataset = trimmed(dataset)
    shapes = {it: _shape(dataset[0].frame(it, 0), image_size) for it in robot.cameras} if image_size else {}
    with progress_bar() as bar:
        episodes = (
            _Rescaled(it, shapes) if shapes else it for it in bar.track(dataset, description="Converting")
        )
        write_dataset(folder, episodes, robot, overwrite=overwrite)
    say(f"Wrote {len(dataset):,} episodes of {sum(map(len, dataset)):,} frames to {out}.")
    return folder


def _shape(picture: Picture, size: int) -> tuple[int, int]:
    height, width = picture.shape[:2]
    return round(height * size / min(height, width)), round(width * size / min(height, width))


class _Rescaled(Episode):
    def __init__(self, episode: Episode, shapes: Mapping[str, tuple[int, int]]) -> None:
        self.index, self.instruction, self.segments = episode.index, episode.instruction, episode.segments
        self.states, self.actions, self.cameras = episode.states, episode.actions, episode.cameras
        self._episode, self._shapes = episode, shapes

    def frame(self, camera: str, step: int) -> Picture:
        return rescale(self._episode.frame(camera, step), *self._shapes[camera])

    def frames(self, camera: str) -> Iterator[Picture]:
        return (rescale(picture, *self._shapes[camera]) for picture in self._episode.frames(camera))
