"""Evaluations as files in a run's folder: one JSON each, with its videos beside it."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dejavla.evaluation.simulated import Clip
from dejavla.evaluation.videos import SECONDS_PER_STEP
from dejavla.files import replacing, write_json

HELD_OUT = "held-out"  # The name of the score that training ends with. Several robots' are numbered.


def evaluation_name(subject: str, seed: int, settings: Mapping[str, Any]) -> str:
    """A file name that only a repeat of the same evaluation shares."""
    digest = hashlib.sha256(json.dumps([subject, settings], sort_keys=True, default=str).encode())
    return f"{_slug(subject)[-48:].strip('-')}-seed{seed}-{digest.hexdigest()[:8]}"


def is_evaluation(path: Path) -> bool:
    """Whether dejavla gave the JSON file its name."""
    return re.fullmatch(rf"{HELD_OUT}(-\d+)?|[\w-]*-seed-?\d+-[0-9a-f]{{8}}", path.stem) is not None


def save_evaluation(folder: Path, name: str, record: Mapping[str, Any], clips: Sequence[Clip] | None) -> None:
    """The JSON is written after the videos, so it never names one that is missing."""
    folder.mkdir(exist_ok=True)
    record = {**record, "date": datetime.now(UTC).isoformat(timespec="seconds")}
    rollouts = [_save_clip(folder, name, clip) for clip in clips or ()]
    write_json(folder / f"{name}.json", record if clips is None else record | {"rollouts": rollouts})
    for superseded in set(folder.glob(f"{name}.*.mp4")) - {folder / each["video"] for each in rollouts}:
        superseded.unlink()


def _save_clip(folder: Path, name: str, clip: Clip) -> dict[str, Any]:
    rollout = clip.rollout
    video = f"{name}.{_slug(clip.task)}-{rollout.trial.episode}.mp4"
    with replacing(folder / video) as draft:
        draft.write_bytes(clip.mp4)
    return {
        "task": clip.task,
        "episode": rollout.trial.episode,
        "success": rollout.success,
        "steps": len(rollout.actions),
        "instruction": rollout.instruction,
        "video": video,
        "seconds_per_step": SECONDS_PER_STEP,
        "trace": rollout.trace,
    }


def _slug(text: str) -> str:
    return re.sub(r"\W+", "-", text, flags=re.ASCII)
