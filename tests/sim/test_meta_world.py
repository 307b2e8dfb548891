import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from dejavla import UserError, make_env
from dejavla.sim.catalog import find_tasks
from dejavla.sim.meta_world.instructions import INSTRUCTIONS

MT10 = [task.name for task in find_tasks("metaworld-mt10")]


def blind_env(name, **options):
    env = make_env(name, **options)
    env.render_on_demand = True
    return env


def follow_expert(env, seed):
    """The hand's path [T, 4], and the last step's info."""
    env.reset(seed=seed)
    expert, states = env.expert(), []
    while True:
        action = expert.act()
        assert action in env.action_space
        observation, _, terminated, truncated, info = env.step(action)
        states.append(observation["state"])
        if terminated or truncated:
            return np.array(states), info


def layout(env, seed):
    env.reset(seed=seed)
    return np.concatenate([env.scene.data.geom_xpos, env.scene.data.site_xpos])


@pytest.mark.filterwarnings("ignore:.*(infinity|having a spec)")
@pytest.mark.parametrize("control", ["delta", "absolute"])
def test_gymnasiums_checker_accepts_it(control):
    check_env(make_env("metaworld-mt10/push", image_size=32, control=control))


@pytest.mark.parametrize("task", MT10)
def test_the_expert_succeeds_and_the_layout_depends_on_the_seed_alone(task):
    env = blind_env(f"metaworld-mt10/{task}")
    first = layout(env, seed=3)
    assert follow_expert(env, seed=0)[1] == {"success": True}
    np.testing.assert_array_equal(layout(env, seed=3), first)
    assert np.abs(layout(env, seed=4) - first).max() > 0.005


@pytest.mark.parametrize("task", ["pick-place", "window-close", "door-lock"])
def test_the_quick_reset_equals_meta_worlds_own(task):
    env = blind_env(f"metaworld-mt50/{task}")
    env.reset(seed=1)
    stock = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    stock._last_rand_vec = env.scene._env._last_rand_vec
    stock.reset()
    np.testing.assert_array_equal(env.scene.data.qpos, stock.data.qpos)
    np.testing.assert_array_equal(env.scene._env._target_pos, stock._target_pos)


@pytest.mark.parametrize("task", ["reach", "window-close", "sweep", "pick-out-of-hole"])
def test_the_first_picture_already_shows_the_true_goal_and_furniture(task):
    env = blind_env(f"metaworld-mt50/{task}")
    env.reset(seed=1)
    data = env.scene.data
    shown = data.geom_xpos.copy()
    np.testing.assert_allclose(data.site("goal").xpos, env.scene._env._target_pos)
    mujoco.mj_forward(env.scene.model, data)
    np.testing.assert_array_equal(shown, data.geom_xpos)


def test_both_cameras_are_upright_and_see_the_goal():
    observation, _ = make_env("metaworld-mt10/pick-place").reset(seed=0)
    assert observation.keys() == {"images", "state"}
    for picture in observation["images"].values():
        red, green, blue = np.moveaxis(picture.astype(int), -1, 0)
        assert ((blue > 2 * red) & (blue > 2 * green)).any()  # Only the marker is blue.
        wood = (red > green + 15) & (green > blue + 5)
        assert wood[48:].sum() > wood[:48].sum()


def test_both_controls_move_the_hand_alike():
    by_deltas, _ = follow_expert(blind_env("metaworld-mt10/pick-place"), seed=2)
    by_targets, _ = follow_expert(blind_env("metaworld-mt10/pick-place", control="absolute"), seed=2)
    np.testing.assert_allclose(by_targets, by_deltas, atol=1e-3)


def test_a_far_target_is_approached_at_a_centimetre_a_step():
    env = blind_env("metaworld-mt10/reach", control="absolute")
    env.reset(seed=0)
    start = env.scene.hand_target
    env.step([*(start + np.array([0.3, -0.3, 0.004])), -1])
    np.testing.assert_allclose(env.scene.hand_target - start, [0.01, -0.01, 0.004], atol=1e-6)


def test_resting_runs_out_of_time_at_the_step_limit():
    env = blind_env("metaworld-mt10/push")
    env.reset(seed=0)
    endings = [env.step(np.zeros(4))[2:] for _ in range(200)]
    assert endings[-2] == (False, False, {"success": False})
    assert endings[-1] == (False, True, {"success": False, "failure": "timeout"})


def test_unstable_physics_is_a_crash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo leaves a log file.
    env = blind_env("metaworld-mt10/push")
    env.reset(seed=0)
    env.scene.data.qvel[0] = 1e12
    with pytest.raises(RuntimeError, match="unstable"):
        env.step(np.zeros(4))


@pytest.mark.parametrize("action", [[0, 0, 0], [0, np.nan, 0, 0]])
def test_a_malformed_action_is_refused(action):
    env = blind_env("metaworld-mt10/push")
    env.reset(seed=0)
    with pytest.raises(UserError, match="4 finite numbers"):
        env.step(action)


def test_every_task_has_an_instruction_of_its_own():
    assert len({INSTRUCTIONS[task.name] for task in find_tasks("metaworld-mt50")}) == 50
