"""However a batch is cut and the weights are spread, training gives what one process gives.

Run as a script, this file is what each of the launched processes does.
"""

import itertools
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launching import launch
from safetensors.torch import load_file
from small import before_each_update, labelled_episodes, metrics_of, train_small, write_arm_dataset

import dejavla
from dejavla import UserError
from dejavla.methods import BASELINE, METHODS
from dejavla.training import loop

EVERY_METHOD = [BASELINE, *METHODS]
# The pieces are unequal, and clipping is at work.
PLAN = {"steps": 4, "batch_size": 7, "clip": 0.1, "holdout": 0.2}
TOGETHER = PLAN | {"method": "history,unimpa", "average": 0.5, "batch_size": 31}  # It ends an epoch.
ADAPTED = PLAN | {"backbone": "pi05", "method": "mapwam", "lora": 2, "learning_rate": 1e-3}
FRUGAL = {"fsdp": True, "accumulate": 2, "gradient_checkpointing": True}


def work(data, root):
    rank = int(os.environ["RANK"])
    for method in EVERY_METHOD:
        train_small(data, root / method, method=method, **PLAN)
    train_small(data, root / "together", **TOGETHER, **FRUGAL)
    train_small(data, root / "adapted", **ADAPTED, **FRUGAL)

    def stop(*position):
        if position == ("policy", 4) and rank == 1:  # Its second update, as each has three passes.
            signal.raise_signal(signal.SIGTERM)

    with before_each_update(stop), pytest.raises(KeyboardInterrupt):
        train_small(data, root / "resumed", **TOGETHER, **FRUGAL)
    if rank == 0:
        shutil.copytree(root / "resumed", root / "stopped")
    train_small(data, root / "resumed", resume=True, **TOGETHER)

    seconds = itertools.count(step=1 + 2 * rank)
    with mock.patch.object(loop, "time", SimpleNamespace(monotonic=lambda: next(seconds))):
        train_small(data, root / "timed", method="flow", minutes=0.5)

    with suppress(SystemExit):
        try:
            train_small(data, root / "timed")
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)


@pytest.fixture(autouse=True)
def one_thread():
    """As in the launched processes. Other rounding would change a digest of weights, or a nearest code."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("labelled") / "data", labelled_episodes())


@pytest.fixture(scope="module")
def two(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    done = launch(2, __file__, data, root)
    assert done.returncode == 0, done.stderr[-6000:]
    (root / "said").write_text(done.stderr)
    return root


def assert_alike(run, reference):
    """Each update moves a weight by about 1e-3, so one wrong sample or draw shows."""
    ours, theirs = (load_file(each / "model.safetensors") for each in (run, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    for row, expected in zip(metrics_of(run), metrics_of(reference), strict=True):
        assert all(row[name] == expected[name] for name in ("stage", "update", "learning_rate"))
        assert row["train"] == pytest.approx(expected["train"], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_two_processes_and_accumulation_each_equal_one_large_batch(data, two, tmp_path, method):
    one = train_small(data, tmp_path / "one", method=method, **PLAN)
    assert_alike(train_small(data, tmp_path / "pieces", method=method, accumulate=3, **PLAN), one)
    assert_alike(two / method, one)


@pytest.mark.parametrize(("name", "settings"), [("together", TOGETHER), ("adapted", ADAPTED)])
def test_a_sharded_run_equals_a_plain_one_and_loads_on_one_cpu(data, two, tmp_path, name, settings):
    assert_alike(two / name, train_small(data, tmp_path, **settings))
    assert dejavla.load(two / name, "cpu").config.training["fsdp"]


def test_a_signal_to_one_process_stops_all_and_the_sharded_run_resumes_exactly(two):
    assert metrics_of(two / "stopped")[-1]["update"] == 2
    resumed, unbroken = ((two / name / "model.safetensors").read_bytes() for name in ("resumed", "together"))
    assert resumed == unbroken


def test_one_process_resumes_what_two_began(data, two, tmp_path):
    run = shutil.copytree(two / "stopped", tmp_path / "run")
    assert_alike(train_small(data, run, resume=True, accumulate=1, **TOGETHER), two / "together")


def test_the_processes_keep_to_the_clock_that_runs_fastest(two):
    seconds = [row["seconds"] for row in metrics_of(two / "timed")]
    assert {later - earlier for earlier, later in itertools.pairwise(seconds)} == {3}
    assert 20 < seconds[-1] <= 30


def test_only_one_process_talks(two):
    said = (two / "said").read_text()
    assert said.count("for 0.5 minutes") == said.count("Stopped and saved") == 1
    assert said.count("already holds a run") == 1
    assert "Warning" not in said


def test_a_batch_too_small_to_cut_is_refused(data, tmp_path):
    with pytest.raises(UserError, match=r"8 cannot be cut into 9 pieces.*--batch-size"):
        train_small(data, tmp_path / "run", accumulate=9)
    assert not (tmp_path / "run").exists()


if __name__ == "__main__":
    work(*map(Path, sys.argv[1:]))
