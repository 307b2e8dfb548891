"""Opening a LeRobot folder. Where the files and the declarations disagree, the files win."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from dejavla.data.dataset import Dataset, numbered
from dejavla.data.lerobot.catalogue import Catalogue, read_catalogue
from dejavla.data.lerobot.info import INFO_FILE, ROBOT_FILE, Info, RobotFile, find_files
from dejavla.data.lerobot.rows import Column, DataFile, Layout
from dejavla.data.tables import integers, numbers, read_json, read_parquet, reading
from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Episode

STATE_KEYS = ("observation.state", "state")  # LeRobot's habit, then openpi's.
ACTION_KEYS = ("action", "actions")


class _Place(NamedTuple):
    path: Path
    length: int


def read_lerobot(root: Path, source: str) -> Dataset:
    catalogue = read_catalogue(root)
    info = catalogue.info
    places, problems = _find_episodes(catalogue)
    first_file = next(iter(places.values())).path
    with reading(first_file):
        columns = pq.read_schema(first_file).names
    state, action = _vector_columns(first_file, columns)
    cameras, camera_problems = _find_cameras(catalogue, list(places), columns)
    layout = Layout(
        catalogue=catalogue, state=state, action=action, cameras=cameras, episodes=frozenset(places)
    )
    files = {it.path: DataFile(it.path, layout, None if info.shares_files else n) for n, it in places.items()}
    loaders = [partial(files[place.path].episode, index) for index, place in places.items()]
    declared_actions, robot_problems = _declared_actions(root / ROBOT_FILE, layout, loaders[0])
    return Dataset(
        source=source,
        format=f"lerobot_{info.codebase_version}",
        fps=info.fps,
        cameras=cameras,
        state_names=info.dimension_names(state.name, state.width, "state"),
        action_names=info.dimension_names(action.name, action.width, "action"),
        declared_actions=declared_actions,
        loaders=loaders,
        layout_problems=[*problems, *camera_problems, *robot_problems, *_wrong_totals(info, places, cameras)],
    )


def _find_episodes(catalogue: Catalogue) -> tuple[dict[int, _Place], list[str]]:
    """The episodes that have rows, in the order of their numbers."""
    info, places, problems = catalogue.info, dict[int, _Place](), []
    for path, fields in sorted(find_files(catalogue.root, info.data_path).items()):
        for index, length in _count_rows(path, None if info.shares_files else fields.get("episode_index")):
            if index in places:
                raise UserError(f"Episode {index} is in both {places[index].path} and {path}. Remove one.")
            places[index] = _Place(path, length)
    if rowless := sorted(catalogue.entries.keys() - places.keys()):
        for index in rowless:
            if not (path := catalogue.data_file(index)).exists():
                raise UserError(
                    f"{path} is missing, and episode {index} with it. Restore the file, or take the episode "
                    f"out of the table of episodes in {catalogue.root / 'meta'}."
                )
        problems.append(f"Listed but without rows, and left out: {numbered('episode', rowless)}.")
    if unlisted := sorted(places.keys() - catalogue.entries.keys()):
        # Only the table says where in a shared video an episode lies.
        lost = info.shares_files and any(feature.dtype == "video" for feature in info.features.values())
        places = {index: place for index, place in places.items() if index in catalogue.entries or not lost}
        outcome = "left out" if lost else "read all the same"
        problems.append(f"Not in the table of episodes, and {outcome}: {numbered('episode', unlisted)}.")
    if not places:
        raise UserError(
            f"{catalogue.root} holds no episodes under {info.data_path!r}. Record or restore some."
        )
    return dict(sorted(places.items())), problems


def _count_rows(path: Path, sole_episode: int | None) -> list[tuple[int, int]]:
    """Each episode in a file, with its number of rows."""
    with reading(path):
        length = pq.read_metadata(path).num_rows
        if length == 0:
            return []
        if sole_episode is not None:
            return [(sole_episode, length)]
        owners = integers(read_parquet(path, "episode_index".__eq__), "episode_index")
    indices, lengths = np.unique(owners, return_counts=True)
    return list(zip(indices.tolist(), lengths.tolist(), strict=True))


def _vector_columns(path: Path, columns: list[str]) -> tuple[Column, Column]:
    """The state and the action, with the widths that their rows have."""
    names, complaints = [], []
    for keys, word in ((STATE_KEYS, "state"), (ACTION_KEYS, "action")):
        if present := [key for key in keys if key in columns]:
            names.append(present[0])
        else:
            candidates = [name for name in columns if name.startswith(word) or f".{word}" in name] or columns
            complaints.append(f"It has no column {keys[0]!r}; the candidates are {', '.join(candidates)}.")
    if complaints:
        remedy = "Join the columns that you want under that name."
        raise UserError(f"{path} does not say what to learn from. {' '.join(complaints)} {remedy}")
    with reading(path), pq.ParquetFile(path) as file:
        head = file.read_row_group(0, names, use_threads=False).slice(0, 1)
        state, action = (Column(name, numbers(head, name).shape[1]) for name in names)
    return state, action


def _find_cameras(
    catalogue: Catalogue, episodes: list[int], columns: list[str]
) -> tuple[tuple[str, ...], list[str]]:
    info, cameras = catalogue.info, []
    problems = [f"{key!r} holds depth, and is not read." for key, it in info.features.items() if it.is_depth]
    for camera, key in info.camera_keys().items():
        if info.features[key].dtype == "image":
            lacking = [] if key in columns else episodes
        elif info.video_path:
            lacking = [index for index in episodes if not catalogue.video(index, key).path.exists()]
        else:
            lacking = episodes
        if lacking == episodes:
            problems.append(f"Camera {camera!r} ({key}) is declared and has no files, so it is left out.")
            continue
        cameras.append(camera)
        if lacking:
            problems.append(f"The video of camera {camera!r} is missing for {numbered('episode', lacking)}.")
    return tuple(cameras), problems


def _wrong_totals(info: Info, places: Mapping[int, _Place], cameras: tuple[str, ...]) -> Iterator[str]:
    totals = {"total_episodes": len(places), "total_frames": sum(place.length for place in places.values())}
    if not info.shares_files:
        keys = info.camera_keys()
        totals["total_videos"] = len(places) * sum(info.features[keys[it]].dtype == "video" for it in cameras)
    for name, counted in totals.items():
        if (declared := getattr(info, name)) not in (None, counted):
            yield f"{INFO_FILE} gives {name} as {declared}, and the files make it {counted}."


def _declared_actions(
    path: Path, layout: Layout, first_episode: Callable[[], Episode]
) -> tuple[tuple[ActionDimension, ...] | None, list[str]]:
    if not path.exists():
        return None, []
    declared, state_dim, action_dim = read_json(path, RobotFile), layout.state.width, layout.action.width
    # Scripts that rewrite a dataset's actions copy this file along with the rest.
    if declared.first_episode and declared.first_episode != first_episode().fingerprint:
        return None, [f"The rows have changed since {ROBOT_FILE} was written, so action kinds are inferred."]
    anchors = (None, *range(state_dim))
    if len(declared.actions) != action_dim or any(it.anchor not in anchors for it in declared.actions):
        raise UserError(
            f"{path} does not fit rows of {state_dim} state and {action_dim} action numbers. "
            "Correct it, or delete it to have the action kinds inferred."
        )
    return declared.actions, []
