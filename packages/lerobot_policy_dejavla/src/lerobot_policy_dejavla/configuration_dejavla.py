"""The flags `--policy.*`, and what LeRobot checks against a simulator or a robot."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.utils.constants import ACTION, OBS_STATE

from lerobot_policy_dejavla.client.remote import TIMEOUT, RemotePolicy, connect
from lerobot_policy_dejavla.errors import UserError


def refuse_training() -> NoReturn:
    raise UserError("This plugin only runs policies. Train with `dejavla train DATA --out RUN`.")


@PreTrainedConfig.register_subclass("dejavla")
@dataclass
class DejaVLAConfig(PreTrainedConfig):
    # Of `dejavla serve`. Its key, if it has one, is read from DEJAVLA_API_KEY.
    url: str = "ws://localhost:8000"
    # The longest wait for one reply, in seconds.
    timeout: float = TIMEOUT
    # Which of the run's robots to drive, if it has several.
    robot: str | None = None
    # Replaces the task that LeRobot gives.
    instruction: str | None = None
    # The noise of the first episode. Each later one takes the next number.
    seed: int = 0
    # Actions that run from each chunk. By default the run's.
    execute: int | None = None
    # Compute the next chunk while this one runs.
    realtime: bool = False
    # Set from the run. LeRobot puts a robot's joints in this order.
    action_feature_names: list[str] | None = None

    device: str | None = "cpu"  # The model's is chosen by the server.
    push_to_hub: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        robot = self.connect().robot
        # Cameras are checked at the first step, since a run does not keep the prefix of their keys.
        self.input_features = {OBS_STATE: PolicyFeature(FeatureType.STATE, (robot.state_dim,))}
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (robot.action_dim,))}
        self.action_feature_names = [action.name for action in robot.actions]
        self.pretrained_path = Path("served")  # `lerobot-rollout` insists on one. Nothing is read there.

    # Memory lives in the controller, so LeRobot need gather no other frames.
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def connect(self) -> RemotePolicy:
        return connect(self.url, robot=self.robot, timeout=self.timeout)

    def validate_features(self) -> None:
        """They come from the run."""

    def get_optimizer_preset(self) -> NoReturn:
        refuse_training()

    def get_scheduler_preset(self) -> NoReturn:
        refuse_training()
