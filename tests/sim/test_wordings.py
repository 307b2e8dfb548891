"""Meta-World's instructions in other words."""

import numpy as np
import pytest

import dejavla
from dejavla.errors import UserError

instructions = pytest.importorskip("dejavla.sim.meta_world.instructions")


def test_no_wording_is_shared_between_tasks_or_between_training_and_testing():
    lists = [
        instructions.wordings(task, kind)
        for task in instructions.INSTRUCTIONS
        for kind in ("varied", "unseen")
    ]
    assert min(map(len, lists)) >= 3
    assert len({text for texts in lists for text in texts}) == sum(map(len, lists))


def test_a_seed_keeps_its_layout_under_any_wording_and_consecutive_seeds_take_all_in_turn():
    said, layouts = {}, {}
    for kind in ("standard", "unseen", "opposite"):
        env = dejavla.make_env("metaworld-mt10/window-open", wording=kind, step_limit=7)
        env.render_on_demand, said[kind] = True, []
        for seed in range(6):
            env.reset(seed=seed)
            said[kind].append(env.instruction)
        layouts[kind] = env.scene.data.xpos.copy()
    assert env.step_limit == 7
    assert said["standard"] == ["slide the window open"] * 6
    assert said["unseen"] == instructions.wordings("window-open", "unseen")
    assert said["opposite"] == instructions.wordings("window-close", "varied")[:6]
    assert np.array_equal(layouts["standard"], layouts["unseen"])


@pytest.mark.parametrize(
    ("wording", "message"), [("opposite", "reach has no opposite"), ("new", "Choose from")]
)
def test_wordings_that_do_not_exist_are_refused(wording, message):
    with pytest.raises(UserError, match=message):
        dejavla.make_env("metaworld-mt10/reach", wording=wording)
