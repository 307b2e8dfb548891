"""What a backbone must do, whatever its insides."""

import pytest
import torch
from small import ARM, SIZE, TASKS, settings_with, wake
from torch.testing import assert_close

from dejavla.backbones import Inputs, Layout
from dejavla.policy.model import Model
from dejavla.training import TrainSettings


def make(chunk=8, size=SIZE):
    torch.manual_seed(0)
    layout = Layout(robot=ARM, instructions=(*TASKS, "wait"), image_size=size, chunk=chunk)
    model = Model(TrainSettings.parse(settings_with(method="flow")), layout).eval()
    wake(model)
    images = torch.randint(256, (3, 2, size, size, 3), dtype=torch.uint8)
    inputs = Inputs(images, torch.randn(3, 3), model.backbone.tokenize(layout.instructions), {})
    return model, inputs, torch.randn(3, 2, chunk, ARM.action_dim)


@pytest.mark.parametrize(("chunk", "size"), [(1, 16), (5, 33), (16, 96), (7, 224)])
def test_a_row_is_the_same_alone_as_in_a_batch_at_any_size(chunk, size):
    model, inputs, noise = make(chunk, size)
    alone = Inputs(inputs.images[2:], inputs.state[2:], model.backbone.tokenize(["wait"]), {})
    together = model.sample(inputs, noise)
    assert together.shape == noise.shape
    assert_close(model.sample(alone, noise[2:, 1:]), together[2:, 1:], atol=1e-4, rtol=1e-4)


def blacken(images, camera):
    return images.index_fill(1, torch.tensor(camera), 0)


CHANGES = {
    "first camera": lambda inputs: inputs._replace(images=blacken(inputs.images, 0)),
    "second camera": lambda inputs: inputs._replace(images=blacken(inputs.images, 1)),
    "cameras swapped": lambda inputs: inputs._replace(images=inputs.images.flip(1)),
    "state": lambda inputs: inputs._replace(state=inputs.state + 1),
    "instruction": lambda inputs: inputs._replace(text=inputs.text.roll(1, 0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_input_reaches_the_actions(change):
    model, inputs, noise = make()
    moved = model.sample(CHANGES[change](inputs), noise) - model.sample(inputs, noise)
    assert moved.abs().flatten(1).amax(dim=1).min() > 1e-4


def test_the_flow_time_reaches_the_estimate():
    model, inputs, noise = make()
    early, late = (model.denoise(model.encode(inputs), noise, torch.full((3, 2), t)) for t in (0.9, 0.2))
    assert not early.allclose(late, atol=1e-4)


def test_the_callers_inputs_are_left_as_they_were():
    model, inputs, noise = make()
    given = [*inputs[:3], noise]
    kept = [tensor.clone() for tensor in given]
    model.sample(inputs, noise)
    assert_close(given, kept, atol=0, rtol=0)
