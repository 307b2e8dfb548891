import pytest

from dejavla import UserError, make_env
from dejavla.sim.catalog import find_tasks
from dejavla.sim.seeds import Purpose, episode_seed


def test_a_list_keeps_its_order_and_names_each_task_once():
    tasks = find_tasks("metaworld-mt10/push-v3, metaworld-mt10")
    assert [task.name for task in tasks[:3]] == ["push", "reach", "pick-place"]
    assert len(tasks) == 10


@pytest.mark.parametrize(
    ("name", "options", "choice"),
    [
        ("metaworld", {}, "metaworld-mt10, metaworld-mt50, .*memory"),
        ("metaworld-mt10/soccer", {}, "reach, push"),
        ("metaworld-mt10", {}, "metaworld-mt10/reach"),
        ("metaworld-mt10/reach", {"size": 64}, "image_size, control"),
        ("metaworld-mt10/reach", {"control": "joint"}, "delta, absolute"),
    ],
)
def test_a_wrong_name_lists_the_choices(name, options, choice):
    with pytest.raises(UserError, match=choice):
        make_env(name, **options)


def test_no_two_episodes_share_a_seed():
    seeds = [
        episode_seed(purpose, seed, task, episode, attempt)
        for purpose in Purpose
        for seed in (-1, 0, 1, 2**70)
        for task in ("reach", "push")
        for episode in range(100)
        for attempt in (0, 1, 49)
    ]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 0 and max(seeds) < 2**63


def test_episodes_count_up_and_a_retry_keeps_its_remainder():
    seeds = [episode_seed(Purpose.COLLECTION, 7, "cups", episode) for episode in range(4)]
    assert seeds == list(range(seeds[0], seeds[0] + 4))
    retry = episode_seed(Purpose.COLLECTION, 7, "cups", 0, attempt=1)
    assert all(retry % cases == seeds[0] % cases for cases in range(2, 17))
