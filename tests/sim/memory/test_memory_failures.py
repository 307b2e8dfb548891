"""Each way to fail, acted out with the real physics."""

from dataclasses import replace

import numpy as np
import pytest

from dejavla import UserError
from dejavla.sim.memory import make
from dejavla.sim.memory.audit import demonstrate
from dejavla.sim.memory.rig import CLOSED, OPEN
from dejavla.sim.memory.scenery import BUTTON_TOP
from dejavla.sim.memory.skills import Skill, press, transfer, wait
from dejavla.sim.memory.tasks.order_try import ORDERS
from dejavla.sim.memory.tasks.polarity_try import turn

POSES = (0.03, 0.5, -0.02, -0.7)
RGB = ("red", "green", "blue")


def move(part, spot, **miss):
    """A transfer that misses its spot by the given x, y or yaw."""

    def motion(hand):
        spots = hand.env.spots
        spots["miss"] = replace(spots[spot], **{key: getattr(spots[spot], key) + miss[key] for key in miss})
        carrying = transfer(part, "miss", "").motion(hand)
        yield next(carrying)
        del spots["miss"]
        yield from carrying

    return Skill(motion, "move")


def push(*buttons):
    return [press(button, "press") for button in buttons]


def path(*waypoints):
    """Straight lines through (x, y, z, fingers), with a pause at each."""

    def motion(hand):
        for *position, fingers in waypoints:
            for _ in range(14):
                yield hand.towards(np.array([*position, 0]), fingers)

    return Skill(motion, "path")


def watching(env):
    return wait(env.locked_until, "watch")


def drag(env, part, *way):
    x, y = env.parts[part].pose[:2]
    z = env.grip_height
    return path((x, y, 0.12, OPEN), (x, y, z, OPEN), (x, y, z, CLOSED), (*np.add((x, y, z), way), CLOSED))


def try_pair(left, right):
    return [turn("left", left), turn("right", right), *push("test")]


def another_wrong_order(env):
    return env.enter(next(order for order in ORDERS if order != env.shown and not env.rules.works(order)))


def sweep(env, part, to_x):
    x, y = env.parts[part].pose[:2]
    return path((x - 0.04, y, 0.1, CLOSED), (x - 0.04, y, 0.006, CLOSED), (to_x, y, 0.006, CLOSED))


TO_CENTRE = move("puck", "centre")
TO_RIGHT = move("first", "right")
SWAP = [move("first", "middle"), move("second", "left"), move("first", "right")]
TO_JIG = move("red", "jig")
COVERS = [move(f"{side}_cup", f"{side}_centre") for side in ("left", "middle", "right")]

# By task: the secret, then each mistake's script and its failure reason.
MISTAKES = {
    "match_sample": (
        1,
        {"another object": (lambda env: [watching(env), move("slot2", "bin")], "wrong_choice")},
    ),
    "which_moved": (
        "left",
        {
            "moved puck again": ([TO_RIGHT, *push("button"), move("first", "centre")], "wrong_choice"),
            "missing press": ([TO_RIGHT, move("second", "centre")], "wrong_count"),
            "early press": (push("button"), "wrong_count"),
            "second press": ([TO_RIGHT, *push("button", "button")], "wrong_count"),
        },
    ),
    "put_back": (
        "right",
        {
            "another mat": ([TO_CENTRE, *push("button"), move("puck", "back")], "wrong_choice"),
            "another mat's edge": ([move("puck", "back", y=-0.045)], "wrong_choice"),
            "missing press": ([TO_CENTRE, move("puck", "right")], "wrong_count"),
            "early press": (push("button"), "wrong_count"),
            "second press": ([TO_CENTRE, *push("button", "button")], "wrong_count"),
            "off the table": (lambda env: [sweep(env, "puck", 0.25)], "dropped"),
        },
    ),
    "swap_cubes": (
        "middle",
        {
            "early press": ([SWAP[0], *push("button")], "wrong_count"),
            "no swap": ([SWAP[0], move("first", "left"), SWAP[0], *push("button")], "wrong_choice"),
            "fourth move": ([*SWAP, move("first", "middle")], "wrong_count"),
            "two in a tray": (
                [move("first", "middle", y=0.02), move("second", "middle", y=-0.02)],
                "wrong_choice",
            ),
            "outside the trays": ([move("first", "middle", y=0.04)], "dropped"),
        },
    ),
    "swap_poses": (
        POSES,
        {
            "blue first": ([move("blue", "jig")], "wrong_choice"),
            "beside the jig": ([move("red", "jig", x=0.032)], "dropped"),
            "askew in the jig": ([move("red", "jig", yaw=np.radians(13))], "dropped"),
            "wrong place": ([TO_JIG, move("blue", "left", y=-0.032)], "wrong_choice"),
            "wrong yaw": ([TO_JIG, move("blue", "left", yaw=np.radians(18))], "wrong_choice"),
        },
    ),
    "polarity_try": (
        (1, 1),
        {
            "same pair": (try_pair(1, -1) * 2, "repeat"),
            "cell at zero": ([turn("left", 1), *push("test")], "wrong_choice"),
        },
    ),
    "order_try": (
        0,
        {
            "displayed order": (lambda env: [watching(env), env.enter(env.shown)], "repeat"),
            "failed order": (lambda env: [watching(env), *[another_wrong_order(env)] * 2], "repeat"),
        },
    ),
    "uncover_in_order": (
        RGB,
        {
            "wrong cup rises": ([*COVERS, move("middle_cup", "middle_discard")], "wrong_choice"),
            "wrong cup slides": (lambda env: [drag(env, "right_cup", 0, -0.03, 0)], "wrong_choice"),
            "cube pushed aside": (lambda env: [sweep(env, "middle_cube", 0.03)], "dropped"),
            "wrong cube covered": ([move("left_cup", "middle_centre")], "wrong_choice"),
        },
    ),
    "press_count": (
        (2, 2),
        {
            "one too many": (push("left", "left", "left"), "wrong_count"),
            "left after middle": (push("left", "left", "middle", "left"), "wrong_count"),
            "early confirmation": (push("left", "left", "middle", "confirm"), "wrong_count"),
        },
    ),
}


