"""A dataset's summary, with whatever may spoil training on it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from dejavla.data.clips import Clip
from dejavla.data.dataset import Dataset, by_episode
from dejavla.data.kinds import infer_robot
from dejavla.data.opening import open_dataset
from dejavla.data.statistics import statistics
from dejavla.errors import UserError
from dejavla.schema import Floats

MAX_FAULTS_LISTED = 20


def inspect(source: str | Path) -> dict[str, Any]:
    """Describe a dataset in values that JSON can hold. Videos are checked without being decoded."""
    dataset = open_dataset(source)
    episodes = list(dataset)
    states, actions = [it.states for it in episodes], [it.actions for it in episodes]
    return {
        "format": dataset.format,
        "episodes": len(episodes),
        "frames": sum(map(len, episodes)),
        "fps": dataset.fps,
        "cameras": list(dataset.cameras),
        "state_dim": len(dataset.state_names),
        "action_dim": len(dataset.action_names),
        "actions": [asdict(action) for action in infer_robot(dataset).actions],
        "instructions": list(dict.fromkeys(episode.instruction for episode in episodes)),
        "problems": [
            *dataset.problems,
            *_picture_problems(dataset),
            *_still_dimensions("action", np.concatenate(actions), dataset.action_names),
            *_still_dimensions("state", np.concatenate(states), dataset.state_names),
        ],
    }


def _still_dimensions(noun: str, rows: Floats, names: Sequence[str]) -> Iterator[str]:
    if not names:
        return
    summary = statistics(rows)
    extent, spread = summary.max - summary.min, summary.q99 - summary.q01
    constant = extent == 0
    # Small beside its own outliers, beside its own value, or beside the other dimensions.
    small = np.maximum(0.02 * extent, 0.002 * np.maximum(np.abs(summary.q50), np.median(spread)))
    for label, found in (("Constant", constant), ("Nearly constant", ~constant & (spread <= small))):
        if found.any():
            listed = ", ".join(
                f"{dimension} ({names[dimension]})" for dimension in np.flatnonzero(found).tolist()
            )
            yield f"{label} {noun} dimension{'s' * int(found.sum() > 1)}: {listed}."


def _picture_problems(dataset: Dataset) -> list[str]:
    # The dataset itself lists files that are missing.
    clips = [episode.clip(camera) for camera in dataset.cameras for episode in dataset]
    by_file: dict[Path, list[Clip]] = {}
    for clip in clips:
        by_file.setdefault(clip.path, []).append(clip)
    with ThreadPoolExecutor(cpu_count()) as threads:
        results = list(threads.map(_check_file, [them for path, them in by_file.items() if path.exists()]))
    faults = [fault for file_faults, _ in results for fault in file_faults]
    if (unlisted := len(faults) - MAX_FAULTS_LISTED) > 0:
        faults[MAX_FAULTS_LISTED:] = [f"{unlisted} more videos are damaged or short."]
    return [*faults, *by_episode(oddity for _, oddities in results for oddity in oddities)]


def _check_file(clips: Sequence[Clip]) -> tuple[list[str], list[tuple[str, int]]]:
    faults, oddities = [], []
    for clip in clips:
        try:
            if oddity := clip.check():
                oddities.append((oddity, clip.episode))
        except UserError as error:
            faults.append(str(error))
    return faults, oddities
