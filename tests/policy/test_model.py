"""The loss that joins a backbone and its methods."""

import torch
from small import make_rig, total_loss
from torch.testing import assert_close

SHORT_EPISODE = range(74, 79)


def loss_and_gradients(rig, sample):
    rig.model.zero_grad()
    loss = total_loss(rig.figures(sample))
    loss.backward()
    return loss, {name: w.grad for name, w in rig.model.named_parameters() if w.grad is not None}


def test_padded_actions_change_neither_loss_nor_gradients():
    rig = make_rig()
    sample = rig.sample(SHORT_EPISODE)
    spoilt = sample._replace(chunk=sample.chunk.masked_fill(~sample.valid[..., None], 1000))
    assert sample.valid.sum(dim=1).tolist() == [5, 4, 3, 2, 1]
    assert_close(loss_and_gradients(rig, spoilt), loss_and_gradients(rig, sample), atol=0, rtol=0)


def test_the_action_loss_is_a_mean_over_real_entries_only():
    rig = make_rig(method="flow")
    sample = rig.sample(SHORT_EPISODE)
    rig.model.denoise = lambda _, noisy, time: torch.zeros_like(noisy)
    assert_close(rig.figures(sample)["loss_action"], sample.chunk[sample.valid].square().mean())


def test_every_weight_of_the_policys_stage_gets_a_gradient():
    rig = make_rig(unimpa={"gate": "always"})
    loss_and_gradients(rig, rig.sample([2, 5, 22]))
    trained = torch.nn.ModuleList([rig.model.backbone, *rig.model.unimpa.policy_parts()])
    assert [name for name, w in trained.named_parameters() if w.grad is None or not w.grad.any()] == []
