"""What can be known of CUDA graphs without a GPU. A stand-in takes the place of the capture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from shrunken import PRETRAINED
from small import CHUNK, make_rig
from torch.utils._python_dispatch import TorchDispatchMode

from dejavla.policy.graphs import Replayed

CPU, aten = torch.device("cpu"), torch.ops.aten
ON_THE_HOST = aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select, aten.lift_fresh


def affine(parts, shift=None):
    return parts["x"] * parts["y"] + (0 if shift is None else shift)


@torch.inference_mode()
def check(replayed, number):
    x = torch.full((1 + number % 3,), float(number))
    assert replayed({"x": x, "y": x + 1}).tolist() == [number * (number + 1)] * len(x)


def test_threads_get_their_own_results_from_one_graph_for_each_shape():
    captured = []
    replayed = Replayed(affine, CPU, lambda call, _: captured.append(call) or call)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: check(replayed, number), range(200)))
    with torch.inference_mode():
        assert replayed({"x": torch.ones(1), "y": torch.ones(1)}, shift=2).item() == 3
    assert len(captured) == 3


def refused(call, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def too_large(call, device):
    raise torch.OutOfMemoryError("CUDA out of memory")


def empty(call, device):
    return call().clone


@pytest.mark.parametrize("capture", [refused, too_large, empty])
def test_a_graph_that_fails_or_replays_its_recording_is_dropped_with_one_remark(capture, capsys):
    replayed = Replayed(affine, CPU, capture)
    for number in range(1, 8):
        check(replayed, number)
    assert capsys.readouterr().err.count("CUDA graph failed") == 1


class RefusingTheHost(TorchDispatchMode):
    """A capture can neither read a tensor's values nor make one from Python's."""

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        packet = operator.overloadpacket
        assert packet not in ON_THE_HOST, operator
        if packet in (aten.index, aten.index_put_):
            assert not any(index.dtype == torch.bool for index in arguments[1] if index is not None)
        return operator(*arguments, **named or {})


@pytest.mark.parametrize("asking", [float, bool, lambda x: x[x > 0], lambda x: x.new_tensor([1.0])])
def test_the_stand_in_refuses_what_a_capture_would(asking):
    with torch.inference_mode(), RefusingTheHost(), pytest.raises(AssertionError):
        asking(torch.ones(1))


@pytest.mark.parametrize("backbone", PRETRAINED)
def test_the_sampler_asks_nothing_of_the_host_and_can_be_recorded_on_zeros(backbone, capsys):
    rig, captured = make_rig(method="unimpa,xr1", backbone=backbone), []

    def capture(call, device):
        with RefusingTheHost():
            captured.append(call())
        return call

    replayed, noise = Replayed(rig.model.sample, CPU, capture), torch.randn(1, 1, CHUNK, 32)
    with torch.inference_mode():
        for row in (3, 9):
            inputs = rig.sample([row]).inputs
            assert replayed(inputs, noise, guide=None).equal(rig.model.sample(inputs, noise))
    assert "CUDA graph failed" not in capsys.readouterr().err
    assert captured
