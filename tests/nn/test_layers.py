"""The small shared parts."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from dejavla.nn.layers import attend, masked_mean, mlp, sinusoids


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_training_equals_pytorchs_own_with_its_gradients(masked):
    torch.manual_seed(0)
    parts = [torch.randn(2, 3, length, 4, requires_grad=True) for length in (5, 7, 7)]
    mask = (torch.rand(2, 1, 5, 7) < 0.5) | (torch.arange(7) == 0) if masked else None
    ours, theirs = attend(*parts, mask), scaled_dot_product_attention(*parts, mask)
    direction = torch.randn_like(ours)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, parts, direction), torch.autograd.grad(theirs, parts, direction))


def test_a_masked_mean_divides_by_the_real_entries_only():
    values = torch.tensor([[1.0, 3.0], [torch.nan, 1000.0], [5.0, 7.0]])
    assert masked_mean(values, torch.tensor([[True], [False], [True]])) == 4


def test_a_masked_mean_of_nothing_is_zero_with_zero_gradients():
    values = torch.ones(3, requires_grad=True)
    mean = masked_mean(values, torch.zeros(3, dtype=torch.bool))
    mean.backward()
    assert mean == 0
    assert not values.grad.any()


def test_sinusoids_span_the_given_periods():
    # One unit is a whole turn, a half and a quarter of the periods 1, 2 and 4.
    expected = torch.tensor([[0.0, 0, 1, 1, -1, 0]])
    assert_close(sinusoids(torch.tensor([1.0]), 6, 1.0, 4.0), expected, atol=1e-6, rtol=0)


def test_an_mlp_that_starts_at_zero_gives_zero_and_can_learn():
    network = mlp(3, 8, 2, start_at_zero=True)
    outputs = network(torch.ones(4, 3))
    outputs.sum().backward()
    assert not outputs.any()
    assert network[-1].weight.grad.any()
