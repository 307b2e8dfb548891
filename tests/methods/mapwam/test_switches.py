"""Each ablation trains and takes effect, and a running policy needs nothing of its data."""

import shutil

import numpy as np
import pytest
from small import act, arm_recording, labelled_episodes, make_rig, train_small, write_arm_dataset

import dejavla
from dejavla.methods.mapwam.segmenter import Segmenter

SWITCHES = [
    {"progress": "done_classifier"},
    {"progress_condition": False},
    {"visual_plan": False},
    {"visual_memory": False},
    {"context": "full_history"},
    {"segments": "discovered"},
    {"segments": "fixed"},
    {"plan_source": "generated"},
    {"video_loss_weight": 0},
    {"progress_jitter": 0},
    {"plan_noise": 0},
    {"states": False},
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("switches") / "data", labelled_episodes())


def trained(data, out, switches):
    return dejavla.load(train_small(data, out, method="mapwam", holdout=0, mapwam=switches), "cpu")


@pytest.fixture(scope="module")
def usual_actions(data):
    return act(trained(data, data.with_name("usual"), {}), arm_recording(9))


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_each_switch_trains_saves_loads_and_acts_differently(data, usual_actions, tmp_path, switches):
    actions = act(trained(data, tmp_path, switches), arm_recording(9))
    assert np.isfinite(actions).all()
    assert not np.array_equal(actions, usual_actions)


def test_with_predicted_labels_the_executor_is_told_what_the_language_planner_says():
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam={"label_source": "predicted"})
    planning = rig.model.mapwam.planning
    story = planning.stories(rig.corpus, np.array([0]), np.array([0])).with_sights(planning.sight)
    said = planning.language(story.records)[0][0, :3, :3].argmax(dim=1)
    assert rig.sample([0, 12, 28]).inputs.recalled["mapwam"].label.equal(said)
    assert not said.equal(story.labels[0, :3])


def test_each_calibration_acts_differently_on_the_same_weights(monkeypatch):
    # Random frames are all equally far apart, which the distance would take for a tie.
    monkeypatch.setattr("dejavla.methods.mapwam.alignment._TIED", 1.0)
    rigs = [make_rig(method="mapwam", mapwam={"calibration": kind}) for kind in ("none", "latent", "learned")]
    assert len({act(rig.policy, arm_recording(9)).tobytes() for rig in rigs}) == 3


def test_a_running_policy_gets_no_true_label_or_boundary(data, usual_actions, tmp_path, monkeypatch):
    own = shutil.copytree(data, tmp_path / "data")
    run = train_small(own, tmp_path / "run", method="mapwam", holdout=0)
    shutil.rmtree(own)
    monkeypatch.delattr(Segmenter, "segments")
    episode, controller = arm_recording(9), dejavla.load(run, "cpu").start("lift the cup")
    for step, expected in enumerate(usual_actions):
        images = {camera: episode.frame(camera, step) for camera in episode.cameras}
        offered = {"subtask": "go home", "subtask_start": True, "progress": 1.0}
        assert np.array_equal(
            controller.step({"images": images, "state": episode.states[step], **offered}), expected
        )


def test_limits_that_cannot_tile_an_episode_are_refused():
    with pytest.raises(dejavla.UserError, match="at least twice"):
        make_rig(method="mapwam", mapwam={"shortest": 30, "longest": 40})
