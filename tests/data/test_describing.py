"""Statistics, action kinds, idle starts and the summary, on simulated arms whose truth is known."""

import json

import numpy as np
import pytest
from scipy.signal import lfilter
from synthetic import random_recording, robot_for

from dejavla import UserError
from dejavla.data import Dataset, idle_starts, infer_robot, inspect, statistics, write_dataset
from dejavla.schema import ActionDimension, Recording, Robot

FPS = 20


def arm(seed, idle=0, length=120):
    """A hand that trails its target by several centimetres. Each signal is [T, 3], and the gripper [T, 1]."""
    random = np.random.default_rng(seed)
    legs = np.repeat(random.uniform(-0.008, 0.008, (length // 20, 3)), 20, axis=0)
    steps = np.vstack([np.zeros((idle, 3)), lfilter([0.5], [1, -0.5], legs, axis=0)])
    target = steps.cumsum(axis=0)
    hand = lfilter([0, 0.15], [1, -0.85], target, axis=0)
    home = np.array([0.0, 0.6, 0.2])
    return {
        "delta": steps,
        "target": home + target,
        "hand": home + hand,
        "velocity": np.diff(hand, axis=0, append=hand[-1:]) * FPS,
        "gripper": (np.arange(len(steps))[:, None] > idle + random.integers(30, 90)) * 1.0,
        "noise": random.standard_normal(steps.shape),
    }


def episode_of(states, actions):
    vectors = {"states": np.hstack(states, dtype=np.float32), "actions": np.hstack(actions, dtype=np.float32)}
    return Recording(index=0, instruction="", pictures={}, **vectors)


def dataset_of(make, state_names=None, action_names=None):
    episodes = [episode_of(*make(arm(seed))) for seed in range(12)]
    return Dataset(
        source="arm",
        format="memory",
        fps=FPS,
        cameras=(),
        state_names=state_names or robot_for(episodes[0]).state_names,
        action_names=action_names or tuple(it.name for it in robot_for(episodes[0]).actions),
        loaders=[lambda episode=episode: episode for episode in episodes],
    )


def meanings(data, kinds=None):
    """The anchor of each dimension that has one, and otherwise its kind."""
    return [it.kind if it.anchor is None else it.anchor for it in infer_robot(data, kinds).actions]


def interleaved(it):
    return np.stack([it["velocity"], it["hand"]], axis=2).reshape(-1, 6)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda it: ([it["hand"]], [it["target"], it["gripper"]]), [0, 1, 2, "gripper"]),
        (lambda it: ([interleaved(it)], [it["target"][:, ::-1]]), [5, 3, 1]),
        (lambda it: ([it["hand"]], [it["delta"] * 100, it["gripper"]]), ["delta"] * 3 + ["gripper"]),
        (lambda it: ([it["target"] - it["delta"]], [it["delta"]]), ["delta"] * 3),
        (lambda it: ([it["target"] - it["delta"]], [np.sign(it["delta"])]), ["delta"] * 3),
        (lambda it: ([it["hand"]], [it["velocity"]]), ["velocity"] * 3),
        (lambda it: ([interleaved(it)], [it["velocity"]]), ["velocity"] * 3),
        (lambda it: ([it["hand"][:, :2]], [it["velocity"]]), ["velocity"] * 3),
        (lambda it: ([it["noise"]], [it["target"]]), ["absolute"] * 3),
        (lambda it: ([it["hand"]], [it["target"] * 1000]), ["absolute"] * 3),
        (lambda it: ([it["hand"]], [it["target"], it["gripper"] * 0 + 0.6]), [0, 1, 2, "absolute"]),
    ],
)
def test_kinds_and_anchors_come_from_the_rows(make, expected):
    assert meanings(dataset_of(make)) == expected


def test_a_hand_that_sticks_in_one_episode_still_anchors_its_target():
    data = dataset_of(lambda it: ([it["hand"]], [it["target"]]))
    data[0].actions[60:] += 0.6
    assert meanings(data) == [0, 1, 2]


def test_names_break_ties_but_do_not_overrule_the_rows():
    stale = dataset_of(lambda it: ([it["hand"]], [it["target"]]), action_names=("dx", "dy", "dz"))
    assert meanings(stale) == [0, 1, 2]
    names = ("wheelSpeed", "left_gripper.pos", "gripper_x")
    unseen = dataset_of(lambda it: ([it["noise"]], [it["target"] + 1]), action_names=names)
    assert meanings(unseen) == ["velocity", "gripper", "absolute"]


