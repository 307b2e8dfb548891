"""What Apple's GPUs lack is never asked for. No such GPU is needed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import labelled_episodes, settings_with, write_arm_dataset
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dejavla
from dejavla.methods import METHODS
from dejavla.nn.images import pool_by_products
from dejavla.policy.hardware import pick_device


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.dtype != torch.float64 for tensor in tensors), func
        return result


@pytest.mark.parametrize("method", METHODS)
def test_training_scoring_and_exhibits_use_no_float64(tmp_path, method):
    data = write_arm_dataset(tmp_path / "data", labelled_episodes())
    unlabelled = {"mapwam": {"segments": "fixed"}} if method == "mapwam" else {}
    with NoDoubles():
        dejavla.train(
            data, tmp_path / "run", device="cpu", **settings_with(method=method, steps=1, **unlabelled)
        )
    with NoDoubles(), pytest.raises(AssertionError):
        torch.zeros(1).double()


@given(*[st.integers(1, 40)] * 3)
def test_pooling_by_products_equals_adaptive_pooling(height, width, size):
    planes = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.adaptive_avg_pool2d(planes, size)
    torch.testing.assert_close(pool_by_products(planes, size), expected)


def test_it_is_picked_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device(None).type == "mps"
