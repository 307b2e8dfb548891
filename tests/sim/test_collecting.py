import runpy
from pathlib import Path

import numpy as np
import pytest
from sim.toy import register_toy_suite

from dejavla import UserError, collect, make_env, open_dataset
from dejavla.sim.seeds import Purpose, episode_seed

rewrite = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/absolute_demos.py"))["rewrite"]

# These start the hand at different places, and the first has to grasp (F19).
TASKS = ("pick-place", "button-press-topdown")


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    suite = ",".join(f"metaworld-mt10/{task}" for task in TASKS)
    return collect(suite, tmp_path_factory.mktemp("collected") / "data", episodes=1, seed=5, image_size=32)


def replay(task, actions, **options):
    """The states [T, 4] before each action, and whether the task was done at some step."""
    env = make_env(f"metaworld-mt10/{task}", **options)
    env.render_on_demand = True
    first, _ = env.reset(seed=episode_seed(Purpose.COLLECTION, 5, task, 0))
    steps = [env.step(action) for action in actions]
    states = [first["state"], *(step[0]["state"] for step in steps[:-1])]
    return np.array(states), any(step[4]["success"] for step in steps)


def test_f19_replaying_a_demonstration_repeats_it_and_succeeds(collected):
    for task, episode in zip(TASKS, open_dataset(collected), strict=True):
        states, success = replay(task, episode.actions)
        assert success
        assert np.abs(episode.actions).max() == 1
        np.testing.assert_array_equal(states, episode.states)


def test_replaying_rewritten_targets_through_the_absolute_control_succeeds(collected, tmp_path):
    rewritten = open_dataset(rewrite(collected, tmp_path / "absolute"))
    assert rewritten.declared_actions is None
    for task, before, after in zip(TASKS, open_dataset(collected), rewritten, strict=True):
        idle = len(after) - len(before)
        assert 20 <= idle <= 80
        np.testing.assert_allclose(after.actions[:idle], [[*before.states[0, :3], -1]] * idle, atol=0.02)
        states, success = replay(task, after.actions, control="absolute")
        assert success
        np.testing.assert_allclose(states, after.states, atol=0.02)


def test_failed_tries_are_replaced_and_reported(monkeypatch, tmp_path, capsys):
    register_toy_suite(monkeypatch)
    data = open_dataset(collect("toy", tmp_path / "data", episodes=6, image_size=16, options={"slips": 0.5}))
    assert [episode.instruction for episode in data] == ["go near"] * 6 + ["go far"] * 6
    assert len({episode.fingerprint for episode in data}) == 12
    assert all(episode.actions.min() == 1 for episode in data)
    assert data[0].segments[0].stop == len(data[0])
    # The toy draws its position, so this shows that pictures and states are of the same step.
    brightness = [picture.mean() for picture in data[7].frames("top")]
    np.testing.assert_allclose(brightness, 10 * data[7].states[:, 0], atol=3)
    assert "Failed tries, left out: " in capsys.readouterr().err


def test_an_expert_that_always_fails_is_named_and_leaves_no_folder(monkeypatch, tmp_path):
    register_toy_suite(monkeypatch)
    with pytest.raises(UserError, match="toy/near failed 50 times"):
        collect("toy/near", tmp_path / "data", episodes=1, options={"slips": 1.0})
    assert not (tmp_path / "data").exists()


def test_a_dataset_is_not_overwritten_unasked(collected):
    with pytest.raises(UserError, match="overwrite"):
        collect("metaworld-mt10/reach", collected, episodes=1)
    assert len(open_dataset(collected)) == 2


def test_suites_with_different_robots_are_not_mixed(monkeypatch, tmp_path):
    register_toy_suite(monkeypatch)
    with pytest.raises(UserError, match="different robots"):
        collect("toy,metaworld-mt10/reach", tmp_path / "data")
