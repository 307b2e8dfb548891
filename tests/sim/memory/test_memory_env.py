"""The environments' interface, their randomness and their experts."""

from collections import Counter
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from dejavla import UserError, make_env
from dejavla.sim.memory import TASKS, make
from dejavla.sim.memory.audit import demonstrate
from dejavla.sim.memory.rig import PARK

STILL = np.array([0, 0, 0, 0, 1], np.float32)


def is_parked(state):
    return np.abs(state[:4] - PARK).max() < 0.005 and state[4] > 0.079


# The checker prefers actions from -1 to 1 and bounded states; ours are in metres.
@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|infinity)")
@pytest.mark.parametrize("task", TASKS)
def test_gymnasium_accepts_the_registered_environment(task):
    check_env(gymnasium.make(f"dejavla/{task}-v0").unwrapped)


@pytest.mark.parametrize("task", TASKS)
def test_the_expert_succeeds_and_parks_between_segments_that_tile_the_episode(task):
    env = make_env(f"memory/{task}")
    episode, info = demonstrate(env, 7, pictures=False)
    assert info["success"]
    assert (episode.segments[0].start, episode.segments[-1].stop) == (0, len(episode))
    assert all(one.stop == following.start for one, following in pairwise(episode.segments))
    assert all(is_parked(episode.states[segment.start]) for segment in episode.segments)
    assert all(map(env.action_space.contains, episode.actions))


@pytest.mark.parametrize("task", TASKS)
def test_the_expert_recovers_from_noise_when_it_parks_only_for_decisions(task):
    _, info = demonstrate(make(task, expert_noise=0.2, park="decisions"), 3, pictures=False)
    assert info["success"]


def test_parking_for_decisions_skips_the_other_boundaries():
    episode, _ = demonstrate(make("put_back", park="decisions"), 0, pictures=False)
    assert [is_parked(episode.states[segment.start]) for segment in episode.segments] == [True, False, True]


def test_noise_moves_the_gripper_and_stays_out_of_the_labels():
    def slips(noise):
        episode, _ = demonstrate(make("press_count", expert_noise=noise), 0, pictures=False)
        aloft = episode.states[:-1, 2] > 0.1
        slip = (np.diff(episode.states[:, :2], axis=0) - episode.actions[:-1, :2])[aloft]
        return slip.std()

    assert slips(0) < 0.001
    assert slips(0.2) == pytest.approx(0.2 * 0.03, rel=0.25)


def test_the_expert_takes_over_after_a_part_is_dropped():
    env = make("put_back")
    env.reset(seed=0)
    expert = env.expert()
    while env.parts["puck"].height < 0.04:
        env.step(expert.act())
    for _ in range(8):
        expert.act()
        env.step(STILL)
    assert env.parts["puck"].height < 0.001  # Friction alone held it.
    while env.rules.outcome is None:
        env.step(expert.act())
    assert env.rules.outcome == "success"


@pytest.mark.parametrize("seed", [1_000_006, 1_000_008])
def test_a_disc_that_is_left_alone_stays_on_the_table(seed):
    """With these seeds a disc would jump, were it to stand on its own round base."""
    _, info = demonstrate(make("match_sample"), seed, pictures=False)
    assert info["success"]


def test_asking_the_expert_twice_changes_nothing():
    env = make("press_count")
    once, _ = demonstrate(env, 0, pictures=False)
    env.reset(seed=0)
    expert = env.expert()
    for action in once.actions:
        expert.act()
        assert (expert.act() == action).all()
        env.step(action)


@pytest.mark.parametrize("task", ["match_sample", "order_try"])
def test_a_seed_replays_exactly_whatever_came_before_and_whether_or_not_it_is_watched(task):
    env = make(task, expert_noise=0.1)
    first, _ = demonstrate(env, 5)
    demonstrate(env, 6, pictures=False)
    again, _ = demonstrate(env, 5)
    unwatched, _ = demonstrate(make(task, expert_noise=0.1), 5, pictures=False)
    assert first.fingerprint == again.fingerprint == unwatched.fingerprint
    assert all(np.array_equal(first.pictures[camera], again.pictures[camera]) for camera in first.cameras)


