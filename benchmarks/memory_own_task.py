"""A memory task as a user might bring it: one camera, a two-number action, no labels and no flags.

    python benchmarks/memory_own_task.py [--methods NAME ...]

One of three lamps flashes while a pointer travels to a dock, where it waits for a varying time until a door
opens. It must then go to the lamp that flashed.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tyro
from trials import record, train

import dejavla
from dejavla.data import write_dataset
from dejavla.evaluation.rates import rate
from dejavla.schema import ActionDimension, Recording, Robot

INSTRUCTION = "dock, then go to the lamp that flashed"
ROBOT = Robot(
    cameras=("top",),
    state_names=("x", "y"),
    actions=(ActionDimension("dx", "delta"), ActionDimension("dy", "delta")),
    fps=10,
)
LAMPS, DOCK = np.array([[-0.7, 0.7], [0, 0.7], [0.7, 0.7]]), np.array([0, -0.3])
SPEED, REACH, LIMIT = 0.07, 0.12, 120
DEMONSTRATIONS, EPISODES = 60, 100
_PLACES = np.stack(np.meshgrid(*[np.linspace(-1, 1, 96)] * 2), axis=-1)


class World:
    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.lamp, self.step = seed % len(LAMPS), 0
        self.pointer = random.uniform((-0.8, -0.9), (0.8, -0.7))
        self.flash = random.integers(2, 6) + np.arange(8)
        self.opens_at = random.integers(34, 44)

    def observe(self) -> dict:
        picture = np.full((96, 96, 3), 40, np.uint8)
        for lamp, place in enumerate(LAMPS):
            lit = lamp == self.lamp and self.step in self.flash
            picture[np.linalg.norm(_PLACES - place, axis=-1) < REACH] = (250, 220, 40) if lit else 110
        if self.step < self.opens_at:
            picture[46:50] = (200, 40, 40)
        picture[np.linalg.norm(_PLACES - self.pointer, axis=-1) < 0.08] = (60, 140, 255)
        return {"images": {"top": picture}, "state": self.pointer.astype(np.float32)}

    def expert(self) -> np.ndarray:
        way = (DOCK if self.step < self.opens_at else LAMPS[self.lamp]) - self.pointer
        return way * SPEED / max(np.linalg.norm(way), SPEED)

    def move(self, action: np.ndarray) -> bool | None:
        """The outcome, once there is one."""
        self.pointer, self.step = self.pointer + action, self.step + 1
        reached = np.flatnonzero(np.linalg.norm(LAMPS - self.pointer, axis=1) < REACH)
        if self.step >= LIMIT or (self.step < self.opens_at and self.pointer[1] > -0.1):
            return False
        return bool(reached[0] == self.lamp) if len(reached) else None


def demonstrate(seed: int) -> Recording:
    world, seen, actions = World(seed), [], []
    while not actions or world.move(actions[-1]) is None:
        seen.append(world.observe())
        actions.append(world.expert())
    return Recording(
        index=seed,
        instruction=INSTRUCTION,
        states=np.stack([each["state"] for each in seen]),
        actions=np.array(actions, np.float32),
        pictures={"top": np.stack([each["images"]["top"] for each in seen])},
    )


def succeeds(policy, seed: int) -> bool:
    world, controller = World(seed), policy.start(INSTRUCTION, seed)
    while (outcome := world.move(controller.step(world.observe()))) is None:
        pass
    return outcome


def trial(work: Path, method: str) -> dict:
    data, run = work / "own-task", work / f"run-own-task-{method}"
    if not data.exists():
        write_dataset(data, map(demonstrate, range(DEMONSTRATIONS)), ROBOT)
    training = train(data, run, "--method", method)
    policy = dejavla.load(run, "cpu")
    successes = sum(succeeds(policy, 10_000 + episode) for episode in range(EPISODES))
    return {"training": training, "score": rate(successes, EPISODES), "guess": 1 / len(LAMPS)}


def main(methods: tuple[str, ...] = ("mapwam", "flow"), work: Path = Path("runs/benchmarks")) -> None:
    for method in methods:
        record("memory", work, f"own-task-{method}", partial(trial, work, method))


if __name__ == "__main__":
    tyro.cli(main)
