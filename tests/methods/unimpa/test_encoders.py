"""The encoders that make bank entries."""

import pytest
import torch
from torch.testing import assert_close

from dejavla.methods.unimpa.encoders import MemoryEncoder
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.nn.images import CELLS

STEPS, SPAN = 12, 4
CLOSE = {"atol": 1e-5, "rtol": 0}
every_kind = pytest.mark.parametrize("temporal", ["mamba", "window", "none"])


def make(temporal, span=SPAN):
    torch.manual_seed(0)
    settings = UniMPASettings(temporal=temporal, span=span, memory_width=16, feature_channels=2)
    inputs = torch.randn(2, STEPS, 1, CELLS, 2), torch.randn(2, STEPS, 3), torch.ones(2, STEPS).bool()
    return MemoryEncoder(settings, views=1, action_dim=3).requires_grad_(False), inputs


@every_kind
@pytest.mark.parametrize(("piece", "span"), [(1, SPAN), (5, SPAN), (5, 1), (5, 32)])
def test_streaming_chunked_and_whole_encodings_agree(temporal, piece, span):
    encoder, inputs = make(temporal, span)
    whole, _ = encoder(*inputs)
    carried, state = None, None
    for start in range(0, STEPS, piece):
        some = slice(start, start + piece)
        features, previous, valid = (part[:, some] for part in inputs)
        encoding, carried = encoder(features, previous, valid, carried)
        keys, state = encoder.action_keys(previous, valid, state)
        assert_close(list(encoding), [part[:, some] for part in whole], **CLOSE)
        assert_close(keys, whole.action_keys[:, some], **CLOSE)


@every_kind
def test_padding_in_front_leaves_no_trace(temporal):
    encoder, (features, previous, valid) = make(temporal)
    valid[:, :5] = False
    padded, _ = encoder(features, previous, valid)
    alone, _ = encoder(features[:, 5:], previous[:, 5:], valid[:, 5:])
    assert_close([part[:, 5:] for part in padded], list(alone), **CLOSE)


def reached(encoder, inputs, changed, output):
    """The steps of `output` that move when step 3 of an input does, in the first row alone."""
    altered = [part.clone() for part in inputs]
    altered[changed][0, 3] += 5
    moved = (getattr(encoder(*altered)[0], output) != getattr(encoder(*inputs)[0], output)).any(dim=-1)
    assert not moved[1].any()
    return moved[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("temporal", "reach"), [("mamba", STEPS - 3), ("window", SPAN), ("none", 1)])
def test_an_action_key_remembers_as_far_as_its_encoder_reaches_and_sees_no_pictures(temporal, reach):
    encoder, inputs = make(temporal)
    assert reached(encoder, inputs, 1, "action_keys") == list(range(3, 3 + reach))
    assert reached(encoder, inputs, 0, "action_keys") == []


def test_each_value_draws_on_the_latest_steps_of_the_other_stream():
    encoder, inputs = make("none")
    assert reached(encoder, inputs, 0, "action_values") == list(range(3, 3 + SPAN))
    assert reached(encoder, inputs, 1, "visual_values") == list(range(3, 3 + SPAN))
