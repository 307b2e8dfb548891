"""Nothing but memory may tell a policy the answer. The benchmark runs the same probes at full size."""

from functools import cache

import numpy as np
import pytest

from dejavla.sim.memory import TASKS, MemoryEnv, make
from dejavla.sim.memory.audit import QUESTIONS, audit, demonstrate, probe
from dejavla.sim.memory.rig import OPEN
from dejavla.sim.memory.skills import press, wait
from dejavla.sim.memory.tasks.order_try import ORDERS
from dejavla.sim.memory.tasks.polarity_try import turn


def polarity_tries(*lefts):
    return lambda _: [
        skill for left in lefts for skill in (turn("left", left), turn("right", -1), press("test", "test"))
    ]


def order_tries(*places):
    """Tries that begin differently and end alike, chosen to avoid the displayed order."""

    def script(env):
        orders = [order for order in ORDERS if order[2] != env.shown[2]]
        alike = [order for order in orders if order[2] == orders[0][2]]
        return [wait(env.locked_until, "watch"), *(env.enter(alike[place]) for place in places)]

    return script


# Two episodes of one seed that differ only in the answer, and the segment that needs it.
TWINS = {
    "match_sample": ({"secret": 0}, {"secret": 3}, 2),
    "which_moved": ({"secret": "left"}, {"secret": "right"}, 2),
    "put_back": ({"secret": "left"}, {"secret": "back"}, 2),
    "swap_poses/red": ({"secret": (0.04, 0.9, 0, 0.3)}, {"secret": (-0.04, -0.6, 0, 0.3)}, 1),
    "swap_poses/blue": ({"secret": (0, 0.3, 0.04, 0.9)}, {"secret": (0, 0.3, -0.04, -0.6)}, 2),
    "polarity_try": (
        {"secret": (1, 1), "script": polarity_tries(1, -1)},
        {"secret": (1, 1), "script": polarity_tries(-1, 1)},
        3,
    ),
    "order_try": ({"secret": 4, "script": order_tries(0, 1)}, {"secret": 4, "script": order_tries(1, 0)}, 2),
    "uncover_in_order": ({"secret": ("red", "green", "blue")}, {"secret": ("blue", "green", "red")}, 3),
}


@cache
def twins(name):
    """Each twin with the step of its choice."""
    *variants, choice = TWINS[name]
    env = make(name.partition("/")[0], strict=True)
    played = [demonstrate(env, 11, **variant) for variant in variants]
    assert all(info["success"] for _, info in played)
    return [(episode, episode.segments[choice].start) for episode, _ in played]


def sight(episode, step):
    return np.stack([episode.frame(camera, step) for camera in episode.cameras]).astype(int)


def assert_same_observation(one, step, other, other_step):
    assert np.array_equal(one.states[step], other.states[other_step])
    assert np.array_equal(sight(one, step), sight(other, other_step))


@pytest.mark.parametrize("name", TWINS)
def test_strict_twins_see_the_same_at_the_choice(name):
    (one, step), (other, other_step) = twins(name)
    assert_same_observation(one, step, other, other_step)
    assert one.instruction == other.instruction


@pytest.mark.parametrize("name", TWINS)
def test_a_whole_chunk_separates_the_last_sight_of_a_cue_from_its_first_use(name):
    (one, step), (other, other_step) = twins(name)

    def looks_differ(offset):
        scenes = one.frame("scene", step + offset), other.frame("scene", other_step + offset)
        # A few pixels flicker on the edges of things that differ by a fraction of a millimetre.
        return (np.abs(np.subtract(*scenes, dtype=int)).max(-1) > 60).sum() > 20

    def moves_differ(offset):
        difference = one.actions[step + offset] - other.actions[other_step + offset]
        return (np.abs(difference[:4]) > (0.002, 0.002, 0.002, 0.02)).any()

    last_sight = next(offset for offset in range(0, -min(step, other_step) - 1, -1) if looks_differ(offset))
    first_use = next(offset for offset in range(60) if moves_differ(offset))
    assert first_use - last_sight >= MemoryEnv.longest_chunk


def test_every_press_looks_the_same_under_strict_and_outlasts_a_chunk():
    episode, _ = demonstrate(make("press_count", strict=True), 0, secret=(5, 5))
    for segment in episode.segments[:-1]:
        assert_same_observation(episode, 0, episode, segment.stop)
        assert segment.stop - segment.start >= MemoryEnv.longest_chunk


def test_swapped_cubes_look_like_an_episode_s_start():
    env = make("swap_cubes", strict=True)
    episode, _ = demonstrate(env, 0)
    end = episode.segments[-1].start
    assert np.array_equal(episode.states[0], episode.states[end])

    def reddened(step):
        red, _, blue = np.moveaxis(episode.frame("scene", step).astype(int), -1, 0)
        return (red > blue + 100).reshape(96, 3, 32)[:60].sum((0, 2)) > 20

    assert reddened(0).tolist() == reddened(end).tolist() == [False, True, True]


def idle_sights(env, steps, **reset):
    observations = [env.reset(**reset)[0]]
    observations += [env.step(np.array([0, 0, 0, 0, OPEN]))[0] for _ in range(steps)]
    assert all(set(observation) == {"images", "state"} for observation in observations)
    return [np.stack(list(observation["images"].values())) for observation in observations]


