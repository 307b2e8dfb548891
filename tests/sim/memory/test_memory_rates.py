"""The ceilings and guess rates, computed exactly by playing memoryless policies against the real rules."""

from copy import deepcopy
from itertools import product

import numpy as np
import pytest

from dejavla.sim.memory import TASKS
from dejavla.sim.memory.rules import Pick, Place, Press, Trials, Try
from dejavla.sim.memory.tasks import (
    match_sample,
    order_try,
    polarity_try,
    press_count,
    put_back,
    swap_cubes,
    swap_poses,
    uncover_in_order,
    which_moved,
)

SIDES = ("left", "middle", "right")
CHANCES = (0.2, 0.25, 1 / 3, 0.5, 0.75)  # Candidates for a policy's one free probability.
PRESS = [Press("button")]


def move(part, spot):
    return [Pick(part), Place(part, spot)]


def evenly(choices, total=1.0):
    return [(total / len(choices), events) for events in choices]


def success_rate(rules, policy):
    """Sum over every way the episode can go. `policy(rules)` lists (probability, events)."""
    if rules.outcome is not None:
        return float(rules.outcome == "success")
    rate = 0.0
    for probability, events in policy(rules):
        branch = deepcopy(rules)
        for event in events:
            branch.judge(event)
        rate += probability * success_rate(branch, policy)
    return rate


def over_secrets(task, rate):
    return np.mean([rate(secret) for secret in TASKS[task].secrets])


def after_first_transfer(first, press_chance, choices):
    """The scene is the same before and after the press. With no `press_chance`, the pose tells."""

    def policy(rules):
        if rules.progress == 0:
            return [(1, first)]
        pressing = float(rules.progress == 1) if press_chance is None else press_chance
        return [(pressing, PRESS), *evenly(choices, 1 - pressing)]

    return policy


def put_back_rate(press_chance):
    returns = [move("puck", mat) for mat in TASKS["put_back"].secrets]
    policy = after_first_transfer(move("puck", "centre"), press_chance, returns)
    return over_secrets("put_back", lambda mat: success_rate(put_back.rules_for(mat), policy))


def which_moved_rate(press_chance):
    def rate(occupied):
        first = move("first", "left" if occupied == "right" else "right")
        policy = after_first_transfer(
            first, press_chance, [move("first", "centre"), move("second", "centre")]
        )
        return success_rate(which_moved.rules_for(occupied), policy)

    return over_secrets("which_moved", rate)


def swap_cubes_rate(press_chance):
    def policy(rules):
        cubes = {tray: cube for cube, tray in rules.trays.items()}
        (empty,) = set(SIDES) - set(cubes)
        fill = move(cubes[SIDES[(SIDES.index(empty) + 1) % 3]], empty)
        pressing = float(rules.progress > 0 and empty == "left") if press_chance is None else press_chance
        return [(pressing, PRESS), (1 - pressing, fill)]

    return over_secrets("swap_cubes", lambda empty: success_rate(swap_cubes.Swap(empty), policy))


def press_count_rate(knows_last_button):
    def rate(counts):
        plan = ["left"] * counts[0] + ["middle"] * counts[1] + ["confirm"]

        def policy(rules):
            if not knows_last_button:
                return [(plan.count(button) / len(plan), [Press(button)]) for button in set(plan)]
            if rules.progress == 0:
                return [(1, [Press("left")])]
            last = plan[rules.progress - 1]
            moving_on, following = 1 / plan.count(last), "middle" if last == "left" else "confirm"
            return [(1 - moving_on, [Press(last)]), (moving_on, [Press(following)])]

        return success_rate(press_count.rules_for(counts), policy)

    return over_secrets("press_count", rate)


def match_sample_rate():
    picks = evenly([move(f"slot{slot}", "bin") for slot in range(4)])
    return over_secrets(
        "match_sample", lambda slot: success_rate(match_sample.rules_for(slot), lambda _: picks)
    )