@pytest.mark.parametrize(
    ("task", "mistake"), [(task, name) for task in MISTAKES for name in MISTAKES[task][1]]
)
def test_a_mistake_ends_the_episode_at_once_and_for_good(task, mistake):
    secret, mistakes = MISTAKES[task]
    script, reason = mistakes[mistake]
    plan = script if callable(script) else lambda _: script
    env = make(task)
    episode, info = demonstrate(env, 0, secret=secret, script=plan, pictures=False)
    assert (info["success"], info["failure"]) == (False, reason)
    assert len(episode.segments) == len(plan(env))
    with pytest.raises(UserError, match="Call reset"):
        env.step(episode.actions[-1])


@pytest.mark.parametrize(
    ("task", "secret", "script"),
    [
        ("put_back", "left", [move("puck", "centre", y=0.04), move("puck", "centre", x=0.02)]),
        ("swap_cubes", "middle", [move("second", "middle"), move("first", "right"), move("second", "left")]),
        ("swap_poses", POSES, [TO_JIG, move("blue", "left", y=0.02, yaw=np.radians(12))]),
        (
            "uncover_in_order",
            RGB,
            [*COVERS, move("left_cup", "middle_discard"), move("middle_cup", "left_discard")],
        ),
    ],
)
def test_what_the_rules_allow_succeeds(task, secret, script):
    _, info = demonstrate(make(task), 0, secret=secret, script=lambda _: script, pictures=False)
    assert info["success"]


def test_a_missed_pose_reports_its_errors():
    script = [TO_JIG, move("blue", "left", y=-0.04, yaw=0.5)]
    _, info = demonstrate(make("swap_poses"), 0, secret=POSES, script=lambda _: script, pictures=False)
    assert info["position_error"] == pytest.approx(0.04, abs=0.006)
    assert info["yaw_error"] == pytest.approx(0.5, abs=0.06)


def test_a_pose_spoilt_after_it_was_judged_is_no_success():
    def nudge_then_finish(hand):
        x, y, _, yaw = hand.env.parts["blue"].pose
        hand.rig.put("blue", x, y, yaw + 0.5)
        yield from move("red", "right").motion(hand)

    script = [TO_JIG, move("blue", "left"), Skill(nudge_then_finish, "finish")]
    _, info = demonstrate(make("swap_poses"), 0, secret=POSES, script=lambda _: script, pictures=False)
    assert info["failure"] == "dropped"


def test_idling_is_truncated_at_the_limit():
    env = make("put_back")
    env.render_on_demand = True
    env.reset(seed=0)
    endings = [env.step(np.array([0, 0, 0, 0, OPEN]))[2:] for _ in range(200)]
    assert endings[-2] == (False, False, {"success": False})
    assert endings[-1] == (False, True, {"success": False, "failure": "timeout"})


@pytest.mark.parametrize(
    ("depths", "presses"),
    [([0.004], 0), ([0.007], 1), ([0.007, 0.003, 0.007], 1), ([0.007, -0.002, 0.007], 2)],
)
def test_a_button_counts_at_5_mm_and_rearms_below_1_mm(depths, presses):
    env = make("press_count")
    env.reset(seed=0, options={"secret": (5, 5)})
    above = np.array([*env.rig.place_of("left"), BUTTON_TOP + 0.01, 0])
    env.rig.teleport(above)
    for z in np.repeat([above[2], *(BUTTON_TOP - np.array(depths))], 4):
        env.step(np.array([0, 0, z - env.rig.pose[2], 0, CLOSED]))
    assert env.rules.progress == presses


def test_a_press_within_one_control_step_counts():
    env = make("press_count")
    env.reset(seed=0)
    env.rig.data.joint("left").qvel = 1.5
    env.step(np.array([0, 0, 0, 0, OPEN]))
    assert env.rig.joint("left") < 0.001
    assert env.rules.progress == 1


def test_strict_demands_a_return_to_park():
    def skip_park(env):
        x, y = env.rig.place_of("left")
        return [path(*[(x, y, z, CLOSED) for z in (0.05, 0.01, 0.05, 0.01)])]

    def outcome(strict):
        return demonstrate(make("press_count", strict=strict), 0, script=skip_park, pictures=False)[1]

    assert outcome(strict=False) == {"success": True}
    assert outcome(strict=True) == {"success": False, "failure": "not_parked"}
