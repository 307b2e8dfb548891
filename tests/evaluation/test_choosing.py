"""Finding a simulator's robot among a run's."""

from types import SimpleNamespace

import pytest
import torch

from dejavla import UserError, make_env
from dejavla.backbones.fleet import Member
from dejavla.evaluation.simulated import _plan
from dejavla.policy import Policy

SUITES = {"sawyer": "metaworld-mt10/push", "scara": "scara-mt10/push"}


def policy_of(**robots):
    members = [
        Member(name=name, robot=robot, instructions=(), recorded_size=24) for name, robot in robots.items()
    ]
    config = SimpleNamespace(robots=members, members=members, is_foreign=False)
    return Policy(config, None, None, torch.float32)


@pytest.fixture(scope="module")
def robots():
    """They have the same widths and camera."""
    return {name: make_env(suite, cameras="corner2").robot for name, suite in SUITES.items()}


def test_each_suite_gets_the_robot_whose_names_it_has(robots):
    trials = _plan(policy_of(**robots), ",".join(SUITES.values()), 1, 0, {}, 8)
    assert [trial.robot for trial in trials] == list(SUITES)


def test_the_user_chooses_where_two_robots_fit_or_none(robots):
    twins = policy_of(old=robots["scara"], new=robots["scara"])
    with pytest.raises(UserError, match="--robot: old, new"):
        _plan(twins, SUITES["scara"], 1, 0, {}, 8)
    with pytest.raises(UserError, match="None of the run's robots"):
        _plan(twins, SUITES["sawyer"], 1, 0, {}, 8)
    assert _plan(twins.for_robot("new"), SUITES["scara"], 1, 0, {}, 8)[0].robot == "new"