def uncover_rate():
    def policy(rules):
        if rules.progress < 3:
            return [(1, move(f"{SIDES[rules.progress]}_cup", f"{SIDES[rules.progress]}_centre"))]
        still_covering = [step.part for step in rules.steps[rules.progress :]]
        return evenly([move(cup, "discard") for cup in still_covering])

    return over_secrets("uncover_in_order", lambda row: success_rate(uncover_in_order.rules_for(row), policy))


def random_tries(options):
    return lambda _: evenly([[Try(option)] for option in options])


def polarity_rate():
    pairs = polarity_try.PAIRS
    return over_secrets("polarity_try", lambda pair: success_rate(Trials(pairs, pair), random_tries(pairs)))


def order_rate():
    orders = order_try.ORDERS
    return over_secrets(
        "order_try", lambda secret: success_rate(order_try.rules_for(orders[2], secret), random_tries(orders))
    )


def swap_poses_rate():
    """Each piece goes to the middle of its range, which no other pose beats."""
    shares = np.linspace(-1, 1, 16, endpoint=False) + 1 / 16
    starts = [
        swap_poses.start_spot("left", *(swap_poses.RANGES[:2] * at)) for at in product(shares, repeat=2)
    ]
    return np.mean([spot.holds(np.array([spot.x, 0, 0, 0])) for spot in starts]) ** 2


def ceiling_and_guess(task):
    pressing = {"put_back": put_back_rate, "which_moved": which_moved_rate, "swap_cubes": swap_cubes_rate}
    if task in pressing:
        return max(map(pressing[task], CHANCES)), pressing[task](None)
    if task == "press_count":
        return press_count_rate(False), press_count_rate(True)
    rate = {
        "match_sample": match_sample_rate,
        "swap_poses": swap_poses_rate,
        "polarity_try": polarity_rate,
        "order_try": order_rate,
        "uncover_in_order": uncover_rate,
    }[task]()
    return rate, rate


@pytest.mark.parametrize("task", TASKS)
def test_the_rules_give_the_stated_rates(task):
    assert ceiling_and_guess(task) == pytest.approx((TASKS[task].ceiling, TASKS[task].guess))


def test_the_mean_rates():
    assert np.mean([task.ceiling for task in TASKS.values()]) == pytest.approx(0.182, abs=5e-4)
    assert np.mean([task.guess for task in TASKS.values()]) == pytest.approx(0.272, abs=5e-4)


def every_uncovering(_):
    covers = [move(f"{side}_cup", f"{side}_centre") for side in SIDES]
    return covers + [move(f"{side}_cup", "discard") for side in SIDES] * 3


def every_swap_length(empty):
    first, second = (tray for tray in SIDES if tray != empty)
    return [move("first", empty), PRESS, move("second", first), PRESS, move("first", second), PRESS]


RETRYING = {
    "match_sample": (match_sample.rules_for, lambda _: [move(f"slot{slot}", "bin") for slot in range(4)]),
    "put_back": (
        put_back.rules_for,
        lambda _: [move("puck", "centre"), PRESS, *(move("puck", mat) for mat in TASKS["put_back"].secrets)],
    ),
    "which_moved": (
        which_moved.rules_for,
        lambda occupied: [
            *(move("first", mat) for mat in ("left", "right") if mat != occupied),
            PRESS,
            *(
                move(puck, "centre")
                for puck in (["second", "first"] if occupied == "left" else ["first", "second"])
            ),
        ],
    ),
    "swap_cubes": (swap_cubes.Swap, every_swap_length),
    "uncover_in_order": (uncover_in_order.rules_for, every_uncovering),
    "press_count": (
        press_count.rules_for,
        lambda _: [[Press("left"), Press("middle"), Press("confirm")]] * 5,
    ),
}


@pytest.mark.parametrize("task", RETRYING)
def test_trying_every_option_does_not_beat_a_guess(task):
    rules_for, script = RETRYING[task]

    def succeeds(secret):
        rules = rules_for(secret)
        for events in script(secret):
            for event in events:
                rules.judge(event)
        return rules.outcome == "success"

    assert over_secrets(task, succeeds) <= TASKS[task].guess
