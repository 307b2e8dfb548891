"""Two episodes through openpi's own runtime, with the keys of its LIBERO client. Prints their actions."""

import json
import sys

from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.runtime.agents.policy_agent import PolicyAgent
from openpi_client.runtime.environment import Environment
from openpi_client.runtime.runtime import Runtime
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from world import INSTRUCTION, World


class Robot(Environment):
    def __init__(self, tells_step):
        self.worlds, self.tells_step = [], tells_step

    def reset(self):
        self.worlds.append(World(len(self.worlds)))

    def is_episode_complete(self):
        return self.worlds[-1].is_over

    def get_observation(self):
        world = self.worlds[-1]
        observation = {
            "observation/image": world.picture(0),
            "observation/wrist_image": world.picture(1),
            "observation/state": world.state,
            "prompt": INSTRUCTION,
        }
        if self.tells_step:
            observation["step"] = len(world.actions)
        return observation

    def apply_action(self, action):
        self.worlds[-1].act(action["actions"])


port, key, horizon = sys.argv[1:]
client = WebsocketClientPolicy("127.0.0.1", int(port), api_key=key)
agent, told = PolicyAgent(ActionChunkBroker(client, int(horizon))), {"error": None}
robot = Robot(tells_step=False)
try:
    Runtime(robot, agent, [], num_episodes=2).run()
except RuntimeError as error:  # As a user would: read it, and add the line.
    told["error"], robot = str(error), Robot(tells_step=True)
    Runtime(robot, agent, [], num_episodes=2).run()
print(json.dumps(told | {"episodes": [world.actions for world in robot.worlds[:2]]}))