def test_hidden_cards_leave_no_trace():
    env = make("press_count", hide_cards=True)
    one, other = (idle_sights(env, 20, seed=0, options={"secret": secret}) for secret in [(2, 3), (5, 4)])
    assert [np.array_equal(*pair) for pair in zip(one, other, strict=True)] == [False] * 20 + [True]


def test_the_displayed_order_clears_a_whole_chunk_before_the_gripper_is_free():
    env = make("order_try")
    sights = idle_sights(env, 20, seed=0)
    display = QUESTIONS["order_try"][0].cue.rows
    greens = [(sight[0, round(96 * display[0]) :] @ [-1, 1, -1] > 100).any() for sight in sights]
    assert greens == [True] * 20 + [False]
    assert env.locked_until - 20 >= env.longest_chunk


def test_the_sample_and_the_candidates_never_share_a_frame():
    env = make("match_sample")

    def changed_by(geoms):
        before = np.stack([env.picture(camera, 96) for camera in env.robot.cameras])
        colours = env.rig.model.geom_rgba.copy()
        for geom in geoms:
            env.rig.paint(geom, (1, 0, 1))
        after = np.stack([env.picture(camera, 96) for camera in env.robot.cameras])
        env.rig.model.geom_rgba[:] = colours
        return not np.array_equal(before, after)

    shapes = ("cube", "bar", "disc")
    for seed in range(3):
        env.reset(seed=seed)
        visible = []
        while env.steps <= env.locked_until:
            sample = changed_by([f"sample_{shape}" for shape in shapes])
            visible.append((sample, changed_by([f"slot{n}_{shape}" for n in range(4) for shape in shapes])))
            env.step(np.array([0, 0, 0, 0, OPEN]))
        assert (visible[0], visible[-1]) == ((True, False), (False, True))
        assert (True, True) not in visible


def test_a_cup_raised_by_less_than_a_pick_shows_no_colour():
    def peek(secret):
        env = make("uncover_in_order")
        env.reset(seed=0, options={"secret": secret})
        env.seat(
            {f"{side}_cup": f"{side}_centre" for side in ("left", "middle", "right")},
            np.random.default_rng(0),
        )
        env.step(np.array([0, 0, 0, 0, OPEN]))
        env.rig.data.joint("middle_cup").qpos[1:3] += (0.018, 0.009)
        return np.stack([env.picture(camera, 192) for camera in env.robot.cameras])

    assert np.array_equal(peek(("red", "green", "blue")), peek(("green", "blue", "red")))


@pytest.mark.parametrize("task", TASKS)
def test_the_secret_changes_neither_the_layout_nor_the_instruction(task):
    env = make(task)
    secrets = env.secrets or [(0, 0, 0, 0), (0.04, 1, -0.04, -1)]

    def layout(seed, secret):
        state = env.reset(seed=seed, options={"secret": secret})[0]["state"]
        model = env.rig.model
        return env.instruction, state.tobytes(), model.body_pos.tobytes(), model.light_diffuse.tobytes()

    assert len({layout(0, secret) for secret in secrets}) == 1
    assert layout(0, secrets[0]) != layout(1, secrets[0])


@pytest.mark.parametrize("task", ["polarity_try", "order_try"])
def test_the_expert_does_not_know_a_secret_that_is_never_shown(task):
    env = make(task)
    one, other = (demonstrate(env, 2, secret=secret, pictures=False)[0] for secret in env.secrets[:2])
    shared = min(len(one), len(other))
    assert np.array_equal(one.actions[:shared], other.actions[:shared])


@pytest.mark.parametrize("task", ["put_back", "swap_cubes"])
def test_probes_read_the_cue_and_nothing_at_the_choice(task):
    env = make(task)
    for (question, channel), score in audit(env, (demonstrate(env, seed)[0] for seed in range(48))).items():
        if channel == "cue":
            assert score.hits >= 0.9 * score.trials
        elif not (channel == "timing" and question.timing_tells):
            assert score.interval[0] <= 1 / question.classes, (question.name, channel)


def test_a_placed_puck_does_not_fall_short_of_where_it_was_aimed():
    """A third of a millimetre towards the centre is enough for the pixel probe to tell which was moved."""
    env = make("which_moved")

    def placed(seed, occupied, empty):
        env.reset(seed=seed, options={"secret": occupied})
        expert = env.expert()
        while env.rules.progress == 0:
            env.step(expert.act())
        return env.parts["first"].pose[0] - env.spots[empty].x

    # Twins share their error in aim, so what differs is twice the shortfall.
    shortfalls = [(placed(seed, "right", "left") - placed(seed, "left", "right")) / 2 for seed in range(6)]
    assert abs(np.mean(shortfalls)) < 0.0001


def test_the_probe_finds_a_trace_of_a_tenth_of_a_millimetre():
    random = np.random.default_rng(0)
    answers = np.arange(48) % 4
    states = random.uniform(-0.004, 0.004, (48, 5))
    assert probe(states, answers).interval[0] <= 1 / 4
    states[:, 2] = 0.16 + 0.0001 * answers
    assert probe(states, answers).interval[0] > 1 / 4
