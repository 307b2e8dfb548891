"""SmolVLA and pi0.5: their masks, their loss, and each fast path against the plain one."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from shrunken import PRETRAINED, shrunken_checkpoint
from small import TASKS, arm_recording, make_rig, observation_at
from torch.testing import assert_close

import dejavla
from dejavla.backbones.pretrained import Pi05, SmolVLA
from dejavla.backbones.pretrained.architecture import PI05, SMOLVLA
from dejavla.data import cache_frames
from dejavla.errors import UserError
from dejavla.nn import flow

NOISE = torch.randn(2, 1, 8, 32, generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 2e-5, "rtol": 0}


@pytest.fixture(scope="module", params=PRETRAINED)
def rig(request):
    return make_rig(method="flow", backbone=request.param)


@pytest.fixture
def inputs(rig):
    return rig.sample([2, 25]).inputs


def test_padding_and_a_masked_camera_change_nothing(rig, inputs):
    alone = rig.model.sample(inputs._replace(images=inputs.images[:, 1:]), NOISE)
    text, cameras = torch.nn.functional.pad(inputs.text, (0, 9), value=-1), torch.tensor([[False, True]] * 2)
    assert_close(rig.model.sample(inputs._replace(text=text, cameras=cameras), NOISE), alone, **CLOSE)
    assert not rig.model.sample(inputs, NOISE).allclose(alone, atol=1e-3)


def test_a_row_and_a_draw_are_the_same_alone_as_with_others(rig, inputs):
    together = rig.model.sample(inputs, torch.cat([-NOISE, NOISE], dim=1))
    assert_close(rig.model.sample(rig.sample([25]).inputs, NOISE[1:]), together[1:, 1:], **CLOSE)


def test_cached_features_give_the_actions_of_the_pictures(rig, inputs):
    cached = inputs._replace(
        images=0 * inputs.images, features=rig.model.backbone.frozen_features(inputs.images)
    )
    assert_close(rig.model.sample(cached, NOISE), rig.model.sample(inputs, NOISE), **CLOSE)


def test_only_smolvlas_actions_are_causal(rig, inputs):
    changed = NOISE.clone()
    changed[:, :, -1] += 1
    earlier = [rig.model.sample(inputs, noise)[:, :, :-1] for noise in (NOISE, changed)]
    assert torch.allclose(*earlier, atol=1e-5) == isinstance(rig.model.backbone, SmolVLA)


def test_the_loss_is_the_velocitys_error_over_real_steps_and_dimensions(rig):
    sample, time = rig.sample([2, 17]), torch.tensor([[0.3], [0.004]])
    assert not sample.valid.all()
    with (
        mock.patch.object(flow, "draw_times", return_value=time),
        mock.patch.object(torch, "randn", return_value=NOISE),
        mock.patch.object(rig.model.backbone, "read_actions", return_value=torch.ones_like(NOISE)),
    ):
        loss = rig.model.figures(sample, 1, 0.0)["loss_action"]
    assert_close(
        loss, (1 - (NOISE[:, 0, :, :4] - sample.chunk))[sample.valid].square().mean(), atol=0, rtol=1e-4
    )


@pytest.mark.parametrize(("backbone", "method"), [("smolvla", "flow"), ("pi05", "unimpa")])
def test_the_sampler_compiles_as_one_graph(backbone, method):
    rig = make_rig(method=method, backbone=backbone, flow_steps=1)
    inputs, compiled = (
        rig.sample([2, 25]).inputs,
        torch.compile(rig.model.sample, backend="eager", fullgraph=True),
    )
    with torch.inference_mode():
        assert_close(compiled(inputs, NOISE), rig.model.sample(inputs, NOISE))


@pytest.mark.parametrize("backbone", PRETRAINED)
def test_the_sampler_never_reads_a_value_back(backbone):
    """The meta device has no values, so anything that would make a GPU's host wait fails on it."""
    rig = make_rig(method="unimpa", backbone=backbone)
    inputs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: each.to("meta"), rig.sample([2, 25]).inputs
    )
    with mock.patch("dejavla.backbones.pretrained.base.torch.autocast"):  # Which that device lacks.
        assert rig.model.to("meta").sample(inputs, NOISE.to("meta")).shape == NOISE.shape


@pytest.mark.parametrize("backbone", PRETRAINED)
def test_weights_held_in_bfloat16_stray_no_further_than_autocast_does(backbone):
    exact, held = (
        dejavla.load(shrunken_checkpoint(backbone), "cpu", dtype) for dtype in ("float32", "bfloat16")
    )
    assert held.model.backbone.reader.layer(0).expand.weight.dtype == torch.bfloat16
    policies, observation = (
        (exact, held, replace(exact, dtype=torch.bfloat16)),
        observation_at(arm_recording(0), 0),
    )
    right, *rounded = (policy.start(TASKS[0]).sample(observation, 8) for policy in policies)
    errors = [np.abs(chunks - right).mean() for chunks in rounded]
    assert 0 < errors[0] < 1.5 * errors[1] < 0.05


@pytest.mark.parametrize(("framing", "rows"), [("centre", slice(7, 24)), ("corner", slice(15, 32))])
def test_the_cache_pads_pictures_without_changing_their_shape(framing, rows):
    episode = arm_recording(0, 2)
    episode.pictures = {"top": np.full((2, 50, 90, 3), 200, np.uint8)}
    expected = np.zeros((32, 32, 3), np.uint8)
    expected[rows] = 200
    assert (cache_frames([episode], ["top"], 32).read(1) == 200).all()
    assert np.array_equal(cache_frames([episode], ["top"], 32, framing).read(1)[0], expected)


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({}, ", State: -1 128 255"),
        ({"pad_state_in_prompt": True}, ", State: -1 128 255" + " 128" * 29),
        ({"state_in_prompt": False}, ""),
    ],
)
def test_pi05_writes_the_state_as_its_options_say(options, state):
    backbone = dejavla.load(shrunken_checkpoint("pi05"), "cpu", options=options).model.backbone
    tokens = backbone.prompt([" Lift_it "], np.array([[-1.01, 0, 7]], np.float32))[0].tolist()
    assert backbone._tokenizer.decode(tokens) == f"Task: Lift it{state};\nAction: "


def test_pi05_refuses_a_prompt_that_would_lose_its_end():
    with pytest.raises(UserError, match="reads 200"):
        dejavla.load(shrunken_checkpoint("pi05"), "cpu").start("lift the cup " * 14)


def test_old_pi05_borders_can_be_asked_for():
    observation = {"images": {"top": np.full((16, 32, 3), 9, np.uint8)}, "state": np.zeros(3)}
    policy = dejavla.load(shrunken_checkpoint("pi05"), "cpu", options={"image_pad_value": -1})
    seen = []
    policy.model.backbone.tower.patches.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    policy.start(TASKS[0]).predict(observation)
    assert seen[0].min() == -3


@pytest.mark.parametrize(
    ("kind", "sizes", "millions"), [(SmolVLA, SMOLVLA, 450 - 9), (Pi05, PI05, 3353 - 109)]
)
def test_full_size_is_the_published_one_less_the_last_layers_unread_half(
    rig, tmp_path, kind, sizes, millions
):
    """SmolVLA is published with 450M weights and pi0.5 with 3,353M, of which 9M and 109M reach no action."""
    rig.model.backbone.save_files(tmp_path)
    (tmp_path / "architecture.json").write_text(sizes.model_dump_json())
    backbone = kind(kind.settings_type(), replace(rig.model.layout, files=tmp_path))
    assert abs(sum(weight.numel() for weight in backbone.parameters()) / 1e6 - millions) < 1
