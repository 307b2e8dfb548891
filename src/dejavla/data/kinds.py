"""What each action dimension means. Formats do not say, so the rows decide, and names break ties."""

import re
from collections.abc import Mapping, Sequence
from statistics import mode
from typing import cast, get_args

import numpy as np

from dejavla.data.dataset import Dataset
from dejavla.data.evidence import Evidence, gather_evidence
from dejavla.errors import UserError
from dejavla.schema import ActionDimension, ActionKind, Robot

_VELOCITY_WORDS = re.compile(r"q?vel|velocity|velocities|speed|twist|[vw][xyz]")
_DELTA_WORDS = re.compile(r"deltas?|rel|relative|d(r?[xyz]|roll|pitch|yaw)")
_GRIPPER_WORDS = re.compile(r"grip|grippers?|grasp|jaw|claw")
_AXIS_WORDS = re.compile(r"[rq]?[xyzw]|roll|pitch|yaw|pose")
_POSITION_WORDS = re.compile(r"q?pos|positions?|abs|absolute|target|angle")


def infer_robot(dataset: Dataset, kinds: Mapping[str, str] | None = None) -> Robot:
    """The robot behind a dataset. `kinds` settles dimensions, which it gives by name or by number."""
    settled = _parse_kinds({**dataset.settled_kinds, **(kinds or {})}, dataset.action_names)
    evidence = (
        gather_evidence(dataset) if dataset.action_names and (settled or not dataset.declared_actions) else []
    )
    if dataset.declared_actions:
        known = [(it.kind, it.anchor) for it in dataset.declared_actions]
    else:
        known = list(zip(_infer_kinds(dataset, evidence), [it.follower for it in evidence], strict=True))
    for dimension, kind in settled.items():
        if kind != known[dimension][0]:
            known[dimension] = kind, evidence[dimension].follower
    actions = tuple(
        ActionDimension(name, kind, anchor if kind == "absolute" else None)
        for name, (kind, anchor) in zip(dataset.action_names, known, strict=True)
    )
    return Robot(cameras=dataset.cameras, state_names=dataset.state_names, actions=actions, fps=dataset.fps)


def _infer_kinds(dataset: Dataset, evidence: Sequence[Evidence]) -> list[ActionKind]:
    pairs = zip(dataset.action_names, evidence, strict=True)
    clear = [_clear_kind(name, it, dataset) for name, it in pairs]
    moving = [kind for kind in clear if kind not in (None, "gripper")]
    usual = mode(moving) if moving else None
    kinds = [kind or _likely_kind(it, usual) for kind, it in zip(clear, evidence, strict=True)]
    return [
        "delta" if it == "absolute" and n in dataset.relative_actions else it for n, it in enumerate(kinds)
    ]


def _clear_kind(name: str, evidence: Evidence, dataset: Dataset) -> ActionKind | None:
    hint = _hint(name)
    if hint == "gripper" or np.ptp(evidence.values) == 0:
        return hint
    # A velocity moves its joint by its own value each second.
    per_second = evidence.gain is not None and 0.85 < evidence.gain * dataset.fps < 1.15
    follower_hint = None if evidence.follower is None else _hint(dataset.state_names[evidence.follower])
    if hint not in ("delta", "velocity") and evidence.gain is None and _is_two_valued(evidence):
        return "gripper"
    if evidence.follower is not None:
        # A measured velocity follows the commanded one just as a joint follows its target.
        named = follower_hint or hint
        return "velocity" if named == "velocity" or (per_second and named != "absolute") else "absolute"
    if hint in ("delta", "velocity"):
        return hint
    if evidence.gain is not None:
        return "velocity" if per_second else "delta"
    return hint


def _likely_kind(evidence: Evidence, usual: ActionKind | None) -> ActionKind:
    """For a dimension that no single state entry answers to. `usual` is the kind of most others."""
    values = evidence.values
    if np.ptp(values) == 0:
        return "absolute"
    if len(np.unique(values)) <= 10 and evidence.switching < 0.1:
        return "gripper"  # Scripted experts close by a few different amounts.
    if not _spans_zero(evidence):
        return "absolute"
    if usual in ("delta", "velocity"):
        return usual
    # Targets change smoothly, and have no reason to stop at exactly zero.
    unlike_targets = evidence.roughness > 0.5 or np.mean(values == 0) > 0.2
    return "delta" if evidence.fits_motion or (usual is None and unlike_targets) else "absolute"


def _spans_zero(evidence: Evidence) -> bool:
    low, high = evidence.values.min(), evidence.values.max()
    return bool(low - 0.1 * (high - low) <= 0 <= high + 0.1 * (high - low))


def _is_two_valued(evidence: Evidence) -> bool:
    values = evidence.values
    margin = 0.02 * np.ptp(values)
    low, high = np.mean(values <= values.min() + margin), np.mean(values >= values.max() - margin)
    # A joint that rests at one end of its range and visits the other is not a switch.
    return bool(low + high > 0.9 and min(low, high) > 1 - low - high)


def _hint(name: str) -> ActionKind | None:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]

    def says(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words))

    if says(_VELOCITY_WORDS):
        return "velocity"
    if says(_DELTA_WORDS):
        return "delta"
    if says(_GRIPPER_WORDS) and not says(_AXIS_WORDS):
        return "gripper"
    return "absolute" if says(_POSITION_WORDS) else None


def _parse_kinds(kinds: Mapping[str, str], names: Sequence[str]) -> dict[int, ActionKind]:
    dimensions = {str(number): number for number in range(len(names))}
    dimensions |= {name: number for number, name in enumerate(names)}
    for name, kind in kinds.items():
        if str(name) not in dimensions:
            raise UserError(
                f"--action-kinds names {name!r}, which is no action dimension. Give a number from 0 to "
                f"{len(names) - 1}, or one of {', '.join(names)}."
            )
        if kind not in get_args(ActionKind):
            raise UserError(f"{kind!r} is no action kind. Give one of {', '.join(get_args(ActionKind))}.")
    return {dimensions[str(name)]: cast(ActionKind, kind) for name, kind in kinds.items()}
