"""Score a run in a simulator or on recordings, and keep the result with the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dejavla.console import say
from dejavla.data import Selection
from dejavla.errors import UserError
from dejavla.evaluation.html import report
from dejavla.evaluation.offline import score_on_data
from dejavla.evaluation.saving import evaluation_name, save_evaluation
from dejavla.evaluation.simulated import Player, score_in_env
from dejavla.policy import Run, load
from dejavla.policy.opening import open_policy
from dejavla.uaor.settings import Switches, UAORSettings

EPISODES_PER_TASK = 20


def check_counts(episodes: int | None, seed: int) -> None:
    if episodes is not None and episodes < 1:
        raise UserError(f"episodes must be at least 1, got {episodes}.")
    if not 0 <= seed < 2**63:
        raise UserError(f"seed must be from 0 to 2**63 - 1, got {seed}.")


def evaluate(
    run: str | Path,
    *,
    env: str | None = None,
    data: str | Path | None = None,
    episodes: int | None = None,
    seed: int = 0,
    device: str | None = None,
    perturb: str | None = None,
    videos: int = 1,
    options: Mapping[str, Any] | None = None,
    execute: int | None = None,
    robot: str | None = None,
    uaor: Switches = None,
    **selection: Any,
) -> dict[str, Any]:
    """Score `run` in the suite `env` or on the dataset `data`, save the result and update the report.

    With `env`, `episodes` and `videos` count per task, `options` go to each environment, and `execute`
    is the number of actions that are run from each chunk. `perturb` is as in `camera,light=0.5`.
    `robot` names one of a run's several, where the suite or the data does not tell. `uaor` is as for `load`.
    With `data`, `selection` holds the fields of `Selection`.
    """
    check_counts(episodes, seed)
    if videos < 0:
        raise UserError(f"videos must be 0 or more, got {videos}.")
    folder = open_policy(run)
    if not isinstance(folder, Run):
        videos = 0
    if perturb is not None:
        options = {**(options or {}), "perturb": perturb}
    settings: dict[str, Any]
    named = {"robot": robot} if robot else {}
    switches = UAORSettings.of(uaor)
    if env is not None and data is None:
        if selection:
            raise UserError(
                f"{next(iter(selection))} is no setting of a simulator's evaluation. Leave it out."
            )
        episodes = episodes or EPISODES_PER_TASK
        settings = {"options": dict(options or {}), "execute": execute} | named
        player = Player(folder.path.resolve(), device, execute, switches, robot)
        result, clips = score_in_env(player, env, episodes, seed, videos, options or {})
        kind, subject = "env", env
    elif data is not None and env is None:
        if options or execute is not None:
            raise UserError(
                "perturb, options and execute apply to simulators only. Leave them out when scoring on data."
            )
        policy = load(folder.path, device, uaor=switches, robot=robot)
        result, clips = score_on_data(policy, data, episodes, seed, **selection), None
        if switches is not None:
            result["uaor"] = {"settings": switches.changed}
        kind, subject = "data", str(Path(data).resolve() if Path(data).exists() else data)
        settings = {"data": subject} | named
        if selection:
            settings["selection"] = Selection.parse(selection).model_dump(mode="json", exclude_defaults=True)
    else:
        raise UserError("Give exactly one of env (a simulated suite) and data (a dataset).")

    if not isinstance(folder, Run):  # Another program's checkpoint is only read.
        return result
    switched = {} if switches is None else {"uaor": switches.changed}
    name = evaluation_name(subject, seed, settings | {"episodes": episodes} | switched)
    try:
        save_evaluation(folder.evaluations, name, {"kind": kind, **settings, **result}, clips)
        report(folder.path)
    except OSError as error:
        say(f"The result could not be kept in {folder.path}: {error}. Evaluate a writable copy to keep it.")
    return result
