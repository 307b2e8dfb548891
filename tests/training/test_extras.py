"""Weight averaging, recomputed activations and trackers."""

import os
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from small import before_each_update, interrupted, metrics_of, train_small

from dejavla import UserError
from dejavla.training import job


def test_the_saved_weights_are_the_weighted_mean_of_those_after_each_update(data, tmp_path):
    build, models, seen = job._build, [], []

    def keep(*arguments):
        models.append(build(*arguments))
        return models[-1]

    def look(*_):
        seen.append({name: weight.detach().clone() for name, weight in models[0].named_parameters()})

    with mock.patch.object(job, "_build", keep), before_each_update(look):
        last = load_file(train_small(data, tmp_path / "plain", method="flow") / "model.safetensors")
    averaged = load_file(
        train_small(data, tmp_path / "mean", method="flow", average=0.5) / "model.safetensors"
    )
    expected = {name: (seen[1][name] + 2 * seen[2][name] + 4 * last[name]) / 7 for name in seen[0]}
    torch.testing.assert_close(averaged, expected, atol=1e-6, rtol=0)


def test_gradient_checkpointing_keeps_less_and_changes_nothing(data, tmp_path):
    def run(recompute):
        sizes = []

        def note(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = train_small(
                data, tmp_path / str(recompute), method="flow", gradient_checkpointing=recompute
            )
        return sum(sizes), load_file(out / "model.safetensors")

    (kept, weights), (less, same) = run(False), run(True)
    assert less < kept
    torch.testing.assert_close(same, weights, atol=1e-5, rtol=0)


def test_tensorboard_reads_one_curve_across_stages_and_a_resume(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with interrupted("policy", 0):
        train_small(data, tmp_path, track=["tensorboard"])
    train_small(data, tmp_path, resume=True)
    (folder,) = (tmp_path / "tensorboard").iterdir()
    read = events.EventAccumulator(str(folder)).Reload()
    rows = [row for row in metrics_of(tmp_path) if row["stage"] == "policy"]
    for tag, part in (("policy/loss_action", "train"), ("policy/held_out_loss_action", "held_out")):
        assert [point.step for point in read.Scalars(tag)] == [3, 4, 5]
        assert [p.value for p in read.Scalars(tag)] == pytest.approx(
            [row[part]["loss_action"] for row in rows]
        )


def test_weights_and_biases_records_the_settings_and_losses_offline(data, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    wandb = pytest.importorskip("wandb")
    run = train_small(data, tmp_path / "run", method="flow", track=["wandb"])
    wandb.teardown()
    (record,) = run.glob("wandb/offline-run-*/*.wandb")
    for text in ("batch_size", "policy/loss_action", str(metrics_of(run)[-1]["train"]["loss_action"])[:12]):
        assert text.encode() in record.read_bytes()


def test_a_missing_tracker_is_named_before_a_folder_is_made(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"--track wandb.*\[trackers\]"):
        train_small(data, tmp_path / "run", track=["wandb"])
    assert not (tmp_path / "run").exists()
