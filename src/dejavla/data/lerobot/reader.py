"""Opening a LeRobot folder. Where the files and the declarations disagree, the files win."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dejavla.data.clips import ClipFault, Stamp
from dejavla.data.columns import rate_of
from dejavla.data.dataset import Dataset, LostEpisodes, numbered
from dejavla.data.decoding import timeline_of
from dejavla.data.lerobot.catalogue import Catalogue, read_catalogue
from dejavla.data.lerobot.info import INFO_FILE, ROBOT_FILE, Info, RobotFile
from dejavla.data.lerobot.rows import DataFile, Layout
from dejavla.data.lerobot.vectors import choose_vectors
from dejavla.data.selection import Selection, flag
from dejavla.data.tables import integers, numbers, read_json, read_parquet, reading
from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Episode

_SAME_RATE = 1.25  # A recorder that lags by less than this factor has only drifted.


class _Place(NamedTuple):
    path: Path
    length: int


class _Cameras(NamedTuple):
    declared: dict[str, str]  # The feature of each wanted one.
    present: tuple[str, ...]
    embedded: frozenset[str]  # The features that are columns.
    problems: list[str]
    faults: list[str]


def read_lerobot(root: Path, source: str, selection: Selection) -> Dataset:
    catalogue = read_catalogue(root)
    info = catalogue.info
    places, problems = _find_episodes(catalogue, selection)
    wanted = selection.pick_episodes(places.keys() | catalogue.listed, source)
    if not (indices := [index for index in wanted if index in places]):
        raise UserError(f"{root} holds no episodes under {info.data_path!r}. Record or restore some.")
    first_file = places[indices[0]].path
    vectors = choose_vectors(catalogue, first_file, selection)
    cameras = _find_cameras(catalogue, indices, first_file, source, selection)
    fps, rate_problems = _find_rate(catalogue, indices[0], first_file, cameras, selection.fps)
    layout = Layout(
        catalogue=catalogue,
        state=vectors.state,
        action=vectors.action,
        cameras=cameras.present,
        camera_keys=cameras.declared,
        embedded=cameras.embedded,
        fps=fps,
        instruction=selection.instruction or "",
    )
    files = {it.path: DataFile(it.path, layout, None if info.shares_files else n) for n, it in places.items()}
    loaders = {index: cache(partial(files[place.path].episode, index)) for index, place in places.items()}
    declared_actions = None
    if not (selection.state or selection.action):
        declared_actions, robot_problems = _declared_actions(root / ROBOT_FILE, layout, loaders[min(loaders)])
        problems += robot_problems
    if not (
        selection.only_episodes or selection.skip_episodes or selection.cameras or selection.skip_cameras
    ):
        problems += _wrong_totals(info, places, cameras)
    return Dataset(
        source=source,
        format=f"lerobot_{info.codebase_version}",
        robot_type=info.robot_type if isinstance(info.robot_type, str) else None,
        fps=selection.fps or fps,
        cameras=cameras.present,
        state_names=vectors.state_names,
        action_names=vectors.action_names,
        declared_actions=declared_actions,
        relative_actions=vectors.relative_actions,
        indices=indices,
        loaders=[loaders[index] for index in indices],
        layout_problems=[
            *catalogue.problems,
            *problems,
            *vectors.problems,
            *cameras.problems,
            *rate_problems,
        ],
        layout_faults=[*vectors.faults, *cameras.faults],
    )


def _find_episodes(catalogue: Catalogue, selection: Selection) -> tuple[dict[int, _Place], list[str]]:
    """The episodes that have rows, in the order of their numbers."""
    info, places, problems = catalogue.info, dict[int, _Place](), []
    lost: dict[int, str] = {}
    for path, fields in catalogue.data_files.items():
        sole_episode = None if info.shares_files else fields.get("episode_index")
        try:
            counts = _count_rows(path, sole_episode)
        except UserError as error:
            declared = [index for index in catalogue.entries if catalogue.data_file(index) == path]
            if not (inside := declared if sole_episode is None else [sole_episode]):
                # A recording that was interrupted, before the file and its table of episodes were closed.
                problems.append(f"{path} is damaged and holds no listed episode, so it is left out.")
            lost |= dict.fromkeys(inside, str(error))
            continue
        for index, length in counts:
            if index in places:
                raise UserError(f"Episode {index} is in both {places[index].path} and {path}. Remove one.")
            places[index] = _Place(path, length)
    for index in sorted(catalogue.entries.keys() - places.keys() - lost.keys()):
        if (path := catalogue.data_file(index)) not in catalogue.data_files:
            lost[index] = f"{path} is missing. Restore it, or copy or download the dataset again."
    if needed := sorted(filter(selection.keeps, lost)):
        raise LostEpisodes(lost[needed[0]], needed)
    if rowless := sorted(catalogue.entries.keys() - places.keys() - lost.keys()):
        problems.append(f"Listed but without rows, and left out: {numbered('episode', rowless)}.")
    if unlisted := sorted(places.keys() - catalogue.entries.keys()):
        # Only the table says where in a shared video an episode lies.
        unplaced = info.shares_files and any(feature.dtype == "video" for feature in info.features.values())
        places = {index: it for index, it in places.items() if index in catalogue.entries or not unplaced}
        outcome = "left out" if unplaced else "read all the same"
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


def _find_cameras(
    catalogue: Catalogue, episodes: Sequence[int], first_file: Path, source: str, selection: Selection
) -> _Cameras:
    info, keys = catalogue.info, catalogue.camera_keys
    with reading(first_file):
        # Whatever their declared type. Early versions keep a video's path and time in its column.
        embedded = frozenset(it.name for it in pq.read_schema(first_file) if _holds_pictures(it.type))
    picked = selection.pick_cameras(list(keys), source)
    present = tuple(
        camera
        for camera, stored in picked.items()
        if keys[stored] in embedded
        or (info.video_path and any(catalogue.video(index, keys[stored]).path.exists() for index in episodes))
    )
    problems = [
        f"{key!r} holds depth, and is not read." for key, it in info.features.items() if it.is_depth(key)
    ]
    faults, lost = [], [camera for camera in picked if camera not in present]
    remedy = flag("skip-cameras", *(lost if present else ["all"]))
    for camera in lost:
        key = keys[picked[camera]]
        finding = f"Camera {camera!r} ({key}) is declared and has no files"
        # One declared under a second spelling, such as egoview beside ego_view, has lost nothing.
        if _letters(picked[camera]) in (_letters(picked[it]) for it in present) and not selection.cameras:
            problems.append(f"{finding}, so it is left out.")
        else:
            example = f", such as {catalogue.video(episodes[0], key).path}" if info.video_path else ""
            faults.append(f"{finding}{example}. Restore its videos, or do without: {remedy}")
    return _Cameras({camera: keys[it] for camera, it in picked.items()}, present, embedded, problems, faults)


def _holds_pictures(kind: pa.DataType) -> bool:
    binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return bool(binary or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _find_rate(
    catalogue: Catalogue, episode: int, path: Path, cameras: _Cameras, given: float | None
) -> tuple[float, list[str]]:
    """The declared rate, unless the timestamps tick at another and no video speaks for the declared one."""
    declared, measured, filmed = catalogue.info.fps, _rate_of_rows(path), None
    if declared and (not measured or _agree(declared, measured)):
        return declared, []
    if not measured:
        if given:
            return given, []
        raise UserError(f"{catalogue.root / INFO_FILE} gives no usable fps, nor do the rows. Give --fps.")
    for key in [
        cameras.declared[it] for it in cameras.present if cameras.declared[it] not in cameras.embedded
    ][:1]:
        with suppress(ClipFault, OSError, ZeroDivisionError):
            filmed = 1 / timeline_of(Stamp.of(catalogue.video(episode, key).path)).period
    rate = declared if declared and filmed and _agree(declared, filmed) else measured
    problem = (
        f"{INFO_FILE} gives {f'fps as {declared:g}' if declared else 'no usable fps'}, and the timestamps "
        f"make it {measured:g}. {rate:g} is used; --fps sets another."
    )
    return rate, [] if given else [problem]


def _rate_of_rows(path: Path) -> float | None:
    try:
        return rate_of(numbers(read_parquet(path, "timestamp".__eq__).slice(0, 300), "timestamp")[:, 0])
    except ValueError:
        return None


def _agree(one: float, other: float) -> bool:
    return 1 / _SAME_RATE < one / other < _SAME_RATE


def _wrong_totals(info: Info, places: Mapping[int, _Place], cameras: _Cameras) -> Iterator[str]:
    totals = {"total_episodes": len(places), "total_frames": sum(place.length for place in places.values())}
    if not info.shares_files:
        filmed = sum(cameras.declared[it] not in cameras.embedded for it in cameras.present)
        totals["total_videos"] = len(places) * filmed
    for name, counted in totals.items():
        if (declared := getattr(info, name)) not in (None, counted):
            yield f"{INFO_FILE} gives {name} as {declared}, and the files make it {counted}."


def _declared_actions(
    path: Path, layout: Layout, first_episode: Callable[[], Episode]
) -> tuple[tuple[ActionDimension, ...] | None, list[str]]:
    if not path.exists():
        return None, []
    declared, state_dim, action_dim = read_json(path, RobotFile), layout.state.width, layout.action.width
    fingerprint = None
    with suppress(UserError):  # That episode's own fault is told when it is wanted.
        fingerprint = first_episode().fingerprint
    # Scripts that rewrite a dataset's actions copy this file along with the rest.
    if declared.first_episode and declared.first_episode != fingerprint:
        return None, [f"The rows have changed since {ROBOT_FILE} was written, so action kinds are inferred."]
    anchors = (None, *range(state_dim))
    if len(declared.actions) != action_dim or any(it.anchor not in anchors for it in declared.actions):
        raise UserError(
            f"{path} does not fit rows of {state_dim} state and {action_dim} action numbers. "
            "Correct it, or delete it to have the action kinds inferred."
        )
    return declared.actions, []
