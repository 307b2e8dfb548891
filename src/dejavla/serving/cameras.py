"""Which of the pictures that a stock client sends belongs to which camera of the policy."""

from collections.abc import Collection, Mapping, Sequence

from dejavla.backbones.fleet import is_on_the_arm
from dejavla.errors import UserError

_SCENE, _WRIST, _LEFT, _RIGHT = "scene", "wrist", "left wrist", "right wrist"

# What the clients of openpi and the adapters of vla-eval call their cameras, and where those are.
_STOCK = {
    "image": _SCENE,
    "wrist_image": _WRIST,
    "exterior_image_1_left": _SCENE,
    "wrist_image_left": _WRIST,  # The left lens of DROID's one wrist camera.
    "cam_high": _SCENE,
    "cam_low": "low",
    "cam_left_wrist": _LEFT,
    "cam_right_wrist": _RIGHT,
    "agentview": _SCENE,
    "wrist": _WRIST,
    "head_camera": _SCENE,
    "left_camera": _LEFT,
    "right_camera": _RIGHT,
    "rgb_static": _SCENE,
    "rgb_gripper": _WRIST,
    "primary": _SCENE,
    "base_camera": _SCENE,
    "hand_camera": _WRIST,
}


def match_cameras(
    cameras: Sequence[str], sent: Collection[object], chosen: Mapping[str, str], optional: bool = False
) -> dict[str, str]:
    """The sent name of each camera: as `chosen`, or its own, or the only stock name in the same place.

    If cameras are `optional`, some may stay without, as long as every picture has found its camera.
    """
    matched = {camera: name for camera in cameras if (name := chosen.get(camera, camera)) in sent}
    lacking = [camera for camera in cameras if camera not in matched and camera not in chosen]
    spare = [name for name in _STOCK if name in sent and name not in matched.values()]
    pairs = [(camera, name) for camera in lacking for name in spare if _agree(_place(camera), _STOCK[name])]
    for camera, name in pairs:
        if sum(camera == other or name == other_name for other, other_name in pairs) == 1:
            matched[camera] = name
    if optional and sent and len(matched) == len(sent):
        return matched
    if missing := [camera for camera in cameras if camera not in matched]:
        wanted = [chosen.get(camera, camera) for camera in cameras]
        raise UserError(
            f"The camera {missing[0]!r} is missing: the policy expects {wanted} and got {list(sent)}. Send "
            f"it under that name, or start the server with --cameras {missing[0]} NAME_THAT_IS_SENT."
        )
    return matched


def _place(camera: str) -> str:
    name = camera.lower()
    if name in _STOCK:
        return _STOCK[name]
    if not (is_on_the_arm(name) or name == "image2"):  # That is LeRobot's name for LIBERO's wrist camera.
        return _SCENE
    return _LEFT if "left" in name else _RIGHT if "right" in name else _WRIST


def _agree(first: str, second: str) -> bool:
    return first == second or {first, second} in ({_WRIST, _LEFT}, {_WRIST, _RIGHT})
