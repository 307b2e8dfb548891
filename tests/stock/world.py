"""A toy robot whose every observation depends on all its actions so far. It needs only NumPy."""

import numpy as np

INSTRUCTION = "lift the cup"
STEPS = 12


class World:
    def __init__(self, episode):
        self.state, self.actions = np.full(3, episode / 4, np.float32), []

    def picture(self, camera):
        ramp = np.arange(48 * 48 * 3).reshape(48, 48, 3) * (3 + camera) + int(20 * self.state[camera])
        return (ramp % 256).astype(np.uint8)

    def observation(self):
        return {"images": {"top": self.picture(0), "wrist": self.picture(1)}, "state": self.state}

    def act(self, action):
        self.actions.append([float(value) for value in action])
        self.state = self.state / 2 + np.asarray(action[:3], np.float32) / 4

    @property
    def is_over(self):
        return len(self.actions) >= STEPS


def play(policy, episode, **options):
    """The actions of an episode under a policy of dejavla's, local or remote."""
    world, controller = World(episode), policy.start(INSTRUCTION, **options)
    while not world.is_over:
        world.act(controller.step(world.observation()))
    return world.actions
