import io
import math
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
from sim.toy import ROBOT, Line

from dejavla import UserError, make_env
from dejavla.evaluation.fitting import fitting_options
from dejavla.evaluation.rates import summarise, wilson_interval
from dejavla.evaluation.rollouts import Rollout, Trial, roll_out
from dejavla.evaluation.videos import SECONDS_PER_STEP, film, worth_filming
from dejavla.schema import ActionDimension
from dejavla.sim.catalog import Task, find_tasks

NEAR, FAR = (Task("toy", name, Line) for name in ("near", "far"))


class Scripted:
    """A policy that is its own controller. It looks once every four steps, as if it computed a chunk."""

    config, member = SimpleNamespace(is_foreign=False), SimpleNamespace(recorded_size=24)

    def __init__(self, act, robot=ROBOT, cameras=("top",)):
        self.act, self.robot, self.cameras = act, robot, cameras
        self.starts = []

    def start(self, instruction, seed, execute):
        self.seed, self.steps, self.trace = seed, 0, {}
        return self

    def step(self, observation):
        assert observation.keys() == {"images", "state"}
        if self.steps % 4 == 0:
            pictures = dict(observation["images"])
            assert tuple(pictures) == self.cameras
            self.trace["step"] = self.steps
        if self.steps == 0:
            self.starts.append((pictures[self.cameras[0]].tobytes(), self.seed))
        self.steps += 1
        return np.float32(self.act(observation["state"]))


def play(policy, task, episodes=range(10), seed=0, **options):
    return [roll_out(policy, Trial(task=task, episode=n, seed=seed, options=options)) for n in episodes]


def test_f22_starts_and_noise_depend_on_seed_task_and_episode_alone():
    (reach,) = find_tasks("metaworld-mt10/reach")
    reach = replace(reach, suite="short", factory=short_episodes)

    def starts(act, episodes=range(10), seed=0):
        policy = Scripted(act, cameras=("behindGripper",))
        lengths = [len(rollout.actions) for rollout in play(policy, reach, episodes, seed)]
        return policy.starts, sum(lengths)

    def rest(state):
        return [0, 0, 0, 0]

    def go_to_where_goals_lie(state):
        return 20 * (np.array([0, 0.85, 0.2, 0]) - state)

    first, all_steps = starts(rest)
    early, fewer_steps = starts(go_to_where_goals_lie)
    assert fewer_steps < all_steps
    assert first == early == starts(rest, range(9, -1, -1))[0][::-1]
    pictures, noise = zip(*first, *starts(rest, range(2), seed=1)[0], strict=True)
    assert len(set(pictures)) == len(set(noise)) == 12


def short_episodes(task):
    env = make_env(f"metaworld-mt10/{task}")
    env.step_limit = 40
    return env


@pytest.mark.parametrize("method", ["reset", "step", "picture"])
def test_f23_crashes_are_counted_apart_and_shown(method, capsys):
    result = summarise(play(Scripted(lambda state: [1]), NEAR, crash_in=method))
    rate = {"success": 1.0, "interval": wilson_interval(8, 8), "episodes": 8, "errors": 2}
    assert result == rate | {"tasks": {"near": rate | {"failures": {}}}}
    assert f"crashed in 2 of 10 episodes (2 x OSError: broken {method})" in capsys.readouterr().err


def test_f23_no_results_is_a_failure():
    with pytest.raises(UserError, match=r"No episode finished.*broken step"):
        summarise(play(Scripted(lambda state: [1]), NEAR, crash_in="step", crash_every=1))


def test_a_task_that_always_crashes_has_no_rate():
    policy = Scripted(lambda state: [1])
    result = summarise(play(policy, NEAR, crash_in="step", crash_every=1) + play(policy, FAR))
    assert (result["success"], result["episodes"], result["errors"]) == (1, 10, 10)
    assert result["tasks"]["near"]["success"] is None


def test_a_crash_of_the_policy_is_not_blamed_on_the_simulator():
    with pytest.raises(ZeroDivisionError):
        play(Scripted(lambda state: 1 / 0), NEAR)


