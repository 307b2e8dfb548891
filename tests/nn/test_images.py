"""Picture conversions, and the frame autoencoder."""

import pytest
import torch
from small import wake
from torch.testing import assert_close

from dejavla.nn.images import CELLS, FrameAutoencoder, FrameDecoder, shrink, to_pictures


def pictures(count=6, size=32):
    torch.manual_seed(0)
    return torch.randint(256, (count, 2, size, size, 3), dtype=torch.uint8)


def test_shrinking_averages_blocks_of_pixels():
    blocks = pictures().float().view(6, 2, 8, 4, 8, 4, 3).mean(dim=(3, 5))
    assert_close(shrink(pictures(), 8), blocks / 255)


def test_pictures_survive_the_trip_through_floats_and_overshoot_is_cut():
    assert to_pictures(shrink(pictures(), 32)).equal(pictures())
    assert to_pictures(torch.tensor([-0.2, 1.2])).tolist() == [0, 255]


@pytest.mark.parametrize("size", [16, 32, 50, 96])
def test_features_are_standardised_at_any_picture_size(size):
    seen = pictures(size=size)
    frames = FrameAutoencoder(views=2, channels=4, size=16).requires_grad_(False)
    frames.standardise_on(seen)
    features = frames.features(seen)
    assert_close(features.mean(dim=0), torch.zeros(2, CELLS, 4), atol=1e-3, rtol=0)
    assert_close(features.square().mean(dim=(0, 2)), torch.ones(2, 4), atol=1e-3, rtol=0)


def test_a_camera_that_never_changes_gives_features_near_zero():
    still = pictures(1).expand(5, -1, -1, -1, -1)
    frames = FrameAutoencoder(views=2, channels=4, size=16).requires_grad_(False)
    frames.standardise_on(still)
    assert frames.features(still).abs().max() < 0.01


def test_a_cell_of_features_draws_its_own_part_of_its_own_view():
    torch.manual_seed(0)
    decoder = FrameDecoder(views=2, channels=4, size=32)
    wake(decoder)
    features = torch.randn(1, 2, CELLS, 4)
    changed = features.clone()
    changed[0, 1, 3] += 1  # The top right cell of the second view.
    moved = (decoder(changed) - decoder(features))[0].abs().sum(dim=-1) > 0
    assert moved[1, :8, 24:].all()
    moved[1, :16, 16:] = False
    assert not moved.any()
