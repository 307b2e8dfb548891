"""A resumed run goes on as if it had never stopped."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import small
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from small import (
    ARM,
    TASKS,
    arm_recording,
    before_each_update,
    contents,
    interrupted,
    metrics_of,
    no_report,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla import UserError
from dejavla.policy import run as run_module

# Four updates in each early stage, and eight of the policy, which cross the end of an epoch.
PLAN = {"steps": 8, "unimpa": {"frames_share": 0.25, "banks_share": 0.25}}
UPDATES = [
    (stage, n) for stage, count in (("frame encoder", 4), ("banks", 4), ("policy", 8)) for n in range(count)
]


def outcome(run):
    metrics = [{name: value for name, value in row.items() if name != "seconds"} for row in metrics_of(run)]
    return (run / "model.safetensors").read_bytes(), metrics


def resume(data, out, **given):
    """Returns the number of updates that it took."""
    hook = mock.Mock()
    with no_report(), before_each_update(hook):
        dejavla.train(data, out, resume=True, device="cpu", **given)
    return hook.call_count


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return outcome(train_small(data, tmp_path_factory.mktemp("unbroken"), **PLAN))


@pytest.fixture(scope="module")
def stopped(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    with interrupted("policy", 0):
        train_small(data, out, **PLAN)
    return out


@pytest.mark.parametrize(
    "position", [("frame encoder", 1), ("banks", 1), ("banks", 3), ("policy", 3), ("policy", 7)]
)
def test_resuming_equals_an_unbroken_run_bit_for_bit(data, unbroken, tmp_path, position):
    with interrupted(*position):
        train_small(data, tmp_path, **PLAN)
    assert resume(data, tmp_path) == len(UPDATES) - 1 - UPDATES.index(position)
    assert outcome(tmp_path) == unbroken
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("given", [{"optimizer": "adamw"}, {"dtype": "bfloat16"}])
def test_other_optimizers_and_precisions_resume_exactly_after_sigterm(data, unbroken, tmp_path, given):
    handler = signal.getsignal(signal.SIGTERM)
    straight = outcome(train_small(data, tmp_path / "straight", **PLAN, **given))
    with interrupted("policy", 2, signal.SIGTERM):
        train_small(data, tmp_path / "broken", **PLAN, **given)
    resume(data, tmp_path / "broken")
    assert outcome(tmp_path / "broken") == straight != unbroken
    assert signal.getsignal(signal.SIGTERM) == handler


CHILD = """
import sys
from pathlib import Path
import torch
from small import before_each_update, train_small

def wait(*position):
    if position == ("policy", 2):
        print("ready", flush=True)
        sys.stdin.read()

torch.set_num_threads({threads})
with before_each_update(wait):
    train_small(*map(Path, sys.argv[1:]), **{plan})
"""


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_in_another_process_leaves_a_run_that_resumes_exactly(data, unbroken, tmp_path):
    script = CHILD.format(plan=PLAN, threads=torch.get_num_threads())
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, data, tmp_path]
    with subprocess.Popen(command, cwd=Path(small.__file__).parent, text=True, **pipes) as child:
        assert child.stdout.readline() == "ready\n", child.communicate()[1]
        with pytest.raises(UserError, match="Another training"):
            resume(data, tmp_path)
        child.send_signal(signal.SIGINT)
        _, said = child.communicate()
    assert child.returncode != 0
    assert "--resume" in said
    assert resume(data, tmp_path) == 5
    assert outcome(tmp_path) == unbroken


def test_a_failing_save_leaves_the_last_checkpoint(data, unbroken, tmp_path):
    save_file, updates = run_module.save_file, []

    def save(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if updates[-1] == ("policy", 4):
            os.truncate(path, 100)
            raise SafetensorError("No space left on device")

    with (
        mock.patch.object(run_module, "save_file", save),
        before_each_update(lambda *position: updates.append(position)),
        pytest.raises(UserError, match="could not be written"),
    ):
        train_small(data, tmp_path, save_every=1e-9, **PLAN)
    assert not [name for name in contents(tmp_path) if "partial" in name]
    assert resume(data, tmp_path) == 4
    assert outcome(tmp_path) == unbroken


def test_a_run_that_died_before_its_first_checkpoint_resumes_from_the_start(data, unbroken, tmp_path):
    with before_each_update(mock.Mock(side_effect=MemoryError)), pytest.raises(UserError):
        train_small(data, tmp_path, **PLAN)
    assert resume(data, tmp_path) == len(UPDATES)
    assert outcome(tmp_path) == unbroken


def test_resume_starts_a_missing_run_and_leaves_a_finished_one(data, unbroken, tmp_path):
    train_small(data, tmp_path / "new", resume=True, **PLAN)
    assert resume(data, tmp_path / "new") == 0
    assert outcome(tmp_path / "new") == unbroken


def test_encoders_and_banks_do_not_drift_while_the_policy_trains(stopped, unbroken, tmp_path):
    (tmp_path / "final").write_bytes(unbroken[0])
    early, final = load_file(stopped / "checkpoint.safetensors"), load_file(tmp_path / "final")
    moved = {".".join(name.split(".")[:2]) for name in final if not final[name].equal(early[name])}
    assert {name for name in moved if name.startswith("unimpa.")} == {
        "unimpa.world",
        "unimpa.foresight",
        "unimpa.proposer",
    }


def test_an_unfinished_run_does_not_load(stopped):
    with pytest.raises(UserError, match=r"not finished.*--resume"):
        dejavla.load(stopped)


@pytest.mark.parametrize("given", [{"steps": 9}, {"seed": 1}, {"unimpa": {"span": 9}}, {"minutes": 1}])
def test_other_settings_are_refused(data, stopped, given):
    before = contents(stopped)
    with pytest.raises(UserError, match=f"keeps its settings.*{next(iter(given))}"):
        resume(data, stopped, **given)
    assert contents(stopped) == before


def test_the_very_same_call_resumes(data, tmp_path):
    given = {"unimpa": {"rotation_dims": [1]}, "action_kinds": {"dy": "velocity"}}
    with interrupted("policy", 0):
        train_small(data, tmp_path, **given)
    train_small(data, tmp_path, resume=True, **given)
    assert dejavla.load(tmp_path).config.policy.unimpa.rotation_dims == (1,)


@pytest.mark.parametrize("change", ["episodes", "fps", "state names"])
def test_other_data_is_refused(data, tmp_path, change):
    with interrupted("policy", 0):
        train_small(data, tmp_path / "run", method="flow")
    changed = {
        "episodes": {"episodes": [arm_recording(n + 1, 9 + n, TASKS[n % 2]) for n in range(5)]},
        "fps": {"robot": replace(ARM, fps=30)},
        "state names": {"robot": replace(ARM, state_names=("force", "x", "speed"))},
    }
    other = write_arm_dataset(tmp_path / "other", **changed[change])
    with pytest.raises(UserError, match=re.escape(str(data))):
        resume(other, tmp_path / "run")
