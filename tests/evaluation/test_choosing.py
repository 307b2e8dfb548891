"""Finding a simulator's robot among a run's."""

from types import SimpleNamespace

import pytest
import torch

from dejavla import UserError, make_env
from dejavla.backbones.fleet import Member
from dejavla.evaluation.fitting import fitting_robot
from dejavla.policy import Policy
from dejavla.sim.catalog import find_tasks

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


def chosen(policy, name):
    return fitting_robot(policy, *find_tasks(SUITES[name]), {}, 8).chosen


def test_each_suite_gets_the_robot_whose_names_it_has(robots):
    assert [chosen(policy_of(**robots), name) for name in SUITES] == list(SUITES)


def test_the_user_chooses_where_two_robots_fit_or_none(robots):
    twins = policy_of(old=robots["scara"], new=robots["scara"])
    with pytest.raises(UserError, match="--robot: old, new"):
        chosen(twins, "scara")
    with pytest.raises(UserError, match="None of the run's robots"):
        chosen(twins, "sawyer")
    assert chosen(twins.for_robot("new"), "scara") == "new"
