"""The prior, and the source that it shifts."""

import numpy as np
import pytest
import torch
from small import make_rig, unit_noise
from torch.testing import assert_close

from dejavla.nn import flow
from dejavla.training.samples import Sampler


def prior_of(rig, sample):
    return rig.model.unimpa.proposer(sample.inputs.recalled["unimpa"]).detach()


@pytest.mark.parametrize("scale", [0, 0.5, 3])
def test_the_oracle_velocity_takes_the_sampler_to_the_actions_for_any_shift(scale):
    rig = make_rig(flow_steps=5, unimpa={"prior_scale": scale})
    sample, noise = rig.sample([5, 9]), unit_noise(2, 3)
    source = noise + scale * prior_of(rig, sample)[:, None]
    velocity = source - sample.chunk[:, None]
    # A constant velocity ends at the actions only if the sampler starts from the shifted source.
    rig.model.denoise = lambda _, noisy, time, timing: noisy - time[..., None, None] * velocity
    assert_close(rig.model.sample(sample.inputs, noise), sample.chunk[:, None].expand_as(noise))


def test_the_source_has_the_scaled_prior_as_its_mean_and_unit_variance_in_training_and_in_use(monkeypatch):
    rig = make_rig(unimpa={"prior_scale": 4})
    sample, sources = rig.sample([5]), []
    expected = 4 * prior_of(rig, sample)[0]

    def denoise(_, noisy, time, timing=None):
        sources.append(noisy[0])
        return noisy

    rig.model.denoise = denoise
    monkeypatch.setattr(flow, "draw_times", lambda shape, device: torch.ones(shape))
    rig.model.figures(sample, 4000, 0.0)
    rig.model.sample(sample.inputs, unit_noise(1, 4000))
    assert expected.abs().max() > 0.5
    for source in sources[:2]:
        assert_close(source.mean(dim=0), expected, atol=0.08, rtol=0)
        assert_close(source.std(dim=0), torch.ones_like(expected), atol=0.06, rtol=0)


def test_the_first_step_has_no_prior(rig):
    (contribution,) = rig.model.encode(rig.sample([0, 1]).inputs).contributions
    assert not contribution.shift[0].any()
    assert contribution.shift[1].all()


def test_the_prior_loss_is_the_squared_error_over_real_steps_that_have_a_past():
    rig = make_rig(unimpa={"prior_loss": 3})
    sample = rig.sample([0, 5, 17])
    squares = (prior_of(rig, sample) - sample.chunk).square()
    assert_close(rig.figures(sample)["loss_prior"], 3 * torch.cat([squares[1], squares[2, :3]]).mean())


@pytest.mark.parametrize("detach", [True, False])
def test_the_action_loss_trains_the_proposer_only_when_the_prior_is_attached(detach):
    rig = make_rig(unimpa={"prior_detach": detach})
    rig.figures(rig.sample([5, 9]))["loss_action"].backward()
    assert (rig.model.unimpa.proposer.layers[0].weight.grad is None) == detach


def test_training_withholds_some_priors_and_blurs_the_past():
    rig = make_rig(unimpa={"prior_dropout": 0.25, "history_noise": 0.2})
    rows = np.full(400, 12)
    sample = Sampler(rig.model).sample(rig.corpus, rows, np.random.default_rng(0))
    recalled = sample.inputs.recalled["unimpa"]
    contribution = rig.model.unimpa.contribute(sample.inputs, rig.model.backbone)
    assert recalled.given.float().mean().item() == pytest.approx(0.75, abs=0.07)
    assert (recalled.past.numpy() - rig.corpus.past(rows)).std() == pytest.approx(0.2, rel=0.05)
    assert contribution.shift.flatten(1).any(dim=1).equal(recalled.given)