def test_failures_are_counted_by_reason():
    rollouts = [
        rollout
        for move, count in [(1, 1), (0, 2), (-1, 3)]
        for rollout in play(Scripted(lambda state, move=move: [move]), NEAR, range(count))
    ]
    task = summarise(rollouts)["tasks"]["near"]
    assert (task["success"], task["failures"]) == (1 / 6, {"timeout": 2, "fell": 3})


def test_the_trace_holds_each_chunk_once():
    (rollout,) = play(Scripted(lambda state: [1]), FAR, range(1))
    assert rollout.trace == [{"step": 0}, {"step": 4}, {"step": 8}]


@pytest.mark.parametrize(("successes", "episodes"), [(0, 1), (0, 20), (7, 20), (20, 20), (181, 200)])
def test_the_interval_is_wilsons(successes, episodes):
    z, rate = 1.959964, successes / episodes
    middle = rate + z**2 / (2 * episodes)
    reach = z * math.sqrt(rate * (1 - rate) / episodes + z**2 / (4 * episodes**2))
    expected = np.array([middle - reach, middle + reach]) / (1 + z**2 / episodes)
    np.testing.assert_allclose(wilson_interval(successes, episodes), expected, atol=1e-6)


def test_a_video_shows_the_episode_at_the_stated_pace():
    (rollout,) = play(Scripted(lambda state: [1]), FAR, range(1))
    with av.open(io.BytesIO(film(rollout))) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 256, 128)
        frames = list(video.decode(video=0))
    brightness = np.array([frame.to_ndarray(format="rgb24").mean() for frame in frames])
    np.testing.assert_allclose(brightness - brightness[0], [0, 40, 80, 100], atol=3)
    assert frames[2].time == pytest.approx(8 * SECONDS_PER_STEP)


@pytest.mark.parametrize(
    ("outcomes", "count", "filmed"),
    [("++--", 1, [0, 2]), ("-+-", 1, [0]), ("+++", 2, [0, 1]), ("!+!", 1, [1]), ("+-", 0, [])],
)
def test_a_failure_is_filmed_too(outcomes, count, filmed):
    rollouts = [
        Rollout(trial=episode, success=outcome == "+", error="crash" if outcome == "!" else None)
        for episode, outcome in enumerate(outcomes)
    ]
    assert [rollout.trial for rollout in worth_filming(rollouts, count)] == filmed


@pytest.mark.parametrize("control", ["delta", "absolute"])
def test_the_simulator_takes_the_policys_control_and_image_size(control):
    policy = Scripted(None, make_env("metaworld-mt10/push", control=control).robot)
    (task,) = find_tasks("metaworld-mt10/push")
    assert fitting_options(policy, task, {}, 8) == {"image_size": 24, "control": control}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cameras": ("top", "wrist")}, r"cameras \['wrist'\], and the simulator has \['top', 'side'\]"),
        ({"state_names": ("x", "y")}, "state has 2 numbers, not 1"),
        ({"actions": ROBOT.actions * 3}, "actions have 3 numbers, not 1"),
        ({"actions": (ActionDimension("x", "absolute"),)}, "gives absolute actions, not delta"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        fitting_options(Scripted(None, replace(ROBOT, **change)), NEAR, {}, 8)


def test_a_chunk_long_enough_to_carry_a_cue_is_refused_on_memory_tasks():
    (task,) = find_tasks("memory/put_back")
    policy = Scripted(None, task.make({}).robot)
    assert fitting_options(policy, task, {}, 16) == {"image_size": 24}
    with pytest.raises(UserError, match=r"allows 16 .* 17"):
        fitting_options(policy, task, {}, 17)


def test_mt50_is_also_scored_as_the_mean_of_its_four_groups():
    trials = [Trial(task=task, episode=0, seed=0, options={}) for task in find_tasks("metaworld-mt50")]
    rollouts = [Rollout(trial=trial, success=trial.task.name != "stick-pull") for trial in trials]
    result = summarise(rollouts)
    sizes = {name: group["episodes"] for name, group in result["groups"].items()}
    assert sizes == {"easy": 28, "medium": 11, "hard": 6, "very_hard": 5}
    assert (result["success"], result["group_mean"]) == pytest.approx((0.98, 0.95))
    assert "group_mean" not in summarise(rollouts[1:])
