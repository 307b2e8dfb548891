"""Checks on pictures: whether every file holds what the rows need, and whether the cameras saw anything."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from joblib import cpu_count

from dejavla.console import progress_bar
from dejavla.data.dataset import StoredEpisode, by_episode, numbered
from dejavla.data.doctor.findings import Finding, in_episodes
from dejavla.data.pictures import thumbnail
from dejavla.data.selection import flag
from dejavla.errors import UserError
from dejavla.schema import Picture

SAMPLED_CLIPS = 128  # All of a first dataset's.
MANY_EPISODES, FEWER_CLIPS = 1000, 32  # Their rows and indexes already take seconds.
SAMPLED_STEPS = 5
BLACK = 12  # The brightest grey level of a black picture.
SAME = 3  # Grey levels by which a codec changes a repeated picture.
FROZEN_SECONDS = 2
_MOVED = 0.2  # The share of its range in the episode that the state must cover while a picture stands still.


@dataclass
class CameraReport:
    faults: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    sizes: dict[str, set[tuple[int, int]]] = field(default_factory=dict)  # Heights and widths, by camera.
    viewed: int = 0  # Episodes of which pictures were decoded.


def check_cameras(
    episodes: Sequence[StoredEpisode], cameras: Sequence[str], fps: float, thorough: bool
) -> CameraReport:
    """Every file's index is checked. Pictures are decoded from a sample of episodes, or else all of them."""
    report = CameraReport()
    if not cameras:
        return report
    _check_files(episodes, cameras, report)
    lost = {index for fault in report.faults for index in fault.episodes}
    whole = [episode for episode in episodes if episode.index not in lost]
    budget = FEWER_CLIPS if len(episodes) > MANY_EPISODES else SAMPLED_CLIPS
    count = len(whole) if thorough else min(max(budget // len(cameras), 1), len(whole))
    viewed = [whole[position] for position in np.linspace(0, len(whole) - 1, count).round().astype(int)]
    clips = [(episode, camera) for camera in cameras for episode in viewed]
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    with progress_bar() as bar, ThreadPoolExecutor(cpu_count()) as threads:
        views = threads.map(partial(_view, fps=fps, thorough=thorough), clips)
        for (episode, camera), view in zip(
            clips, bar.track(views, len(clips), description="Viewing"), strict=True
        ):
            if isinstance(view, UserError):
                report.faults.append(Finding(str(view), [episode.index]))
                continue
            report.sizes.setdefault(camera, set()).add(view[0])
            if view[1]:
                found[camera, view[1]].append(episode.index)
    report.viewed = len(viewed)
    more = (
        "" if len(viewed) == len(whole) else f"; {len(viewed)} were viewed, and inspect --thorough views all"
    )
    for (camera, ailment), indices in found.items():
        clause, remedy = f"Camera {camera!r} {ailment}", flag("skip-cameras", camera)
        if len(indices) == len(viewed):
            report.notes.append(Finding(f"{clause}, in every episode viewed. Remedy: {remedy}", indices))
        else:
            report.notes.append(in_episodes(clause + more, indices, remedy))
    return report


def _check_files(episodes: Sequence[StoredEpisode], cameras: Sequence[str], report: CameraReport) -> None:
    oddities = []
    for camera in cameras:  # One after another, so that each shared file is indexed once.
        missing = []
        for episode in episodes:
            clip = episode.clip(camera)
            try:
                if oddity := clip.check():
                    oddities.append((oddity, episode.index))
            except UserError as error:
                if clip.path.exists():
                    report.faults.append(Finding(str(error), [episode.index]))
                else:
                    missing.append(clip)
        if indices := [clip.episode for clip in missing]:
            clause = f"The video of camera {camera!r} is missing for {numbered('episode', indices)}"
            remedy = f"Restore the files, or do without: {flag('skip-cameras', camera)}"
            report.faults.append(Finding(f"{clause}, as at {missing[0].path}. {remedy}", indices))
    report.notes += map(Finding, by_episode(oddities))


def _view(
    clip: tuple[StoredEpisode, str], fps: float, thorough: bool
) -> tuple[tuple[int, int], str] | UserError:
    """The pictures' size, and what ails them."""
    episode, camera = clip
    steps = np.unique(
        np.linspace(0, len(episode) - 1, len(episode) if thorough else SAMPLED_STEPS).round().astype(int)
    )
    pictures: Iterator[Picture] = (
        episode.frames(camera) if thorough else (episode.frame(camera, it) for it in steps)
    )
    ailment, held, since, repeats = "", np.empty(0, np.int16), 0, 0
    try:
        for step, picture in zip(steps.tolist(), pictures, strict=True):
            small = thumbnail(picture).astype(np.int16)
            if small.max() <= BLACK:
                ailment = "shows black pictures"
            if small.shape != held.shape or np.abs(small - held).max() > SAME:
                held, since, repeats = small, step, 0
            elif (repeats := repeats + 1) > 1 and not ailment and _is_frozen(episode, since, step, fps):
                ailment = "is frozen while the robot moves"
    except UserError as error:
        return error
    return picture.shape[:2], ailment


def _is_frozen(episode: StoredEpisode, since: int, until: int, fps: float) -> bool:
    if until - since < min(FROZEN_SECONDS * fps, len(episode) - 1):
        return False
    states = episode.states.astype(np.float64)
    travel = np.ptp(states, axis=0).sum()
    return bool(np.ptp(states[since : until + 1], axis=0).sum() > _MOVED * travel)
