import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import dejavla
from dejavla.data import infer_robot
from dejavla.sim.meta_world.arms.arm import Arm

SUITES = ("elbow-mt10", "scara-mt10")
ARMS = {name: Arm(name) for name in ("elbow", "scara")}


def started(name, seed=0):
    env = dejavla.make_env(name)
    env.render_on_demand = True
    return env, env.reset(seed=seed)[0]


@pytest.mark.filterwarnings("ignore:.*(infinity|having a spec|symmetric)")
@pytest.mark.parametrize("suite", SUITES)
def test_gymnasiums_checker_accepts_it(suite):
    check_env(dejavla.make_env(f"{suite}/push", image_size=16))


@given(st.floats(-0.5, 0.5), st.floats(0.4, 1), st.floats(0.05, 0.45))
def test_both_arms_reach_the_whole_workspace_as_trigonometry_says(x, y, z):
    rail, waist, shoulder, elbow = ARMS["elbow"].joints_for(np.array([x, y, z]), ARMS["elbow"].home)
    span = 0.55 * (np.cos(shoulder) + np.cos(shoulder + elbow))
    height = 0.14 + 0.55 * (np.sin(shoulder) + np.sin(shoulder + elbow))
    by_elbow = rail - span * np.sin(waist), 0.08 + span * np.cos(waist), height
    shoulder, elbow, lift = ARMS["scara"].joints_for(np.array([x, y, z]), ARMS["scara"].home)
    tip = -0.45 + 0.15j + 0.7j * np.exp(1j * shoulder) + 0.65j * np.exp(1j * (shoulder + elbow))
    np.testing.assert_allclose([by_elbow, (tip.real, tip.imag, lift)], [(x, y, z)] * 2, atol=1e-4)


def test_the_elbow_arm_settles_at_its_targets():
    env, observation = started("elbow-mt10/reach")
    targets = observation["state"][:4] + np.array([0.1, 0.2, -0.1, 0.2])
    for _ in range(40):
        observation, *_ = env.step([*targets, 0])
    np.testing.assert_allclose(observation["state"][:4], targets, atol=0.01)
    assert observation["state"][4] < 0.35  # 0 closes this gripper.


def test_the_scara_arm_travels_its_velocity_in_a_second():
    env, before = started("scara-mt10/reach")
    for velocity in [(-0.2, 0.1, 0.1)] * 40 + [(0, 0, 0)] * 20:
        after, *_ = env.step([*velocity, 0])
    np.testing.assert_allclose(after["state"] - before["state"], [-0.2, 0.1, 0.1, 0], atol=0.01)


@pytest.mark.parametrize("suite", SUITES)
def test_the_seed_gives_the_sawyers_layout_and_the_cameras_see_puck_and_goal(suite):
    env, observation = started(f"{suite}/pick-place", seed=1)
    sawyer, _ = started("metaworld-mt10/pick-place", seed=1)
    np.testing.assert_array_equal(env.scene.data.qpos, sawyer.scene.data.qpos)
    red, green, blue = np.moveaxis(np.stack(list(observation["images"].values())).astype(int), -1, 0)
    assert ((blue > 3 * red) & (blue > 3 * green)).any()
    assert ((red > 5 * green) & (red > 5 * blue)).any(axis=(1, 2)).all()


@pytest.mark.parametrize("suite", SUITES)
def test_demonstrations_keep_the_robots_own_actions(suite, tmp_path):
    dejavla.collect(f"{suite}/pick-place", tmp_path / "data", episodes=1, image_size=16)
    assert infer_robot(dejavla.open_dataset(tmp_path / "data")) == dejavla.make_env(f"{suite}/push").robot
