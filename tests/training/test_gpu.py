"""Training on a CUDA GPU. Run as a script, this file is what a launched process does."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import launch
from safetensors.torch import load_file
from shrunken import PRETRAINED
from small import act, interrupted, labelled_episodes, metrics_of, settings_with, write_arm_dataset

import dejavla
from dejavla import UserError
from dejavla.methods import BASELINE, METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

FRUGAL = {"fsdp": True, "accumulate": 2, "gradient_checkpointing": True, "average": 0.5}
LAUNCHED = {
    "copies": {"method": "history,unimpa", "accumulate": 2},
    "shards": {"method": "history,unimpa", **FRUGAL},
    "adapters": {"method": "flow", "lora": 2, **FRUGAL},
    "pretrained": {"backbone": "pi05", "method": "unimpa", "lora": 2, **FRUGAL},
    "bfloat16": {"method": "unimpa", "dtype": "bfloat16", **FRUGAL},
}


def train(data, out, **changes):
    return dejavla.train(data, out, device="cuda", **settings_with(**{"steps": 4} | changes))


def exact_products():
    """Convolutions otherwise keep only ten bits on a GPU."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def work(data, root):
    with exact_products():
        for name, settings in LAUNCHED.items():
            with interrupted("policy", 3):
                train(data, root / name, **settings)
            train(data, root / name, resume=True, **settings)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("labelled") / "data", labelled_episodes())


@pytest.fixture(scope="module")
def launched(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("launched")
    done = launch(1, __file__, data, root)
    assert done.returncode == 0, done.stderr[-6000:]
    return root


def assert_acts_alike_on_the_cpu(run):
    episode = labelled_episodes()[0]
    with exact_products():
        there, here = (act(dejavla.load(run, device), episode) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(there, here, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("method", [BASELINE, *METHODS])
def test_every_method_trains_and_acts_as_on_the_cpu(data, tmp_path, method, dtype):
    run = train(data, tmp_path, method=method, dtype=dtype)
    assert (run / "report.html").exists()
    assert_acts_alike_on_the_cpu(run)


@pytest.mark.parametrize("method", [BASELINE, "unimpa", "xr1"])
@pytest.mark.parametrize("backbone", PRETRAINED)
def test_a_pretrained_backbone_acts_through_graphs_as_on_the_cpu(data, tmp_path, capsys, backbone, method):
    assert_acts_alike_on_the_cpu(train(data, tmp_path, method=method, backbone=backbone))
    assert "CUDA graph failed" not in capsys.readouterr().err


@pytest.mark.parametrize("name", LAUNCHED)
def test_a_launched_run_resumes_and_equals_a_plain_one(data, launched, tmp_path, name):
    plainly = {"fsdp": False, "accumulate": 1, "gradient_checkpointing": False}
    with exact_products():
        plain = train(data, tmp_path, **LAUNCHED[name] | plainly)
    runs = launched / name, plain
    losses = ([row["train"].get("loss_action") for row in metrics_of(run)][-4:] for run in runs)
    np.testing.assert_allclose(*losses, rtol=0.05 if name == "bfloat16" else 1e-3)
    if name != "bfloat16":
        ours, theirs = (load_file(run / "model.safetensors") for run in runs)
        torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=1e-3)
    assert_acts_alike_on_the_cpu(launched / name)


def test_running_out_of_the_gpus_memory_names_what_would_help(data, tmp_path):
    with pytest.raises(UserError, match=r"cuda.*out of memory.*--accumulate"):
        train(data, tmp_path, method="flow", draws=2**34)


if __name__ == "__main__":
    work(*map(Path, sys.argv[1:]))
