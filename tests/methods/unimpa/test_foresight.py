"""The World Expert and its losses."""

import torch
from small import make_rig, total_loss
from torch.testing import assert_close

from dejavla.methods.unimpa.world import WORLD
from dejavla.nn.images import shrink

ROWS = [2, 5, 22, 40]


def with_events(sample, fired):
    events = torch.tensor(fired, dtype=torch.bool)[:, None].expand(-1, 3)
    return sample._replace(targets={"unimpa": sample.targets["unimpa"]._replace(events=events)})


def test_the_transition_tokens_all_differ():
    rig = make_rig(unimpa={"queries": 16})
    transition = rig.model.encode(rig.sample([5]).inputs).outputs[WORLD][0, 0]
    assert len(transition) == 16
    assert torch.pdist(transition).min() > 0.1


def test_the_queries_are_constant_and_the_first_gradients_of_ordinary_size():
    rig = make_rig()
    world = rig.model.unimpa.world
    total_loss(rig.figures(rig.sample(ROWS))).backward()
    assert "queries" in dict(world.named_buffers())
    assert 0 < torch.nn.utils.clip_grad_norm_(world.parameters(), torch.inf) < 5
    assert torch.nn.utils.clip_grad_norm_(rig.model.parameters(), torch.inf) < 20


def test_with_no_sample_gated_the_pixel_loss_is_zero_and_gradients_are_finite():
    rig = make_rig(unimpa={"gate": "action"})
    figures = rig.figures(with_events(rig.sample(ROWS), [0, 0, 0, 0]))
    total_loss(figures).backward()
    assert figures["loss_pixel"] == 0
    assert rig.model.unimpa.world.stream.layers[0].project.weight.grad.any()
    assert all(weight.grad.isfinite().all() for weight in rig.model.parameters() if weight.grad is not None)


def test_the_losses_sum_over_views_and_average_over_the_whole_batch():
    rig = make_rig(unimpa={"gate": "action", "latent_weight": 2, "pixel_weight": 3})
    sample, method = with_events(rig.sample(ROWS), [0, 1, 0, 1]), rig.model.unimpa
    future, transition = sample.targets["unimpa"], rig.model.encode(sample.inputs).outputs[WORLD][:, 0]
    predicted = method.foresight.latent(transition)
    drawn = method.foresight.draw(transition, predicted, future, method.banks)
    pixels = (drawn - shrink(future.pictures, drawn.shape[2])).abs()
    figures, views = rig.figures(sample), 2
    assert_close(figures["loss_latent"], 2 * views * (predicted - future.features).square().mean())
    assert_close(figures["loss_pixel"], 3 * views * (pixels[1].mean() + pixels[3].mean()) / 4)


def test_the_visual_bank_feeds_the_pixel_head_alone():
    rig = make_rig(unimpa={"gate": "always"})
    before = rig.figures(rig.sample(ROWS))
    rig.model.unimpa.banks.visual_values.neg_()
    after = rig.figures(rig.sample(ROWS))
    assert [name for name in before if before[name] != after[name]] == ["loss_pixel"]
