"""Several policies on the same starts and with the same noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from dejavla.errors import UserError
from dejavla.evaluation.evaluating import EPISODES_PER_TASK, check_counts
from dejavla.evaluation.pairs import holm, paired_difference
from dejavla.evaluation.rates import by_task
from dejavla.evaluation.rollouts import Rollout
from dejavla.evaluation.simulated import Player, plan, rollout_workers
from dejavla.policy.opening import open_policy
from dejavla.uaor.settings import Switches, UAORSettings

_LEVEL = 0.05


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One side of a comparison."""

    name: str
    run: str | Path
    options: Mapping[str, Any] = field(default_factory=dict)  # For the environment, over the common ones.
    uaor: Switches = None
    fires_like: str | None = None  # An earlier arm, at whose rates this one's random trigger fires.


def compare(
    runs: Sequence[str | Path | Arm],
    *,
    env: str,
    episodes: int = EPISODES_PER_TASK,
    seed: int = 0,
    device: str | None = None,
    perturb: str | None = None,
    options: Mapping[str, Any] | None = None,
    execute: int | None = None,
    uaor: Switches = None,
) -> dict[str, Any]:
    """Play the same episodes of the suite `env` with each run, and test each difference.

    With `uaor`, one run is compared with itself under UAOR and under its three controls.
    The other arguments are as for `evaluate`.
    """
    check_counts(episodes, seed)
    arms = _arms([runs] if isinstance(runs, str | Path) else runs, UAORSettings.of(uaor))
    common = {**(options or {}), **({} if perturb is None else {"perturb": perturb})}
    players = [
        Player(open_policy(arm.run).path.resolve(), device, execute, UAORSettings.of(arm.uaor))
        for arm in arms
    ]
    # All are planned first, so that one which does not fit is refused before any has played.
    plans = [
        plan(player, env, episodes, seed, {**common, **arm.options})
        for arm, player in zip(arms, players, strict=True)
    ]
    scores: dict[str, dict[str, Any]] = {}
    played = {}
    with rollout_workers(len(plans[0]), device) as workers:
        for arm, player, trials in zip(arms, players, plans, strict=True):
            if arm.fires_like is not None and player.uaor is not None:
                rates = tuple(scores[arm.fires_like]["uaor"]["rates"])
                player = replace(player, uaor=player.uaor.model_copy(update={"random_rates": rates}))
            played[arm.name], scores[arm.name] = player.play(trials, workers, arm.name)
    differences = [
        {"run": later, "against": earlier, **_difference(played[later], played[earlier])}
        for earlier, later in combinations(played, 2)
    ]
    for each, adjusted in zip(differences, holm([each["p_value"] for each in differences]), strict=True):
        each |= {"adjusted_p_value": adjusted, "within_noise": adjusted >= _LEVEL}
    return {"suite": env, "seed": seed, "options": common, "runs": scores, "differences": differences}


def _arms(runs: Sequence[str | Path | Arm], uaor: UAORSettings | None) -> list[Arm]:
    arms = [run if isinstance(run, Arm) else Arm(name=str(run), run=run) for run in runs]
    if uaor is not None:
        if len(arms) != 1:
            raise UserError("With --uaor, give one run: it is compared with itself and with UAOR's controls.")
        return _uaor_arms(arms[0], uaor)
    if len(arms) < 2:
        raise UserError("Give two or more runs to compare, or one with --uaor.")
    names: list[str] = []
    for arm in arms:
        names.append(f"{arm.name} ({len(names) + 1})" if arm.name in names else arm.name)
    return [replace(arm, name=name) for arm, name in zip(arms, names, strict=True)]


def _uaor_arms(arm: Arm, uaor: UAORSettings) -> list[Arm]:
    def changed(**changes: str) -> UAORSettings:
        return uaor.model_copy(update={"random_rates": None, **changes})

    return [
        replace(arm, name="off", uaor=changed(trigger="off")),
        replace(arm, name="uaor", uaor=uaor),
        replace(arm, name="always", uaor=changed(trigger="always")),
        replace(arm, name="random", uaor=changed(trigger="random"), fires_like="uaor"),
        replace(arm, name="no content", uaor=uaor.model_copy(update={"content": "none"})),
    ]


def _difference(first: Sequence[Rollout], second: Sequence[Rollout]) -> dict[str, Any]:
    def of(ours: Sequence[Rollout], theirs: Sequence[Rollout]) -> dict[str, Any]:
        """An episode in which the simulator crashed for either is left out."""
        pairs = zip(ours, theirs, strict=True)
        return paired_difference(
            [(a.success, b.success) for a, b in pairs if a.error is None and b.error is None]
        )

    others = by_task(second)
    return of(first, second) | {
        "tasks": {task: of(own, others[task]) for task, own in by_task(first).items()}
    }
