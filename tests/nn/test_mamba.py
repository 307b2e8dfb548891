"""Mamba against its recurrence, written out a step at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu, softplus
from torch.testing import assert_close

from dejavla.nn.mamba import Mamba

WIDTH, STATE, STEPS = 6, 4, 12
CLOSE = {"atol": 1e-5, "rtol": 1e-5}
VALID = torch.ones(2, STEPS, dtype=torch.bool)


def make(cut=None, layers=2):
    torch.manual_seed(0)
    mamba = Mamba(WIDTH, layers, STATE, cut)
    with torch.no_grad():
        for layer in mamba.layers:
            # Long intervals make the state a large part of the output.
            layer.interval.bias.uniform_(-2, 0)
            layer.skip.normal_()
            layer.norm.weight.uniform_(1, 3)
    return mamba, torch.randn(2, STEPS, WIDTH)


def recurrence(layer, sequence):
    state, earlier, outputs = torch.zeros(2 * WIDTH, STATE), [torch.zeros(2 * WIDTH)] * 3, []
    for u in sequence:
        normed = u / (u.square().mean() + 1e-5).sqrt() * layer.norm.weight
        x, z = (layer.enter.weight @ normed).chunk(2)
        earlier.append(x)
        x = silu((layer.kernel * torch.stack(earlier[-4:])).sum(dim=0))
        delta = softplus(layer.interval.weight @ x + layer.interval.bias)
        b, c = (layer.write_and_read.weight @ x).chunk(2)
        state = (delta[:, None] * -layer.log_rate.exp().T).exp() * state + torch.outer(delta * x, b)
        outputs.append(u + layer.leave.weight @ ((state @ c + layer.skip * x) * silu(z)))
    return torch.stack(outputs)


def test_it_equals_the_naive_recurrence():
    mamba, inputs = make()
    first, second = mamba.layers
    expected = torch.stack([recurrence(second, recurrence(first, row)) for row in inputs])
    assert_close(mamba(inputs, VALID)[0], expected, **CLOSE)


@given(st.sets(st.integers(1, STEPS - 1)))
def test_any_split_into_pieces_gives_the_same_outputs(cuts):
    mamba, inputs = make()
    state, outputs = None, []
    for piece in inputs.tensor_split(sorted(cuts), dim=1):
        output, state = mamba(piece, VALID[:, : piece.shape[1]], state)
        outputs.append(output)
    assert_close(torch.cat(outputs, dim=1), mamba(inputs, VALID)[0], **CLOSE)


@pytest.mark.parametrize("padding", [1, 3, 7])
def test_padding_in_front_leaves_no_trace(padding):
    mamba, inputs = make()
    valid = VALID & (torch.arange(STEPS) >= padding)
    alone, _ = mamba(inputs[:, padding:], valid[:, padding:])
    assert_close(mamba(inputs, valid)[0][:, padding:], alone, **CLOSE)


def test_a_cut_stops_gradients_but_not_the_state():
    results = {}
    for cut in (None, 8):
        mamba, inputs = make(cut, layers=1)
        outputs, _ = mamba(inputs.requires_grad_(), VALID)
        outputs[:, -1].sum().backward()
        results[cut] = outputs, inputs.grad[:, 0]
    assert results[8][0].equal(results[None][0])
    assert results[None][1].any()
    assert not results[8][1].any()


def test_it_computes_in_float32_under_autocast():
    mamba, inputs = make()
    with torch.autocast("cpu", torch.bfloat16):
        outputs, _ = mamba(inputs, VALID)
    assert outputs.equal(mamba(inputs, VALID)[0])


def test_it_starts_with_whole_rates_and_short_intervals():
    (layer,) = Mamba(32, 1, 16).layers
    assert_close(layer.log_rate.exp(), torch.arange(1.0, 17)[:, None].expand(16, 64))
    intervals = softplus(layer.interval.bias)
    assert 0.000999 < intervals.min() < 0.01 < intervals.max() < 0.1001