def test_the_user_settles_kinds_by_name_or_number():
    data = dataset_of(lambda it: ([it["hand"]], [it["target"]]), action_names=("x", "y", "grip"))
    assert meanings(data, {"x": "delta", "2": "absolute"}) == ["delta", 1, 2]
    with pytest.raises(UserError, match="0 to 2, or one of x, y, grip"):
        infer_robot(data, {"3": "delta"})
    with pytest.raises(UserError, match="absolute, delta, velocity, gripper"):
        infer_robot(data, {"x": "torque"})


def robot_of(kind):
    axes = [ActionDimension(name, kind, n if kind == "absolute" else None) for n, name in enumerate("xyz")]
    actions = (*axes, ActionDimension("grip", "gripper"))
    return Robot(cameras=(), state_names=tuple("xyz"), actions=actions, fps=FPS)


@pytest.mark.parametrize("shaky", [False, True])
@pytest.mark.parametrize(
    ("kind", "signal", "tremor"),
    [("absolute", "target", 1e-3), ("delta", "delta", 3e-4), ("velocity", "velocity", 3e-3)],
)
def test_idle_starts(kind, signal, tremor, shaky):
    rests = [0, 0, 0, 6, 15, 15, 40, 100]
    arms = [arm(seed, idle) for seed, idle in enumerate(rests)]
    episodes = [
        episode_of(
            [it["hand"] + shaky * 5e-4 * it["noise"][::-1]],
            [it[signal] + shaky * tremor * it["noise"], it["gripper"]],
        )
        for it in arms
    ]
    found = idle_starts(episodes, robot_of(kind))
    assert found[:3] == [0, 0, 0]
    np.testing.assert_allclose(found, rests, atol=3 if shaky else 1)


def test_what_does_and_does_not_end_a_rest():
    it = arm(0, idle=30)
    glitch, early_grip, home = it["target"].copy(), it["gripper"].copy(), it["hand"] * 0 + it["hand"][0]
    glitch[10] += 0.05
    early_grip[12:] = 1
    episodes = [
        episode_of([it["hand"]], [glitch, it["gripper"]]),
        episode_of([it["hand"]], [it["target"], early_grip]),
        episode_of([it["hand"][30:]], [home[30:] + 0.1, it["gripper"][30:]]),  # A steady target, far away.
        episode_of([home], [home + 1e-4 * it["noise"], it["gripper"] * 0]),  # Never moves.
        episode_of([home[:1]], [home[:1], it["gripper"][:1]]),
    ]
    assert idle_starts(episodes, robot_of("absolute")) == [30, 12, 0, 0, 0]


def test_statistics_are_those_of_the_pooled_rows():
    varying = np.concatenate([np.linspace(40, 50, 100), np.linspace(0, 10, 900)])
    rows = np.stack([varying, np.full(1000, 0.1)], axis=1).astype(np.float32)
    found, exact = statistics(rows), rows.astype(np.float64)
    assert found.q99[0] == pytest.approx(49, abs=0.1)
    assert (found.std[1], found.mean[1]) == (0, exact[0, 1])
    quantiles = [found.min, found.q01, found.q10, found.q50, found.q90, found.q99, found.max]
    np.testing.assert_allclose(quantiles, np.quantile(exact, [0, 0.01, 0.1, 0.5, 0.9, 0.99, 1], axis=0))
    np.testing.assert_allclose([found.mean, found.std], [exact.mean(0), exact.std(0)])
    with pytest.raises(UserError, match="at least one row"):
        statistics(rows[:0])


def test_the_summary_is_json_and_names_still_dimensions(tmp_path):
    episode = random_recording(length=50, action_dim=3)
    episode.actions[:, 1], episode.actions[:, 2] = 0.5, np.linspace(1.5686, 1.5696, 50)
    write_dataset(tmp_path, [episode], robot_for(episode))
    assert json.loads(json.dumps(inspect(tmp_path))) == {
        "format": "lerobot_v3.0",
        "episodes": 1,
        "frames": 50,
        "fps": 10,
        "cameras": ["top"],
        "picture_sizes": {"top": [[16, 16]]},
        "episodes_viewed": 1,
        "faults": [],
        "state_dim": 3,
        "action_dim": 3,
        "actions": [{"name": f"a{n}", "kind": "delta", "anchor": None} for n in range(3)],
        "instructions": ["move the block"],
        "problems": ["Constant action dimension: 1 (a1).", "Nearly constant action dimension: 2 (a2)."],
    }
