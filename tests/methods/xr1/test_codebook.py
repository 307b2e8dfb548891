"""The quantiser and the alignment, against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dejavla.methods.xr1.codebook import Codebook, alignment, redundancy, usage


def test_the_alignment_is_kl_from_motion_to_vision_over_channels_and_a_mean_over_codes():
    motion = torch.tensor([[[0.9, 0.1], [0.3, 0.7]]]).log()
    vision = torch.tensor([[[0.5, 0.5], [0.3, 0.7]]]).log()
    expected = (0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)) / 2
    assert alignment(motion, vision).item() == pytest.approx(expected)
    assert alignment(motion + 3, vision - 1).item() == pytest.approx(expected, abs=1e-6)
    assert alignment(motion, motion) == 0


def test_the_output_is_a_row_and_its_gradient_passes_straight_to_the_encoder():
    book, latents = Codebook(16, 4), torch.randn(3, 2, 4, requires_grad=True)
    codes, upstream = book(latents), torch.randn(3, 2, 4)
    assert codes.vectors.equal(book.rows[codes.indices])
    (codes.vectors * upstream).sum().backward()
    assert latents.grad.equal(upstream)
    assert book.learned.grad is None


def test_the_encoder_is_pulled_four_times_as_hard_as_the_row(monkeypatch):
    rows = torch.randn(16, 4, requires_grad=True)
    monkeypatch.setattr(Codebook, "rows", rows)
    latent = torch.randn(1, 1, 4, requires_grad=True)
    codes = Codebook(16, 4)(latent)
    codes.loss.backward()
    pull = 2 * (latent - codes.vectors).detach() / 4
    torch.testing.assert_close(latent.grad, pull)
    torch.testing.assert_close(rows.grad[codes.indices], -0.25 * pull)


@given(st.integers(0, 999))
def test_indices_equal_brute_force_under_autocast_where_bfloat16_would_tie(seed):
    torch.manual_seed(seed)
    book = Codebook(32, 8)
    book.seeds.copy_(1 + 0.05 * torch.randn(32, 8))
    latents = book.seeds[torch.randint(32, (20, 2))] + 0.01 * torch.randn(20, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = book(latents).indices
    assert found.equal((latents[..., None, :].double() - book.rows).square().sum(dim=-1).argmin(dim=-1))


def test_rows_start_at_the_encoders_outputs_and_only_idle_ones_move_again():
    book, near, far = Codebook(8, 2), torch.randn(50, 2), torch.randn(50, 2) + 100
    book.reseed(near)
    assert torch.cdist(book.rows, near).amin(dim=1).max() < 1e-2
    before, busy = book.rows.clone(), book(far).indices.unique()
    for _ in range(25):
        book.reseed(far)
    moved = (book.rows - before).norm(dim=1) > 1
    assert not moved[busy].any()
    assert moved.sum() == 8 - len(busy)


@pytest.mark.parametrize("rank", [1, 2, 8])
def test_the_redundancy_is_one_over_the_dimensions_that_the_latents_span(rank):
    independent = torch.linalg.qr(torch.randn(32, rank)).Q * 32**0.5
    assert redundancy(independent.repeat(1, 8 // rank)[:, None]).item() == pytest.approx(1 / rank, abs=1e-5)


def test_shrinking_the_latents_is_no_way_to_lower_it():
    same = torch.randn(32, 1, 1).sign().expand(-1, 1, 8)
    assert redundancy(0 * same) > redundancy(same)


def test_use_and_perplexity():
    used, perplexity = usage(torch.tensor([[0, 0], [3, 5]]), 8)
    assert (used, perplexity.item()) == (3, pytest.approx(2**1.5))
