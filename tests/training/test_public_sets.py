"""Other people's recordings train as they are."""

import numpy as np
import pytest
from small import observation_at, train_small

import dejavla
from dejavla import UserError


@pytest.mark.parametrize("name", ["pusht_images_v3", "gr00t_v20", "metaworld_v3"])
def test_a_public_set_trains_and_acts_in_its_own_units(shared_data, tmp_path, name):
    dataset = dejavla.open_dataset(shared_data / name)
    policy = dejavla.load(train_small(shared_data / name, tmp_path), "cpu")
    controller = policy.start(dataset[0].instruction)
    actions = np.stack([controller.step(observation_at(dataset[0], step)) for step in range(5)])
    recorded = np.concatenate([episode.actions for episode in dataset])
    margin = 0.2 * np.ptp(recorded, axis=0)
    assert (policy.cameras, policy.fps) == (dataset.cameras, dataset.fps)
    assert (recorded.min(axis=0) - margin <= actions).all()
    assert (actions <= recorded.max(axis=0) + margin).all()


def test_a_set_without_its_videos_is_refused_before_a_folder_is_made(shared_data, tmp_path):
    with pytest.raises(UserError, match=r"koch_no_videos has no pictures.*videos"):
        train_small(shared_data / "koch_no_videos", tmp_path / "run")
    assert not (tmp_path / "run").exists()
