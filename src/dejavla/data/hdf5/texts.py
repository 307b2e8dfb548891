"""Instructions and segment labels, which lie in attributes, in file names or in files nearby."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import BaseModel, NonNegativeInt, RootModel

from dejavla.data.clips import Stamp
from dejavla.data.hdf5.files import member
from dejavla.data.tables import read_json
from dejavla.schema import Segment

_SCENE = re.compile(r"^[A-Z_]+SCENE\d+_")


class _Phrasings(BaseModel):
    seen: list[str] = []  # Those under `unseen` are kept for evaluation.


class _Annotations(RootModel[dict[str, list[tuple[str, NonNegativeInt]]]]):
    """For each episode, texts with the number of frames for which each holds."""


def attribute_json(owner: h5py.HLObject, name: str) -> Any:
    return _parsed(owner.attrs.get(name))


def scalar(group: h5py.Group, name: str) -> Any:
    """The number or text of an array that holds just one, or None."""
    array = member(group, name)
    value = np.asarray(array[()]).item() if isinstance(array, h5py.Dataset) and array.size == 1 else None
    return value.decode() if isinstance(value, bytes) else value


def _parsed(text: Any) -> Any:
    """Only ever a source of hints, so what does not parse counts as absent."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None


def lookup(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_instruction(format: str, path: Path, episode: h5py.Group) -> str:
    if format == "robotwin_hdf5":
        match _parsed(scalar(episode, "instructions")) or [scalar(episode, "instruction")]:
            case [str(text), *_] if text:
                return text
        phrasings = path.parent.parent / "instructions" / f"{path.stem}.json"
        return next(iter(read_json(phrasings, _Phrasings).seen), "") if phrasings.is_file() else ""
    if format == "libero_hdf5":
        text = lookup(attribute_json(episode.parent, "problem_info"), "language_instruction")
        if isinstance(text, str | list):
            return "".join(map(str, text)).strip('"')
        return _SCENE.sub("", path.stem).removesuffix("_demo").replace("_", " ")
    text = lookup(attribute_json(episode, "ep_meta"), "lang")
    return text if isinstance(text, str) else ""


def read_segments(format: str, path: Path, steps: int) -> tuple[Segment, ...]:
    """RMBench's: they follow one another from the first frame."""
    annotations = path.parent.parent / "language_annotation.json"
    if format != "robotwin_hdf5" or not annotations.is_file():
        return ()
    segments, start, key = [], 0, re.sub(r"^episode_?0*(?=\d)", "episode_", path.stem)
    for label, frames in _annotations(Stamp.of(annotations)).get(key, []):
        stop = min(start + frames, steps)
        if label and start < stop:
            segments.append(Segment(start, stop, label))
        start = stop
    return tuple(segments)


@lru_cache(maxsize=4)
def _annotations(stamp: Stamp) -> Mapping[str, list[tuple[str, int]]]:
    return read_json(stamp.path, _Annotations).root
