"""What each recorder means by its arrays: names, the pictures' orientation and colours, and timing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from dejavla.data.hdf5.files import member
from dejavla.data.hdf5.texts import attribute_json, lookup, scalar

DEMO = re.compile(r"demo_(\d{1,18})")
# Anything else that a simulator observes, such as an object's pose, is for a camera to show.
_OWN_SENSES = re.compile(r"^robot\d|eef|(^|_)ee(_|$)|joint|gripper|qpos|proprio")
_RELATIVE_TO_THINGS = re.compile(r"^(?!robot\d).*_to_")  # As in robosuite's gripper_to_cube_pos.
_ROBOTWIN_CAMERAS = {
    "head_camera",
    "left_camera",
    "right_camera",
    "cam_head",
    "cam_left_wrist",
    "cam_right_wrist",
}
_XPOLICYLAB_JOINTS = (
    *("left_arm_joint_states", "left_ee_joint_states", "right_arm_joint_states", "right_ee_joint_states"),
    *("joint_states", "ee_joint_states"),
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    format: str
    state: tuple[str, ...]
    action: tuple[str, ...]
    cameras: Mapping[str, str]  # Each camera's array.
    spare_cameras: tuple[str, ...] = ()  # Those that policies do not usually get.
    fps: float | None = None
    lead: int = 0  # The command that follows the observation of row t is in row t + lead.
    repeats_last: bool = False  # The last rows lack a command. They hold the last one, or are dropped.
    look: Mapping[str, Any] = field(default_factory=dict)  # Changes to each camera's `Look`.
    knows_colours: bool = True  # Whether all who write this layout encode colours alike.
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
        # Real Frankas are recorded under LIBERO's names too, upright, and with a 4 x 4 pose.
        libero = (widths.get("obs/ee_states"), widths.get("obs/gripper_states")) == (6, 2)
        libero |= "macros_image_convention" in file["data"].attrs
        return _libero(file, pictures) if libero else _robomimic(file, widths, pictures)
    if any(name.startswith("joint_action/") for name in widths):
        return _robotwin(widths, pictures)
    if joints := [it for it in _XPOLICYLAB_JOINTS if {f"state/{it}", f"action/{it}"} <= widths.keys()]:
        return _xpolicylab(file, joints, pictures)
    if "observations/qpos" in widths:
        return _aloha(widths, pictures)
    state, action = (
        tuple(it for it in (role, f"{role}s") if it in widths)[:1] for role in ("state", "action")
    )
    return Dialect(
        format="hdf5", state=state, action=action, cameras=_by_last_word(pictures), knows_colours=False
    )


def _robomimic(file: h5py.File, widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    cameras = _by_last_word([name for name in pictures if name.startswith("obs/")])
    # Isaac Lab's obs/actions is the previous action, from which a policy would learn to copy itself.
    seen = [name for name in widths if name.startswith("obs/") and not re.search("actions?$|depth", name)]
    own = [name for name in seen if _is_own_sense(name.removeprefix("obs/"))]
    state = tuple(own if cameras and own else seen)
    return Dialect(
        format="robomimic_hdf5",
        state=state,
        action=("actions",),
        cameras=cameras,
        fps=_control_rate(attribute_json(file["data"], "env_args")),
        knows_colours=False,
    )


def _is_own_sense(name: str) -> bool:
    return bool(_OWN_SENSES.search(name)) and not _RELATIVE_TO_THINGS.search(name)


def _control_rate(environment: Any) -> float | None:
    rate = lookup(environment, "env_kwargs", "control_freq")
    step, repeats = (lookup(environment, "sim_args", name) for name in ("dt", "decimation"))
    if isinstance(step, float) and isinstance(repeats, int) and step * repeats > 0:
        rate = round(1 / (step * repeats), 3)
    return _plausible(rate)


def _plausible(rate: Any) -> float | None:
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
        knows_colours=False,
        notes=("No rate is stored. ALOHA's is 50 Hz, and other robots that use its layout need --fps.",),
    )


def _robotwin(widths: Mapping[str, int], pictures: list[str]) -> Dialect:
    parts = ("left_arm", "left_gripper", "right_arm", "right_gripper", "arm", "gripper")
    joints = tuple(f"joint_action/{it}" for it in (("vector",) if "joint_action/vector" in widths else parts))
    joints = tuple(name for name in joints if name in widths)
    cameras = {name.removeprefix("observation/").removesuffix("/rgb"): name for name in pictures}
    return Dialect(
        format="robotwin_hdf5",
        state=joints,
        action=joints,
        cameras=cameras,
        spare_cameras=_observers(cameras),
        fps=250 / 15,
        lead=1,
        repeats_last=True,
        look={"swap_colours": True},
    )


def _xpolicylab(file: h5py.File, joints: list[str], pictures: list[str]) -> Dialect:
    """What newer versions of RoboTwin and RMBench write. Their actions are already a row ahead."""
    cameras = {name.removeprefix("vision/").removesuffix("/colors"): name for name in pictures}
    return Dialect(
        format="robotwin_hdf5",
        state=tuple(f"state/{name}" for name in joints),
        action=tuple(f"action/{name}" for name in joints),
        cameras=cameras,
        spare_cameras=_observers(cameras),
        fps=_plausible(scalar(file, "additional_info/frequency")),
        look={"swap_colours": True},
    )


def _observers(cameras: Mapping[str, str]) -> tuple[str, ...]:
    usual = cameras.keys() & _ROBOTWIN_CAMERAS
    return tuple(name for name in cameras if usual and name not in usual)


def _by_last_word(names: list[str]) -> dict[str, str]:
    short = [Path(name).name for name in names]
    return {it if short.count(it) == 1 else name: name for it, name in zip(short, names, strict=True)}
