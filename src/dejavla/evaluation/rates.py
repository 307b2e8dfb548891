"""Success rates, with their uncertainty."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import scipy

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.evaluation.rollouts import Rollout
from dejavla.sim.catalog import find_tasks


def summarise(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """The success rate over all episodes and for each task."""
    crashes = Counter(rollout.error for rollout in rollouts if rollout.error is not None)
    causes = "; ".join(f"{count} x {error}" for error, count in crashes.most_common(3))
    if crashes.total() == len(rollouts):
        raise UserError(
            f"No episode finished, so there is no score. The simulator raised: {causes}. "
            "Check the environment's options and the installation of dejavla[sim]."
        )
    if crashes:
        say(f"Not scored: the simulator crashed in {crashes.total()} of {len(rollouts)} episodes ({causes}).")
    tasks = {
        task: _success_rate(group)
        | {"failures": dict(Counter(each.failure for each in group if each.failure))}
        for task, group in by_task(rollouts).items()
    }
    return _success_rate(rollouts) | {"tasks": tasks} | _by_group(rollouts)


def by_task(rollouts: Sequence[Rollout]) -> dict[str, list[Rollout]]:
    several_suites = len({rollout.trial.task.suite for rollout in rollouts}) > 1
    groups: dict[str, list[Rollout]] = {}
    for rollout in rollouts:
        task = rollout.trial.task
        groups.setdefault(str(task) if several_suites else task.name, []).append(rollout)
    return groups


def wilson_interval(successes: int, episodes: int) -> list[float]:
    """The 95% interval, [low, high]. Unlike the normal one, it has a width at 0% and at 100%."""
    return [
        float(end) for end in scipy.stats.binomtest(successes, episodes).proportion_ci(0.95, method="wilson")
    ]


def rate(successes: int, episodes: int) -> dict[str, Any]:
    return {
        "success": successes / episodes if episodes else None,
        "interval": wilson_interval(successes, episodes) if episodes else None,
        "episodes": episodes,
    }


def _by_group(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Each group's rate and their plain mean, if every task of a suite with groups was scored."""
    first = rollouts[0].trial.task
    scored = {rollout.trial.task for rollout in rollouts if rollout.error is None}
    if first.group is None or scored != set(find_tasks(first.suite)):
        return {}
    groups = {
        name: _success_rate([rollout for rollout in rollouts if rollout.trial.task.group == name])
        for name, _ in Counter(task.group for task in find_tasks(first.suite)).most_common()
    }
    return {"groups": groups, "group_mean": fmean(group["success"] for group in groups.values())}


def _success_rate(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Episodes in which the simulator crashed say nothing of the policy, and are counted apart."""
    outcomes = [rollout.success for rollout in rollouts if rollout.error is None]
    return rate(sum(outcomes), len(outcomes)) | {"errors": len(rollouts) - len(outcomes)}
