"""`meta/info.json`: the version, the features and the path templates."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from dejavla.data.limits import MAX_EPISODES, MAX_FRAMES, MAX_NUMBERS, MAX_SIDE, require_within
from dejavla.data.tables import read_json
from dejavla.errors import UserError
from dejavla.schema import ActionDimension

INFO_FILE = "meta/info.json"
ROBOT_FILE = "meta/dejavla.json"  # LeRobot drops keys of info.json that it does not know.
VERSIONS = ("v2.0", "v2.1", "v3.0")

# Narrower than str.format, which would follow attributes and pad to any width.
_FIELD = re.compile(r"\{(\w+)(?::(0?\d?)d)?\}")
_CAMERA_PREFIX = re.compile(r"^(observation\.images?\.|observation\.|video\.)")


def _usable_rate(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 1e-3 <= float(value) <= 1e6:
            return float(value)
    return None


class Feature(BaseModel):
    dtype: str
    shape: Annotated[list[Any], BeforeValidator(lambda it: it if isinstance(it, list) else [])] = []
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_picture(self) -> bool:
        return self.dtype in ("video", "image")

    def is_depth(self, key: str) -> bool:
        """Older recorders have no flag for it, and store one channel under such a name."""
        details = {**(self.video_info or {}), **(self.info or {})}
        named = self.is_picture and "depth" in key.lower() and (len(self.shape) == 2 or 1 in self.shape)
        return bool(named or details.get("is_depth_map") or details.get("video.is_depth_map"))


class _Version(BaseModel):
    codebase_version: str
    storage_format: str | None = None


class Info(_Version):
    fps: Annotated[float | None, BeforeValidator(_usable_rate)] = None
    robot_type: Any = None
    features: dict[str, Feature]
    data_path: str | None = None
    video_path: str | None = None
    chunks_size: Any = None  # Only ever a guess at where a missing file should be.
    # Only ever compared with what the rows show.
    total_episodes: Any = None
    total_frames: Any = None
    total_videos: Any = None

    @property
    def shares_files(self) -> bool:
        return self.codebase_version == "v3.0"

    def camera_keys(self, renamed: dict[str, str]) -> dict[str, str]:
        """The features that hold colour pictures, by their short names unless they are `renamed`."""
        keys = [key for key, it in self.features.items() if it.is_picture and not it.is_depth(key)]
        names = [renamed.get(key) or _CAMERA_PREFIX.sub("", key) for key in keys]
        return {name if names.count(name) == 1 else key: key for name, key in zip(names, keys, strict=True)}

    def dimension_names(self, key: str, width: int) -> list[str]:
        """The declared names, if they tell the dimensions apart."""
        declared = _strings(self.features[key].names) if key in self.features else []
        return declared if len(declared) == len(set(declared)) == width else []


class RobotFile(BaseModel):
    """What the actions mean, which the format itself does not say."""

    actions: tuple[ActionDimension, ...]
    first_episode: str | None = None  # Its fingerprint, which shows whether the rows were rewritten since.


def read_info(root: Path) -> Info:
    path = root / INFO_FILE
    version = read_json(path, _Version)
    if version.codebase_version not in VERSIONS:
        raise UserError(
            f"{path} says LeRobot {version.codebase_version!r}, and dejavla reads {', '.join(VERSIONS)}. "
            "Convert the dataset to one of those."
        )
    if version.storage_format not in (None, "parquet", "lerobot"):
        raise UserError(f"{path} says {version.storage_format!r} storage. Convert it to parquet and mp4.")
    return read_json(path, Info)


def require_plausible(root: Path, info: Info) -> None:
    path = root / INFO_FILE
    require_within(MAX_EPISODES, info.total_episodes, "total_episodes", path)
    require_within(MAX_FRAMES, info.total_frames, "total_frames", path)
    for key, feature in info.features.items():
        for side in feature.shape:
            require_within(MAX_SIDE if feature.is_picture else MAX_NUMBERS, side, f"a side of {key!r}", path)


def fill_template(root: Path, template: str, video_key: str = "", **numbers: int) -> Path:
    """The file that a path template names."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in numbers:
            raise UserError(
                f"The path {template!r} in {root / INFO_FILE} uses {match[1]!r}. "
                f"Correct it: this version has {', '.join(numbers)}."
            )
        return format(numbers[match[1]], match[2] or "")

    return root / _FIELD.sub(value, _confined(root, template, video_key))


def template_fields(template: str) -> set[str]:
    return {match[1] for match in _FIELD.finditer(template)}


def find_files(root: Path, template: str, video_key: str = "") -> Iterator[tuple[Path, dict[str, int]]]:
    """The files that fit a template, each with the numbers in its path."""
    pieces = _FIELD.split(_confined(root, template, video_key))
    texts, names = pieces[::3], pieces[1::3]
    if not all(texts[1:-1]):  # Nothing says where one number ends and the next begins.
        return
    pattern = re.compile(r"(\d{1,18}+)".join(map(re.escape, texts)))
    wildcard = "*".join(re.sub(r"([*?[])", r"[\1]", text) for text in texts)
    for path in root.glob(wildcard):
        if match := pattern.fullmatch(path.as_posix()[len(root.as_posix().rstrip("/")) + 1 :]):
            yield path, dict(zip(names, map(int, match.groups()), strict=True))


@lru_cache(maxsize=64)
def _confined(root: Path, template: str, video_key: str) -> str:
    """Judged by its text and not by where links lead, since the hub's cache is made of links."""
    relative = template.replace("{video_key}", video_key)  # Only numbers are left to fill in.
    path = PureWindowsPath(relative)  # Knows both separators, and drives.
    if path.anchor or not path.parts or ".." in path.parts or "\0" in relative or len(relative) > 255:
        raise UserError(
            f"{root / INFO_FILE} names {relative!r}, which is not a file inside the dataset's folder. "
            "Correct its data_path, video_path or feature names."
        )
    return path.as_posix()


def _strings(names: Any) -> list[str]:
    """Names come as a list, as a map of lists, or as a map from name to position."""
    if isinstance(names, dict):
        if all(isinstance(position, int) for position in names.values()):
            return sorted(names, key=names.get)  # type: ignore[arg-type]
        names = list(names.values())
    if isinstance(names, list):
        return [name for group in names for name in _strings(group)]
    return [names] if isinstance(names, str) else []
