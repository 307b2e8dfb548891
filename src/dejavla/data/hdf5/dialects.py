"""What each recorder means by its arrays: names, the pictures' orientation and colours, and timing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from dejavla.data.hdf5.files import member
from dejavla.data.hdf5.texts import attribute_json, lookup

DEMO = re.compile(r"demo_(\d{1,18})")
# Anything else that a simulator observes, such as an object's pose, is for a camera to show.
_OWN_SENSES = re.compile(r"^robot\d|eef|(^|_)ee(_|$)|joint|gripper|qpos|proprio")
_ROBOTWIN_CAMERAS = ("head_camera", "left_camera", "right_camera")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    format: str
    state: tuple[str, ...]
    action: tuple[str, ...]
    cameras: Mapping[str, str]  # Each camera's array.
    spare_cameras: tuple[str, ...] = ()  # Those that policies do not usually get.
    fps: float | None = None
    lead: int = 0  # The command that follows the observation of row t is in row t + lead.
    repeats_last: bool = (
        False  # Whether the last rows, which lack a command, hold the last one or are dropped.
    )
    look: Mapping[str, Any] = field(default_factory=dict)  # Changes to each camera's `Look`.
    notes: tuple[str, ...] = ()


def demo_names(file: h5py.File) -> dict[int, str] | None:
    """The groups of a file that holds many episodes, by number. None if it is one episode."""
    data = member(file, "data")
    if not isinstance(data, h5py.Group):
        return None
    matches = (DEMO.fullmatch(name) for name in data if isinstance(name, str))
    return dict(sorted((int(match[1]), f"data/{match[0]}") for match in matches if match))


def recognise(file: h5py.File, widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    """From the numeric and the picture arrays of the file's first episode."""
    if demo_names(file):
        libero = {"obs/ee_states", "obs/gripper_states"} <= widths.keys()
        return _libero(file, pictures) if libero else _robomimic(file, widths, pictures)
    if any(name.startswith("joint_action/") for name in widths):
        return _robotwin(widths, pictures)
    if "observations/qpos" in widths:
        return _aloha(widths, pictures)
    state, action = (
        tuple(it for it in (role, f"{role}s") if it in widths)[:1] for role in ("state", "action")
    )
    return Dialect(format="hdf5", state=state, action=action, cameras=_by_last_word(pictures))


def _robomimic(file: h5py.File, widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    cameras = _by_last_word([name for name in pictures if name.startswith("obs/")])
    # Isaac Lab's obs/actions is the previous action, from which a policy would learn to copy itself.
    seen = [name for name in widths if name.startswith("obs/") and not re.search("actions?$|depth", name)]
    own = [name for name in seen if _OWN_SENSES.search(name.removeprefix("obs/"))]
    state = tuple(own if cameras and own else seen)
    return Dialect(
        format="robomimic_hdf5",
        state=state,
        action=("actions",),
        cameras=cameras,
        fps=_control_rate(attribute_json(file["data"], "env_args")),
    )


def _control_rate(environment: Any) -> float | None:
    rate = lookup(environment, "env_kwargs", "control_freq")
    step, repeats = (lookup(environment, "sim_args", name) for name in ("dt", "decimation"))
    if isinstance(step, float) and isinstance(repeats, int) and step * repeats > 0:
        rate = round(1 / (step * repeats), 3)
    return float(rate) if isinstance(rate, int | float) and 1e-3 <= rate <= 1e4 else None


def _libero(file: h5py.File, pictures: list[str]) -> Dialect:
    attributes = file["data"].attrs
    # Sets that were replayed to drop idle steps carry no attributes, and store the picture before the action.
    original = "problem_info" in attributes
    timing = (
        "LIBERO stores each observation after its action, so it is paired with the next action, and each "
        "episode's last row is dropped."
        if original
        else "The file lacks LIBERO's problem_info, so it is read as a replayed set, whose actions follow "
        "the observations of their rows. If they come before them, add --action-lead 1."
    )
    return Dialect(
        format="libero_hdf5",
        state=("obs/ee_states", "obs/gripper_states"),
        action=("actions",),
        cameras=_by_last_word([name for name in pictures if name.startswith("obs/")]),
        fps=20,
        lead=int(original),
        look={
            "flip_rows": "opencv" not in str(attributes.get("macros_image_convention")),
            "flip_columns": True,
        },
        notes=(timing, "Pictures are upright and mirrored, as LIBERO's evaluation clients send them."),
    )


def _aloha(widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    return Dialect(
        format="aloha_hdf5",
        state=("observations/qpos",),
        action=("action", "base_action") if "base_action" in widths else ("action",),
        cameras=_by_last_word(pictures),
        fps=50,
        look={"swap_colours": True},
    )


def _robotwin(widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    parts = ("left_arm", "left_gripper", "right_arm", "right_gripper", "arm", "gripper")
    joints = tuple(f"joint_action/{it}" for it in (("vector",) if "joint_action/vector" in widths else parts))
    joints = tuple(name for name in joints if name in widths)
    cameras = {name.removeprefix("observation/").removesuffix("/rgb"): name for name in pictures}
    usual = cameras.keys() & _ROBOTWIN_CAMERAS
    return Dialect(
        format="robotwin_hdf5",
        state=joints,
        action=joints,
        cameras=cameras,
        spare_cameras=tuple(name for name in cameras if usual and name not in usual),
        fps=250 / 15,
        lead=1,
        repeats_last=True,
        look={"swap_colours": True},
    )


def _by_last_word(names: list[str]) -> dict[str, str]:
    short = [Path(name).name for name in names]
    return {it if short.count(it) == 1 else name: name for it, name in zip(short, names, strict=True)}
