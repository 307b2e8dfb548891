"""Muon, and the choice between it and AdamW."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dejavla.training import TrainSettings
from dejavla.training.optimizers import Muon, make_optimizers, orthogonalise


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (12, 12)])
def test_orthogonalising_keeps_the_singular_vectors_and_brings_the_values_near_one(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    values = torch.tensor([1e-3, 1, 1e3])[:, None] * torch.logspace(-1.5, 0, min(shape))
    core = left.mT @ orthogonalise(left @ values.diag_embed() @ right) @ right.mT
    reached = core.diagonal(dim1=1, dim2=2)
    assert_close(core, reached.diag_embed(), atol=1e-3, rtol=0)
    assert 0.6 < reached.min() <= reached.max() < 1.25


def test_a_zero_gradient_stays_zero():
    assert not orthogonalise(torch.zeros(1, 4, 6)).any()


def test_muon_equals_nesterov_momentum_orthogonalised_a_matrix_at_a_time():
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in ((6, 10), (6, 10), (10, 6), (4, 3, 2, 2))]
    expected, momenta = [w.clone() for w in weights], [torch.zeros_like(w) for w in weights]
    muon = Muon(weights, weight_decay=0.1, dtype=torch.float32)
    muon.param_groups[0]["lr"] = 0.05
    for _ in range(3):
        for weight, reference, momentum in zip(weights, expected, momenta, strict=True):
            weight.grad = torch.randn_like(weight)
            momentum.mul_(0.9).add_(weight.grad)
            direction = orthogonalise((weight.grad + 0.9 * momentum).flatten(1)[None])[0]
            size = 0.2 * max(direction.shape) ** 0.5
            reference -= 0.05 * (0.1 * reference + size * direction.view_as(weight))
        muon.step()
    assert_close(weights, expected, atol=1e-4, rtol=0)


def test_a_weight_without_a_gradient_is_left_alone():
    weight = torch.ones(4, 4)
    muon = Muon([weight], weight_decay=0.5, dtype=torch.float32)
    muon.param_groups[0]["lr"] = 1.0
    muon.step()
    assert weight.eq(1).all()


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_each_weight_has_one_optimizer_and_only_large_matrices_decay(name):
    modules = [nn.Linear(64, 64), nn.Conv2d(16, 64, 3), nn.Linear(3, 64), nn.Embedding(100, 64)]
    optimizers = make_optimizers(modules, TrainSettings(optimizer=name, weight_decay=0.3), torch.float32)
    taken = [
        (id(weight), isinstance(optimizer, Muon), group["weight_decay"])
        for optimizer in optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
    ]
    matrices = {id(module.weight) for module in modules[:2]}
    weights = [id(weight) for module in modules for weight in module.parameters()]
    expected = [(w, name == "muon", 0.3) if w in matrices else (w, False, 0) for w in weights]
    assert sorted(taken) == sorted(expected)
