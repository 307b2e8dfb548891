"""Kills, full disks and too little memory."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from small import before_each_update, contents, interrupted, settings_with, train_small
from torch import nn

import dejavla
from dejavla import UserError
from dejavla.policy.run import load_strictly, read_tensors, write_tensors
from dejavla.training import checkpoint

FLOW = {"method": "flow", "steps": 3}
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX limits")


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return contents(train_small(data, tmp_path_factory.mktemp("unbroken"), **FLOW))["model.safetensors"]


@posix
def test_runs_killed_at_random_moments_resume_to_the_same_weights():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    counts = json.loads(subprocess.check_output([sys.executable, script, "--quick"]))
    assert [counts[name] for name in ("kills", "resumed", "same_weights", "no_leftovers")] == [3] * 4


def test_the_disk_may_fill_at_the_writing_of_any_file(data, unbroken, tmp_path):
    replace, refused = Path.replace, []

    def refuse_each_once(draft, path):
        if tmp_path in path.parents and path.name not in refused:
            refused.append(path.name)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(draft, path)

    with mock.patch.object(Path, "replace", refuse_each_once):
        for _ in range(12):
            try:
                dejavla.train(
                    data, tmp_path, resume=True, device="cpu", **settings_with(save_every=1e-9, **FLOW)
                )
                break
            except OSError:
                assert not [name for name in contents(tmp_path) if "partial" in name]
    left = {Path(name).name for name in contents(tmp_path)} - {".lock"}
    assert set(refused) == left | {"checkpoint.safetensors"} > {"report.html"}
    assert contents(tmp_path)["model.safetensors"] == unbroken


@posix
def test_a_checkpoint_that_the_system_cuts_short_leaves_the_last_one(data, unbroken, tmp_path):
    import resource

    with interrupted("policy", 0):
        train_small(data, tmp_path, save_every=1e-9, **FLOW)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(unbroken) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"could not be written.*Free some space"):
            train_small(data, tmp_path, resume=True, **FLOW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert contents(train_small(data, tmp_path, resume=True, **FLOW))["model.safetensors"] == unbroken


def test_resuming_removes_what_a_kill_left_behind(data, tmp_path):
    finished = contents(train_small(data, tmp_path, **FLOW))
    for name in (
        ".tmpA1b2C3",
        ".77.partial.model.safetensors",
        "checkpoint.safetensors",
        "frozen.safetensors",
    ):
        (tmp_path / name).write_text("left")
    assert contents(train_small(data, tmp_path, resume=True, **FLOW)) == finished


def test_frozen_weights_are_written_once_and_not_in_each_checkpoint(data, tmp_path):
    spy = mock.Mock(wraps=checkpoint.write_tensors)
    with mock.patch.object(checkpoint, "write_tensors", spy), interrupted("policy", 2):
        train_small(data, tmp_path, freeze=["backbone.eyes"], save_every=1e-9, **FLOW)
    assert [call.args[0].stem for call in spy.call_args_list] == ["frozen", *["checkpoint"] * 3]
    assert all("eyes" in name for name in load_file(tmp_path / "frozen.safetensors"))
    assert not any("eyes" in name for name in load_file(tmp_path / "checkpoint.safetensors"))


def test_running_out_of_memory_names_settings_and_a_resume_takes_them(data, tmp_path):
    with (
        before_each_update(lambda *_: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(UserError, match=r"out of memory.*--accumulate 2; --gradient-checkpointing.*--lora"),
    ):
        train_small(data, tmp_path, **FLOW)
    with (
        before_each_update(mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))),
        pytest.raises(UserError, match=r"--accumulate 4; more GPUs"),
    ):
        train_small(data, tmp_path, resume=True, accumulate=2, gradient_checkpointing=True, **FLOW)
    assert dejavla.load(train_small(data, tmp_path, resume=True, **FLOW)).config.training["accumulate"] == 2


def test_another_fault_is_not_taken_for_a_lack_of_memory(data, tmp_path):
    with before_each_update(lambda *_: torch.ones(2) @ torch.ones(3)), pytest.raises(RuntimeError):
        train_small(data, tmp_path, **FLOW)


def test_tied_weights_are_saved_and_come_back_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    saved, loaded, file = tied(), tied(), tmp_path / "model.safetensors"
    write_tensors(file, saved.state_dict())
    load_strictly(loaded, read_tensors(file)[0], file)
    assert loaded(torch.arange(5)).equal(saved(torch.arange(5)))
    assert loaded[1].weight is loaded[0].weight


def test_whoever_may_read_a_runs_config_may_read_its_weights(data, tmp_path):
    run = train_small(data, tmp_path, **FLOW)
    assert (run / "model.safetensors").stat().st_mode == (run / "config.json").stat().st_mode
