"""A run's files as checked values. One that is damaged costs the report a section, not the whole page."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from dejavla.console import say
from dejavla.data.lerobot.appender import OUTCOMES
from dejavla.errors import UserError
from dejavla.policy import Run
from dejavla.policy.calibration import Calibration

Value = TypeVar("Value")


class Log(TypedDict):
    stage: str
    update: int
    seconds: FiniteFloat
    learning_rate: FiniteFloat
    train: dict[str, float]
    held_out: NotRequired[dict[str, float]]


class Gallery(TypedDict):
    kind: Literal["gallery"]
    title: str
    caption: str
    columns: list[str]
    rows: dict[str, list[str]]  # PNG files in base64.


class Timeline(TypedDict):
    kind: Literal["timeline"]
    title: str
    caption: str
    curves: dict[str, list[float]]
    events: dict[str, list[bool]]


class Rate(TypedDict):
    success: float | None
    interval: tuple[float, float] | None
    episodes: int
    errors: int


class TaskRate(Rate):
    failures: dict[str, int]


class Readings(TypedDict):
    """UAOR's, of one chunk."""

    layers: list[int]
    entropy: list[FiniteFloat]
    fired: list[bool]


@with_config(ConfigDict(extra="allow"))
class Note(TypedDict):
    """What a controller told of one chunk. Its other keys are the methods' own."""

    step: int
    uaor: NotRequired[Readings]


class Rollout(TypedDict):
    task: str
    episode: int
    success: bool
    steps: int
    instruction: str
    video: Annotated[str, Field(pattern=r"^[^/\\]+\.mp4$")]  # A file beside the evaluation.
    seconds_per_step: float
    trace: list[Note]


class Reinjected(TypedDict):
    settings: dict[str, Any]
    rates: NotRequired[list[float]]
    failure_auroc: NotRequired[float | None]


class Entropies(TypedDict):
    episode: int
    instruction: str
    steps: int
    trace: Annotated[list[Note], Field(min_length=1)]


class Findings(TypedDict):
    """Of UAOR's calibration. Each list has an entry for each of the layers."""

    observations: int
    held_out: bool
    surprise: float | None
    surprise_of_frequencies: float | None
    error_correlation: float | None
    layers: list[int]
    entropy: list[float]
    thresholds: list[float]
    rates: list[float]
    change: list[float]
    alignment: list[float]
    timeline: Entropies


class Outcome(TypedDict):
    """A trial on a real robot."""

    episode: int
    instruction: str
    success: bool | None
    note: str
    date: str
    steps: int
    seconds_per_step: float
    trace: list[Note]


class Simulated(Rate):
    kind: Literal["env"]
    date: str
    suite: str
    seed: int
    mujoco: str
    options: dict[str, Any]
    execute: int | None
    tasks: dict[str, TaskRate]
    groups: NotRequired[dict[str, Rate]]
    group_mean: NotRequired[float]
    rollouts: list[Rollout]
    uaor: NotRequired[Reinjected]


class Offline(TypedDict):
    kind: Literal["data"]
    date: str
    data: str
    seed: int
    mse: FiniteFloat
    baseline_mse: FiniteFloat
    baseline: str
    baselines: dict[str, FiniteFloat]
    controls: dict[str, FiniteFloat]
    episodes: int
    moments: int
    horizon: int
    samples: int
    uaor: NotRequired[Reinjected]


_OUTCOME = TypeAdapter(Outcome)
_LOG = TypeAdapter(Log)
_FINDINGS = TypeAdapter(Findings)
_EXHIBITS = TypeAdapter(list[Gallery | Timeline])
_EVALUATION: TypeAdapter[Simulated | Offline] = TypeAdapter(Simulated | Offline)


@dataclass(frozen=True, kw_only=True)
class Records:
    logs: list[Log]
    exhibits: list[Gallery | Timeline]
    simulated: list[Simulated]  # Those of most episodes first, then the newest.
    offline: list[Offline]
    trials: dict[str, dict[Path, Outcome]]  # By the name of their folder, then by file.
    calibration: Findings | None
    unreadable: list[str]  # Files, relative to the run.


def read_records(run: Run) -> Records:
    unreadable = []

    def read(path: Path, parse: Callable[[bytes], Value]) -> Value | None:
        if not path.exists():
            return None
        try:
            return parse(path.read_bytes())
        except (OSError, ValidationError, UserError):
            say(f"The report leaves out {path}, which is damaged or cannot be read.")
            unreadable.append(path.relative_to(run.path).as_posix())
            return None

    logs = read(run.metrics, lambda text: list(map(_LOG.validate_json, text.splitlines())))
    exhibits = read(run.exhibits, _EXHIBITS.validate_json)
    calibration = read(
        run.calibration, lambda _: _FINDINGS.validate_python(Calibration.findings_in(run.path))
    )
    # Hidden files are the drafts of writers at work.
    found = (read(path, _EVALUATION.validate_json) for path in sorted(run.evaluations.glob("[!.]*.json")))
    evaluations = sorted(filter(None, found), key=lambda each: (each["episodes"], each["date"]), reverse=True)
    trials: dict[str, dict[Path, Outcome]] = {}
    for path in sorted(run.trials.glob(f"*/{OUTCOMES}/[!.]*.json")):
        if outcome := read(path, _OUTCOME.validate_json):
            trials.setdefault(path.parents[1].name, {})[path] = outcome
    return Records(
        logs=logs or [],
        exhibits=exhibits or [],
        simulated=[each for each in evaluations if each["kind"] == "env"],
        offline=[each for each in evaluations if each["kind"] == "data"],
        trials=trials,
        calibration=calibration,
        unreadable=unreadable,
    )
