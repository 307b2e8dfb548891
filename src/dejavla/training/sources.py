"""Open the user's datasets, and sort them into robots and video."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dejavla.console import say
from dejavla.data import Dataset, infer_robot, open_datasets, require_sound
from dejavla.errors import UserError
from dejavla.methods import BASELINE
from dejavla.schema import ActionKind, Episode, Robot
from dejavla.training.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class Source:
    """Episodes that are drawn from as one."""

    episodes: Sequence[Episode]
    weight: float = 1.0
    fps: float = 0.0  # Of video. A robot has its own.


@dataclass(frozen=True, kw_only=True)
class Demonstrations:
    """All that one robot was shown."""

    name: str
    robot: Robot
    sources: Sequence[Source]
    is_target: bool = True

    @property
    def episodes(self) -> list[Episode]:
        return [episode for source in self.sources for episode in source.episodes]


@dataclass(frozen=True, kw_only=True)
class Mixture:
    addresses: tuple[str, ...]  # As the user gave them.
    robots: Sequence[Demonstrations]
    videos: Sequence[Source] = ()


def open_mixture(addresses: Sequence[str | Path], settings: TrainSettings) -> Mixture:
    if not addresses:
        raise UserError("Give at least one dataset to train on.")
    if settings.weights and len(settings.weights) != len(addresses):
        raise UserError(
            f"--weights has {len(settings.weights)} numbers. Give one for each DATA: {len(addresses)}."
        )
    # Rests stay in the episodes, which memory sees whole, and are only never drawn. Kinds go by robot.
    datasets = open_datasets(addresses, settings.changed(trim_idle=False, action_kinds={}))
    for dataset in datasets:
        require_sound(dataset, among_others=len(datasets) > 1)
    weights = dict(zip(datasets, settings.weights, strict=False))
    videos = [dataset for dataset in datasets if not dataset.action_names]
    if len(videos) == len(datasets):
        if settings.train_policy:
            raise UserError(
                f"{', '.join(map(str, addresses))} holds only video and no actions. "
                "That can train a tokenizer, but not a policy. Add a robot's demonstrations, or train the "
                "tokenizer alone for a later --from: add --no-train-policy, with a method that learns from "
                "video."
            )
        groups, videos = {"video": videos}, []
    else:
        groups = _group([dataset for dataset in datasets if dataset.action_names], settings)
    if unknown := [name for name in settings.target if name not in groups]:
        raise UserError(f"--target names {unknown[0]!r}. Choose from the robots: {', '.join(groups)}.")

    def sources(members: Sequence[Dataset]) -> list[Source]:
        """By default a robot weighs as the root of its frames, so that a small dataset is not drowned."""
        if weights:
            return [Source(episodes=list(each), weight=weights[each], fps=each.fps) for each in members]
        episodes = [episode for each in members for episode in each]
        return [Source(episodes=episodes, weight=math.sqrt(sum(map(len, episodes))), fps=members[0].fps)]

    kinds = _kinds_by_robot(settings.action_kinds, groups)
    robots = [
        Demonstrations(
            name=name,
            robot=infer_robot(members[0], kinds[name]),
            sources=sources(members),
            is_target=name in settings.target or not settings.target,
        )
        for name, members in groups.items()
    ]
    return Mixture(
        addresses=tuple(dataset.source for dataset in datasets),
        robots=robots,
        videos=[source for dataset in videos for source in sources([dataset])],
    )


def suited(settings: TrainSettings, mixture: Mixture) -> TrainSettings:
    """Without any camera only the plain default backbone can learn, so that is then the default."""
    if any(shown.robot.cameras for shown in mixture.robots):
        return settings
    plain = TrainSettings.model_fields["backbone"].default
    asked = settings.methods and settings.model_fields_set & {"method", *settings.methods}
    if asked or settings.backbone != plain:
        raise UserError(
            f"{settings.method if asked else settings.backbone} needs pictures, and "
            f"{', '.join(mixture.addresses)} gives none. "
            f"Train on the state alone with --method {BASELINE} --backbone {plain}."
        )
    say(f"There are no cameras, so the policy learns from the state alone, with --method {BASELINE}.")
    return settings.parse(settings.model_dump() | {"method": BASELINE})


def _group(datasets: Sequence[Dataset], settings: TrainSettings) -> dict[str, list[Dataset]]:
    """By the robot's name. Unless --robots tells, datasets that describe a robot alike are of one robot."""
    if settings.robots and len(settings.robots) != len(datasets):
        raise UserError(
            f"--robots has {len(settings.robots)} names. "
            f"Give one for each DATA with actions: {len(datasets)}."
        )
    groups: dict[str, list[Dataset]] = {}
    for place, dataset in enumerate(datasets):
        differences = {
            name: _difference(members[0], dataset, bool(settings.robots)) for name, members in groups.items()
        }
        if settings.robots:
            name = settings.robots[place]
            if differences.get(name):
                raise UserError(f"--robots calls both {name!r}, but {differences[name]}. Name them apart.")
        else:
            alike = [name for name, difference in differences.items() if not difference]
            name = alike[0] if alike else _unused(Path(dataset.source).resolve().name, groups)
        groups.setdefault(name, []).append(dataset)
    return groups


def _difference(first: Dataset, second: Dataset, named: bool) -> str | None:
    def traits(dataset: Dataset) -> dict[str, object]:
        return {
            "state names": dataset.state_names,
            "action names": dataset.action_names,
            "fps": dataset.fps,
            "cameras": sorted(dataset.cameras),
            "robot type": dataset.robot_type,
            "kinds of action": dataset.declared_actions and [each.kind for each in dataset.declared_actions],
        }

    for (what, ours), theirs in zip(traits(first).items(), traits(second).values(), strict=True):
        # Recorders spell one robot's type in several ways, so the user's word outranks it.
        if None not in (ours, theirs) and not (named and what == "robot type") and ours != theirs:
            return f"they differ in their {what}: {first.source} has {ours}, {second.source} has {theirs}"
    return None


def _unused(name: str, taken: Mapping[str, object]) -> str:
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 2))]
    return next(each for each in candidates if each not in taken)


def _kinds_by_robot(
    kinds: Mapping[str, ActionKind], groups: Mapping[str, Sequence[Dataset]]
) -> dict[str, dict[str, ActionKind]]:
    """With several robots, an action is given as ROBOT/ACTION, or by a name that only its owners have."""
    found: dict[str, dict[str, ActionKind]] = {name: {} for name in groups}
    for key, kind in kinds.items():
        owners = {name: key for name, (first, *_) in groups.items() if key in first.action_names}
        owners = owners or {name: key[len(name) + 1 :] for name in groups if key.startswith(f"{name}/")}
        if not owners and len(groups) > 1:
            raise UserError(
                f"--action-kinds names {key!r}. Say whose it is, as in {next(iter(groups))}/{key}."
            )
        for name, action in (owners or dict.fromkeys(groups, key)).items():
            found[name][action] = kind
    return found
