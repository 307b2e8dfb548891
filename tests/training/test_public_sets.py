"""Other people's recordings train as they are."""

import numpy as np
import pytest
from small import observation_at, train_small

import dejavla
from dejavla import UserError

JOINTS = {"state": "state.joints", "action": ["action.joints", "action.gripper_close"]}


@pytest.mark.parametrize(
    ("name", "selection"),
    [
        ("pusht_images_v3", {}),
        ("gr00t_v20", {"only_episodes": "0-1"}),
        ("metaworld_v3", {}),
        ("dobot_v21", {"only_episodes": "1"}),
        ("internvla_partial", {**JOINTS, "only_episodes": "2", "cameras": "ego_view"}),
        ("koch_no_videos", {"skip_cameras": "all"}),
        ("franka_stack_hdf5", {}),
    ],
)
def test_a_public_set_trains_and_acts_in_its_own_units(shared_data, tmp_path, name, selection):
    dataset = dejavla.open_dataset(shared_data / name, **selection)
    method = "unimpa" if dataset.cameras else "flow"
    policy = dejavla.load(train_small(shared_data / name, tmp_path, method=method, **selection), "cpu")
    controller = policy.start(dataset[0].instruction)
    actions = np.stack([controller.step(observation_at(dataset[0], step)) for step in range(5)])
    recorded = np.concatenate([episode.actions for episode in dataset])
    margin = 0.2 * np.ptp(recorded, axis=0)
    assert (policy.cameras, policy.fps) == (dataset.cameras, dataset.fps)
    assert (recorded.min(axis=0) - margin <= actions).all()
    assert (actions <= recorded.max(axis=0) + margin).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("koch_no_videos", "Restore its videos, or do without: --skip-cameras all"),
        (
            "internvla_partial",
            r"(?s)state\.joints.*action\.delta_joints.*'ego_view' is missing for episodes 0, 1,",
        ),
        ("franka_stack_hdf5", "unimpa needs pictures.*--method flow"),
    ],
)
def test_a_set_that_needs_a_decision_is_refused_before_a_folder_is_made(shared_data, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        train_small(shared_data / name, tmp_path / "run")
    assert not (tmp_path / "run").exists()
