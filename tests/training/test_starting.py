"""Training from a LeRobot checkpoint, a bare VLM, or an earlier run."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from shrunken import PRETRAINED, shrunken_checkpoint, write_language_model
from small import (
    ARM,
    TASKS,
    arm_recording,
    interrupted,
    no_report,
    observation_at,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla.errors import UserError
from dejavla.policy import Run
from dejavla.policy.run import read_tensors
from dejavla.schema import ActionDimension

UNMOVED = {"learning_rate": 1e-12, "steps": 1}
QUICK = {"method": "flow", "batch_size": 4, "steps": 2, "dtype": "float32", "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm")


@pytest.fixture(scope="module")
def earlier(data, tmp_path_factory):
    return train_small(data, tmp_path_factory.mktemp("earlier") / "run", method="unimpa")


def train(data, out, **settings):
    with no_report():
        return dejavla.train(data, out, **QUICK | settings)


def weights(run):
    return read_tensors(Run(run).weights)[0]


@pytest.mark.parametrize("kind", PRETRAINED)
def test_a_run_begins_where_the_checkpoint_was_and_needs_it_no_more(tmp_path, kind):
    """The data lists its cameras in another order, and its pictures must be padded."""
    episodes = [arm_recording(n, 30) for n in range(4)]
    episodes = [replace(e, pictures={c: e.pictures[c][:, :20] for c in ("wrist", "top")}) for e in episodes]
    data = write_arm_dataset(tmp_path / "data", episodes, replace(ARM, cameras=("wrist", "top")))
    origin = shutil.copytree(shrunken_checkpoint(kind), tmp_path / "origin")
    before = dejavla.load(origin, "cpu")
    run = train(
        data,
        tmp_path / "run",
        start_from=origin,
        method="unimpa",
        unimpa={"span": 4, "target_encoder": "own"},
        **UNMOVED,
    )
    shutil.rmtree(origin)
    after = dejavla.load(run, "cpu")
    expected, actions = (
        policy.start(TASKS[0]).predict(observation_at(episodes[0], 0)) for policy in (before, after)
    )
    inside = (after.scaling.low < expected) & (expected < after.scaling.high)
    assert inside.mean() > 0.3
    np.testing.assert_allclose(actions[inside], expected[inside], atol=1e-5)
    assert (after.config.training["optimizer"], after.chunk, after.image_size) == ("adamw", 8, 32)


def test_only_smolvlas_expert_trains_by_default(data, tmp_path):
    before = dejavla.load(shrunken_checkpoint("smolvla"), "cpu").model.state_dict()
    after = weights(train(data, tmp_path / "run", start_from=shrunken_checkpoint("smolvla")))
    moved = {name.split(".")[1] for name in before if not before[name].equal(after[name])}
    assert moved == {"expert", "state", "time", "action_in", "action_out"}


@pytest.mark.parametrize("factor", [100, 0.001])
def test_data_in_other_units_gets_its_own_statistics_in_the_checkpoints_manner(tmp_path, factor):
    episodes = [arm_recording(n, 60) for n in range(4)]
    episodes = [
        replace(each, states=factor * each.states, actions=factor * each.actions) for each in episodes
    ]
    data = write_arm_dataset(tmp_path / "data", episodes)
    scaling = Run(train(data, tmp_path / "run", start_from=shrunken_checkpoint("pi05"), holdout=0)).scaling()
    states, actions = (
        np.concatenate([getattr(each, part) for each in episodes]) for part in ("states", "actions")
    )
    for scaled in (scaling.state.apply(states), scaling.scale_chunk(actions[:, None], states)[:, 0]):
        np.testing.assert_allclose(np.quantile(scaled, [0.01, 0.99], axis=0).T - [-1, 1], 0, atol=1e-4)


def test_from_a_bare_vlm_with_lora_the_new_expert_trains_in_full_and_the_run_resumes(data, tmp_path):
    settings = {"start_from": write_language_model(tmp_path / "vlm"), "lora": 2, "chunk": 8, "steps": 4}
    whole = weights(train(data, tmp_path / "whole", **settings))
    with interrupted("policy", 1):
        train(data, tmp_path / "parts", **settings)
    adapted = {
        name.split(".")[1] for name in read_tensors(Run(tmp_path / "parts").checkpoint)[0] if "lora_" in name
    }
    assert adapted == {"reader"}
    torch.testing.assert_close(weights(train(data, tmp_path / "parts", resume=True, steps=4)), whole)
    assert whole["backbone.action_out.weight"].any()


def test_from_a_run_on_new_tasks_its_weights_and_words_carry_over(earlier, tmp_path):
    tasks = ("wipe the table", "push the box")
    data = write_arm_dataset(tmp_path / "data", [arm_recording(50 + n, 20, tasks[n % 2]) for n in range(6)])
    history = {"width": 16, "feature_channels": 4, "pixel_size": 16}
    run = train(
        data, tmp_path / "run", start_from=earlier, method="unimpa,history", history=history, **UNMOVED
    )
    before, after = (dejavla.load(each, "cpu").model for each in (earlier, run))
    torch.testing.assert_close(after.backbone.reader.state_dict(), before.backbone.reader.state_dict())
    torch.testing.assert_close(after.unimpa.world.state_dict(), before.unimpa.world.state_dict())
    torch.testing.assert_close(
        *(each.backbone.words(each.backbone.tokenize(tasks[1:])) for each in (before, after))
    )
    assert after.unimpa.banks.origins.shape[1] > before.unimpa.banks.origins.shape[1]


def test_from_a_run_on_another_robot_what_does_not_fit_starts_fresh_and_is_named(earlier, tmp_path, capsys):
    robot = replace(ARM, actions=(ActionDimension("a", "delta"), ActionDimension("b", "delta")))
    episodes = [replace(each := arm_recording(n), actions=each.actions[:, :2]) for n in range(3)]
    run = train(write_arm_dataset(tmp_path / "data", episodes, robot), tmp_path / "run", start_from=earlier)
    assert "backbone.action_in.weight" in capsys.readouterr().err
    assert dejavla.load(run, "cpu").action_dim == 2


def test_what_cannot_be_started_from_is_refused_before_anything_is_written(data, earlier, tmp_path):
    refused = {
        "has the backbone tiny": {"start_from": earlier, "backbone": "pi05"},
        "needs weights to start from": {"backbone": "pi05"},
        "change the shape of backbone": {"start_from": earlier, "tiny": {"expert_width": 48}},
        "is not a run": {"start_from": data},
        "Leave --statistics out": {"start_from": earlier, "chunk": 4, "statistics": "checkpoint"},
    }
    for message, settings in refused.items():
        with pytest.raises(UserError, match=message):
            train(data, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="would be lost"):
        train(data, earlier, start_from=earlier, overwrite=True)
