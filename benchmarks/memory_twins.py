"""Give a `mapwam` policy the memory of a twin episode, and count how often its choice follows the twin.

    python benchmarks/memory_twins.py RUN [--pairs N]

Twins share their layout and differ in their secret. The policy plays both up to the choice that needs memory.
The twin's controller then goes on in the other episode's scene, where the twin's rules judge it. As a
control, the episode's own controller is judged by those rules too. A pair counts only if both its episodes
reach the choice, so quote `reached` beside the rates.
"""

import copy
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import tyro
from trials import record

import dejavla
from dejavla.evaluation.rates import rate
from dejavla.sim.memory import make
from dejavla.sim.memory.rules import Place, Procedure
from dejavla.sim.seeds import Purpose, episode_seed

# The segments before the choice, and the commitments among them. In the other tasks, twins differ in their
# scene or in no single choice.
CHOICES = {
    "put_back": (2, 2),
    "which_moved": (2, 2),
    "uncover_in_order": (3, 3),
    "match_sample": (2, 0),
    "swap_poses": (2, 2),
}


def twin_secret(env, random: np.random.Generator):
    """One for which the right choice is another."""
    if env.name == "swap_poses":  # Only the blue piece's pose is still to be recalled.
        *red, y, yaw = env.secret
        return (*red, -y, yaw - np.sign(yaw) * np.radians(60))
    others = [
        secret
        for secret in env.secrets
        if (
            secret.index("red") != env.secret.index("red")
            if isinstance(secret, tuple)
            else secret != env.secret
        )
    ]
    return others[random.integers(len(others))]


def approach(policy, env, seed: int, secret=None):
    """Play up to the choice. Gives a controller that has seen all steps before it, and its observation."""
    observation, _ = env.reset(seed=seed, options=None if secret is None else {"secret": secret})
    scout, behind = (policy.start(env.instruction, seed) for _ in range(2))
    segments, commitments = CHOICES[env.name]
    while env.rules.outcome is None:
        action = scout.step(observation)
        if scout.trace["segments_finished"] == segments:
            # If an earlier commitment were still due, the next one would need no memory.
            return (behind, observation) if env.rules.progress == commitments else None
        behind.step(observation)
        observation = env.step(action)[0]
    return None


def judge_as(env, twin) -> None:
    """From now on, what is right in `env` is what would be right in `twin`."""
    env.rules, env.spots, env.secret = copy.deepcopy((twin.rules, twin.spots, twin.secret))
    if env.name == "which_moved":  # The pucks look alike, but each lies where its namesake does not.
        env.rules = Procedure([Place("first", "centre")], [Place("first", twin.secret)])


def obeys(env, controller, observation) -> bool:
    """Whether the next commitment is right."""
    before = env.rules.progress
    while env.rules.outcome is None and env.rules.progress == before:
        observation = env.step(controller.step(observation))[0]
    return env.rules.progress > before


def try_pair(policy, own, twin, seed: int) -> dict[str, bool] | None:
    own.reset(seed=seed)
    secret = twin_secret(own, np.random.default_rng(seed))
    if not (in_twin := approach(policy, twin, seed, secret)) or not (in_own := approach(policy, own, seed)):
        return None
    judge_as(own, twin)
    outcomes = {"twin_alone": obeys(twin, *in_twin), "own_memory": obeys(own, *in_own)}
    memory, (_, observation) = approach(policy, twin, seed, secret)[0], approach(policy, own, seed)
    judge_as(own, twin)
    return outcomes | {"twin_memory": obeys(own, memory, observation)}


def trial(run: Path, pairs: int, seed: int) -> dict:
    torch.set_num_threads(1)
    policy, counts = dejavla.load(run, "cpu"), {}
    for task in CHOICES:
        own, twin = make(task), make(task)
        if own.instruction not in policy.instructions:
            continue
        own.render_on_demand = twin.render_on_demand = True
        counts[task] = Counter()
        for pair in range(pairs):
            if outcomes := try_pair(policy, own, twin, episode_seed(Purpose.EVALUATION, seed, task, pair)):
                both = outcomes["twin_alone"] and outcomes["twin_memory"]
                counts[task].update(outcomes | {"reached": True, "twin_alone_and_twin_memory": both})
        print(task, dict(counts[task]))
    total = sum(counts.values(), Counter())
    return {
        "pairs": pairs,
        "tasks": {task: {name: int(count) for name, count in own.items()} for task, own in counts.items()},
        "follows_twin": rate(total["twin_memory"], total["reached"]),
        "follows_twin_where_right_alone": rate(total["twin_alone_and_twin_memory"], total["twin_alone"]),
        "control": rate(total["own_memory"], total["reached"]),
    }


def main(run: Path, /, pairs: int = 25, seed: int = 0, work: Path = Path("runs/benchmarks")) -> None:
    record("memory", work, f"twins-{run.name}", lambda: trial(run, pairs, seed))


if __name__ == "__main__":
    tyro.cli(main)