@pytest.mark.parametrize("task", [name for name, task in TASKS.items() if task.secrets])
def test_consecutive_seeds_are_balanced_over_secrets(task):
    env = make(task)
    env.render_on_demand = True
    dealt = Counter()
    for seed in range(2**61 + 1, 2**61 + 1 + 2 * len(env.secrets)):
        env.reset(seed=seed)
        dealt[env.secret] += 1
    assert dealt == dict.fromkeys(env.secrets, 2)


def test_starting_poses_are_balanced_and_fill_their_ranges():
    env = make("swap_poses")
    env.render_on_demand = True
    poses = []
    for seed in range(3, 163):
        env.reset(seed=seed)
        poses.append(np.concatenate([env.parts[piece].pose[[1, 3]] for piece in ("red", "blue")]))
    shares = np.array(poses) / np.tile([0.05, np.radians(60)], 2)
    assert set(Counter(map(tuple, np.sign(shares))).values()) == {10}
    assert np.abs(shares).max(0) == pytest.approx(1, abs=0.05)


def test_only_full_labels_name_the_answer():
    def last_label(labels, mat):
        return (
            demonstrate(make("put_back", labels=labels), 0, secret=mat, pictures=False)[0].segments[-1].label
        )

    assert last_label("full", "front") == "put the puck on the front mat"
    assert last_label("coarse", "front") == last_label("coarse", "left") == "put the puck back"


def test_any_label_that_can_lead_to_an_untried_pair_is_right():
    env = make("polarity_try")
    env.reset(seed=0)
    assert env.right_labels() == {"turn the left cell clockwise", "turn the left cell anticlockwise"}


@pytest.mark.parametrize("task", ["match_sample", "order_try", "press_count"])
def test_the_gripper_is_locked_while_there_is_something_to_watch(task):
    env = make(task, hide_cards=True)
    start = env.reset(seed=0)[0]["state"]
    sideways = np.array([0.03, 0, 0, 0, 0], np.float32)
    assert env.locked_until >= 20
    for _ in range(env.locked_until):
        assert (env.step(sideways)[0]["state"] == start).all()
    assert env.step(sideways)[0]["state"][0] > start[0] + 0.02


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"labels": "fine"}, "Choose 'full' or 'coarse'"),
        ({"park": "never"}, "Choose 'always' or 'decisions'"),
        ({"strict": "yes"}, "Choose False or True"),
        ({"strict": True, "park": "decisions"}, "park='always'"),
        ({"expert_noise": -0.1}, "such as 0.15"),
        ({"expert_noise": True}, "such as 0.15"),
        ({"image_size": 0}, "such as 96"),
        ({"render_mode": "human"}, "rgb_array"),
        ({"colour": "red"}, "Its options are"),
    ],
)
def test_bad_options_name_their_remedy(options, remedy):
    with pytest.raises(UserError, match=remedy):
        make_env("memory/put_back", **options)


@pytest.mark.parametrize(
    ("task", "options", "remedy"),
    [
        ("put_back", {"secret": "top"}, "Choose from"),
        ("put_back", {"mat": "left"}, "only option is 'secret'"),
        ("swap_poses", {"secret": (0, 2.0, 0, 0)}, "yaw within"),
        ("swap_poses", {"secret": "left"}, "yaw within"),
    ],
)
def test_bad_secrets_name_their_remedy(task, options, remedy):
    with pytest.raises(UserError, match=remedy):
        make(task).reset(options=options)


def test_bad_steps_name_their_remedy():
    env = make("put_back")
    with pytest.raises(UserError, match="Call reset"):
        env.step(STILL)
    env.reset(seed=0)
    for action in (STILL[:4], STILL * np.nan):
        with pytest.raises(UserError, match="five finite numbers"):
            env.step(action)
