"""Two episodes through vla-eval's own harness, with the keys of its LIBERO adapter. Prints their actions."""

import json
import sys

from vla_eval.api import run
from vla_eval.benchmarks.base import StepBenchmark, StepResult
from world import INSTRUCTION, STEPS, World

WORLDS = []


class ToyLibero(StepBenchmark):
    def __init__(self, send_wrist_image=False, send_state=False, quat_no_antipodal=False):
        super().__init__()
        self.send_wrist_image, self.send_state = send_wrist_image, send_state

    def get_tasks(self):
        return [{"name": INSTRUCTION}]

    def reset(self, task):
        WORLDS.append(World(len(WORLDS)))
        return WORLDS[-1]

    def step(self, action):
        WORLDS[-1].act(action["actions"])
        return StepResult(obs=WORLDS[-1], reward=0.0, done=WORLDS[-1].is_over, info={})

    def make_obs(self, world, task):
        observation = {"images": {"agentview": world.picture(0)}, "task_description": task["name"]}
        if self.send_wrist_image:
            observation["images"]["wrist"] = world.picture(1)
        if self.send_state:
            observation["states"] = world.state
        return observation

    def get_step_result(self, result):
        return {"success": result.done}


url, folder = sys.argv[1:]
benchmark = {"benchmark": "__main__:ToyLibero", "episodes_per_task": 2, "max_steps": 2 * STEPS}
(result,) = run({"benchmarks": [benchmark]}, server_url=url, output_dir=folder, no_save=True, docker=False)
print(json.dumps({"finished": result["mean_success"], "episodes": [world.actions for world in WORLDS]}))
