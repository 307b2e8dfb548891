"""Every method on every backbone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from shrunken import PRETRAINED, shrunken_checkpoint
from small import (
    TASKS,
    act,
    labelled_episodes,
    make_rig,
    observation_at,
    total_loss,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla.backbones import BACKBONES
from dejavla.methods import BASELINE, METHODS
from dejavla.policy import Policy
from dejavla.policy.run import read_tensors

EVERY = [*METHODS, ",".join(METHODS)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm", labelled_episodes())


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("method", [BASELINE, *METHODS])
def test_every_method_trains_and_acts_on_every_backbone(data, tmp_path, method, backbone):
    run = train_small(data, tmp_path / "run", method=method, backbone=backbone, steps=2)
    policy, episode = dejavla.load(run.rename(tmp_path / "moved"), device="cpu"), labelled_episodes()[0]
    actions = act(policy, episode)
    assert np.isfinite(actions).all()
    assert np.array_equal(actions, act(policy, episode))
    assert not np.allclose(actions, act(policy, episode, seed=1))
    if backbone in PRETRAINED and method != BASELINE:
        assert read_tensors(tmp_path / "moved" / "model.safetensors")[0][f"gates.{method}.factors"].any()


@pytest.mark.parametrize("backbone", PRETRAINED)
@pytest.mark.parametrize("method", EVERY)
def test_before_any_update_a_method_leaves_the_checkpoints_actions_within_1e_5(method, backbone):
    """All of the method's weights are random, those that start at zero too. Only its gate is as it was."""
    # Each step's instruction is the task.
    episodes = [
        replace(
            each,
            instruction=TASKS[0],
            segments=tuple(replace(part, label=TASKS[0]) for part in each.segments),
        )
        for each in labelled_episodes()
    ]
    rig, plain = (
        make_rig(episodes, method=method, backbone=backbone),
        dejavla.load(shrunken_checkpoint(backbone), "cpu"),
    )
    noise = np.random.default_rng(0).standard_normal((8, 32), np.float32)
    scaling = replace(plain.scaling, action=rig.corpus.scaling.action)

    def chunk(policy):
        controller = policy.start(TASKS[0])
        for step in range(4):
            controller.observe(
                observation_at(episodes[0], step, step=step, executed=episodes[0].actions[:step][-1:])
            )
        forecast = controller.forecast(
            observation_at(episodes[0], 4, step=4, executed=episodes[0].actions[3]), noise=noise
        )
        assert forecast.limit != 0
        return forecast.chunks[0, : forecast.limit]

    added = Policy(rig.config, rig.model, scaling, torch.float32)
    opened, expected = chunk(added), chunk(plain)
    assert not np.allclose(opened, expected[: len(opened)], atol=1e-3)
    for gate in rig.model.gates.values():
        gate.factors.data.zero_()
    closed = chunk(added)
    np.testing.assert_allclose(closed, expected[: len(closed)], atol=1e-5, rtol=0)


@pytest.mark.parametrize("backbone", PRETRAINED)
def test_a_steps_words_join_the_prompt_in_training_as_in_use(backbone):
    rig = make_rig(labelled_episodes(), method="mapwam", backbone=backbone)
    inputs = rig.sample([14]).inputs
    expected = rig.model.backbone.prompt([f"{TASKS[0]}. Now: press down"], inputs.state.numpy())
    assert inputs.text.equal(expected)


@pytest.mark.parametrize("backbone", PRETRAINED)
def test_every_weight_that_trains_gets_a_gradient_and_recomputing_changes_none(backbone):
    rig = make_rig(labelled_episodes(), method="history", backbone=backbone, **{backbone: {"train": "all"}})
    weights = [each for each in rig.model.backbone.parameters() if each.requires_grad]
    sample = rig.sample([3, 40, 50])
    plain = torch.autograd.grad(total_loss(rig.figures(sample)), weights)
    for stream in (rig.model.backbone.reader, rig.model.backbone.expert, rig.model.backbone.tower.stream):
        stream.recompute = True
    torch.testing.assert_close(torch.autograd.grad(total_loss(rig.figures(sample)), weights), plain)
