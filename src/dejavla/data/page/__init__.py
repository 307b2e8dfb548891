"""The page of `dejavla inspect --html`: one file, which needs no network."""

import base64
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from joblib import cpu_count

from dejavla.data.dataset import StoredEpisode
from dejavla.data.doctor import Diagnosis
from dejavla.data.pictures import rescale
from dejavla.data.previews import browser_video
from dejavla.errors import UserError
from dejavla.files import write_text
from dejavla.schema import Floats, Picture, Robot

MAX_EPISODES = 8
MAX_FRAMES = 300  # Of each video, and points of each curve. Longer episodes are thinned.
MAX_PLOTS = 32
HEIGHT = 200
_MARK = '<meta name="generator" content="dejavla inspect">'


@dataclass(frozen=True)
class _Plot:
    name: str
    low: float
    high: float
    action: str  # Points of a line in a box of 100 by 100.
    state: str  # The same for the state entry that follows it, if there is one.


@dataclass(frozen=True)
class _Card:
    episode: StoredEpisode
    flagged: bool
    cameras: list[str]  # Those whose pictures could be read.
    video: str  # In base64.
    plots: list[_Plot]


def write_page(path: Path, diagnosis: Diagnosis, summary: Mapping[str, Any]) -> None:
    if path.exists() and not _is_ours(path):
        raise UserError(
            f"{path} exists and is no page of dejavla inspect, so it is kept. Choose another name."
        )
    flagged = {index for finding in (*diagnosis.faults, *diagnosis.notes) for index in finding.episodes}
    episodes = list(diagnosis.readable)
    spread = (episodes[it] for it in np.linspace(0, len(episodes) - 1, MAX_EPISODES).astype(int))
    odd = [episode for episode in episodes if episode.index in flagged][: MAX_EPISODES // 2]
    shown = sorted(list(dict.fromkeys([*odd, *spread]))[:MAX_EPISODES], key=lambda it: it.index)
    with ThreadPoolExecutor(cpu_count()) as threads:
        cards = list(threads.map(partial(_card, robot=diagnosis.robot, flagged=flagged), shown))
    templates = Environment(loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(
        name=Path(diagnosis.readable.source).resolve().name,
        summary=summary,
        cards=cards,
        fps=diagnosis.robot.fps,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(500)


def _card(episode: StoredEpisode, robot: Robot, flagged: set[int]) -> _Card:
    stride, views = -(-len(episode) // MAX_FRAMES), {}
    for camera in robot.cameras:
        try:
            views[camera] = _small_frames(episode, camera, stride)
        except UserError:  # The page lists it among the problems, or says here that it has no pictures.
            continue
    frames = [_tiled(moment) for moment in zip(*views.values(), strict=True)]
    video = base64.b64encode(browser_video(frames, robot.fps / stride)).decode() if frames else ""
    plots = []
    for column, action in zip(episode.actions.T, robot.actions, strict=True):
        curves = [column] if action.anchor is None else [column, episode.states[:, action.anchor]]
        low, high = float(np.min(curves)), float(np.max(curves))
        lines = [_line(curve, low, high, stride) for curve in curves]
        plots.append(_Plot(action.name, low, high, lines[0], "".join(lines[1:])))
    moving = [plot for plot in plots if plot.low < plot.high]
    return _Card(
        episode,
        episode.index in flagged,
        list(views),
        video,
        (moving if len(plots) > 16 else plots)[:MAX_PLOTS],
    )


def _small_frames(episode: StoredEpisode, camera: str, stride: int) -> list[Picture]:
    height, width = episode.frame(camera, 0).shape[:2]
    shape = HEIGHT, 2 * min(max(round(HEIGHT * width / height / 2), 1), 2 * HEIGHT)
    return [rescale(it, *shape) for it in itertools.islice(episode.frames(camera), 0, None, stride)]


def _tiled(views: Sequence[Picture]) -> Picture:
    """Two to a row."""
    rows = [np.hstack(views[first : first + 2]) for first in range(0, len(views), 2)]
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)]) for row in rows])


def _line(values: Floats, low: float, high: float, stride: int) -> str:
    """Each stretch gives its two extremes, so that thinning hides no spike."""
    heights = (high - values.astype(np.float64)) / (high - low) if high > low else np.full(len(values), 0.5)
    stretches = ((start, heights[start : start + stride]) for start in range(0, len(values), stride))
    steps = sorted({start + int(pick(it)) for start, it in stretches for pick in (np.argmin, np.argmax)})
    return " ".join(f"{100 * (step + 0.5) / len(values):.2f},{5 + 90 * heights[step]:.0f}" for step in steps)
