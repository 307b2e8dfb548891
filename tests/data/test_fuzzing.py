"""Spoilt meta files give a clear error or the right rows and pictures, and never another exception."""

import json
import os
import random

import formats
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dejavla import UserError
from dejavla.data import open_dataset, require_sound

ROUNDS = int(os.environ.get("DEJAVLA_FUZZ_ROUNDS", "40"))
ODD = [
    None,
    True,
    -1,
    0,
    2.5,
    10**30,
    1e400,
    "",
    "x",
    "../..",
    "{}",
    "{0}",
    "*",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    {"a": 1},
]


def spoil_value(value, chance):
    """One value somewhere inside is replaced or removed."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.2:
            del value[key]
        else:
            value[key] = spoil_value(value[key], chance)
        return value
    return chance.choice(ODD)


def spoil_file(path, chance):
    whole = path.read_bytes()
    if chance.random() < 0.2:
        cut = chance.randrange(len(whole))
        path.write_bytes(chance.choice([whole[:cut], whole[cut:], whole * 2, b"[" * 10**5]))
    elif path.suffix == ".parquet":
        columns = pq.read_table(path).to_pydict()
        name, odd = (
            chance.choice(list(columns)),
            chance.choice([None, -1, 0, 2.5, np.inf, 2**62, "x", [], [1]]),
        )
        columns[name] = [odd] * len(columns[name])
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".jsonl":
        lines = spoil_value([json.loads(line) for line in whole.splitlines()], chance)
        path.write_text("\n".join(map(json.dumps, lines if isinstance(lines, list) else [lines])))
    else:
        path.write_text(json.dumps(spoil_value(json.loads(whole), chance)))


def fuzz(source, paths, episodes):
    truth, outcomes = {episode.fingerprint: episode for episode in episodes}, set()
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        path = chance.choice(sorted(paths))
        whole = path.read_bytes()
        spoil_file(path, chance)
        try:
            data = open_dataset(source)
            require_sound(data)
            for episode in data:
                assert episode.fingerprint in truth, (seed, path.read_bytes())
                for camera in episode.cameras:
                    expected = truth[episode.fingerprint].frame("top", -1)
                    assert np.abs(episode.frame(camera, -1) * 1.0 - expected).max() < 5, (
                        seed,
                        path.read_bytes(),
                    )
            outcomes.add("read")
        except UserError:
            outcomes.add("refused")
        path.write_bytes(whole)
    assert outcomes == {"read", "refused"}


def test_lerobot(either, recordings):
    slices = {"arm": {"start": 0, "end": 2, "absolute": True}}
    modality = {
        "state": slices,
        "action": slices,
        "video": {"front": {"original_key": "observation.images.top"}},
    }
    (either.path / "meta/modality.json").write_text(json.dumps(modality))
    paths = [path for path in (either.path / "meta").rglob("*.*") if path.name != "stats.json"]
    fuzz(either.path, paths, recordings)


def test_robotwin(tmp_path):
    episodes = [formats.smooth_recording(index, 4) for index in range(2)]
    labels = formats.write_robotwin(tmp_path, episodes) / "open_drawer/demo_clean/language_annotation.json"
    labels.write_text(json.dumps({"episode_0": [["reach", 2], ["pull", 2]]}))
    fuzz(tmp_path, list(tmp_path.rglob("*.json")), episodes)


@pytest.mark.filterwarnings("ignore")
def test_zarr(tmp_path):
    episodes = [formats.smooth_recording(index, 6) for index in range(2)]
    path = formats.write_zarr(tmp_path, episodes)
    fuzz(path, list(path.rglob(".zarray")), episodes)
