"""How long each stage runs, and at which rate. The clock is a fake on which an update takes a second."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small import (
    TASKS,
    arm_recording,
    before_each_update,
    interrupted,
    metrics_of,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla import UserError
from dejavla.methods.corpus import Corpus
from dejavla.methods.unimpa.gate import Gate
from dejavla.training import TrainSettings, features, loop, samples

SHARES = {"frames_share": 0.2, "banks_share": 0.3}


@pytest.fixture
def updates(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 5000.0 + counts.total()))
    with before_each_update(lambda stage, _: counts.update([stage])):
        yield counts


def test_steps_count_policy_updates_and_the_other_stages_scale(data, tmp_path, updates):
    train_small(data, tmp_path, steps=5, unimpa=SHARES)
    assert updates == {"frame encoder": 2, "banks": 3, "policy": 5}


def test_rounding_adds_no_policy_update(data, tmp_path, updates):
    # In floating point, 3 * 0.93 / 0.93 is a little more than 3.
    train_small(data, tmp_path, steps=3, unimpa={"frames_share": 0.02, "banks_share": 0.05})
    assert updates["policy"] == 3


def test_minutes_bound_all_stages_and_the_rate_follows_the_clock(data, tmp_path, updates):
    train_small(data, tmp_path, minutes=1, unimpa=SHARES)
    assert 56 <= updates.total() <= 60
    assert updates == pytest.approx({"frame encoder": 12, "banks": 18, "policy": 30}, abs=3)
    rates = [row["learning_rate"] for row in metrics_of(tmp_path) if row["stage"] == "policy"]
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert rates[-2] < 0.15 * max(rates)


def test_a_resumed_run_gets_only_the_minutes_that_were_left(data, tmp_path, updates):
    with interrupted("policy", 11):
        train_small(data, tmp_path, method="flow", minutes=0.5)
    updates["while stopped"] = 1000
    train_small(data, tmp_path, method="flow", minutes=0.5, resume=True)
    assert 26 <= updates["policy"] <= 30


def test_too_little_time_still_gives_a_policy_that_loads(data, tmp_path, updates):
    train_small(data, tmp_path, minutes=0.001)
    assert updates == {"frame encoder": 1, "banks": 1, "policy": 1}
    assert len(dejavla.load(tmp_path).model.unimpa.banks.action_keys)


def test_without_a_limit_the_length_is_announced_before_the_first_update(data, tmp_path, capsys):
    with interrupted("policy", 0):
        train_small(data, tmp_path, method="flow", steps=None)
    assert "updates, roughly" in capsys.readouterr().err.partition("Stopped")[0]


def test_the_rate_rises_to_its_peak_and_falls_to_zero():
    settings = TrainSettings(learning_rate=0.01, warmup=0.2)
    rates = np.array([loop.learning_rate(settings, progress) for progress in np.linspace(0, 1, 101)])
    assert (rates[20], rates[100]) == pytest.approx((0.01, 0))
    assert rates[0] > 0
    assert (np.diff(rates[:21]) > 0).all()
    assert (np.diff(rates[20:]) < 0).all()


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_where_the_processor_has_it(data, tmp_path, monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    runs = (train_small(data, tmp_path / dtype, method="flow", dtype=dtype) for dtype in ("auto", expected))
    chosen, named = ((run / "model.safetensors").read_bytes() for run in runs)
    assert chosen == named


def test_a_run_that_diverges_says_so_and_saves_no_policy(data, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*--learning-rate"):
        train_small(data, tmp_path, method="flow", steps=10, learning_rate=1e20)
    assert not (tmp_path / "model.safetensors").exists()


def test_training_neither_needs_nor_changes_the_callers_pytorch_state(data, tmp_path):
    usual = train_small(data, tmp_path / "usual", method="flow")
    state = torch.manual_seed(123).get_state()
    with torch.no_grad():
        other = train_small(data, tmp_path / "other", method="flow")
    assert torch.get_rng_state().equal(state)
    assert (other / "model.safetensors").read_bytes() == (usual / "model.safetensors").read_bytes()


def test_a_slow_pass_over_the_data_does_not_use_up_the_next_stage(data, tmp_path, updates, monkeypatch):
    calibrate = Gate.calibrate

    def slowly(*arguments):
        updates["pass over the data"] = 30
        calibrate(*arguments)

    monkeypatch.setattr(Gate, "calibrate", slowly)
    train_small(data, tmp_path, minutes=1, unimpa=SHARES)
    assert updates["banks"] >= 5
    assert updates.total() <= 60


@pytest.mark.parametrize("method", ["unimpa", "history", "xr1"])
def test_minutes_bound_the_passes_and_only_prepared_episodes_are_used(
    tmp_path, updates, monkeypatch, capsys, method
):
    data = write_arm_dataset(tmp_path / "data", [arm_recording(n, 9, TASKS[n % 2]) for n in range(30)])
    compute, sample, prepared, used = Corpus.compute, samples.Sampler.sample, {}, set()

    def slowly(corpus, name, column, *sizes, **named):
        def timed(rows):
            updates["passes"] += name != "unimpa.events"
            prepared.setdefault(name, set()).update(corpus.identities[corpus.episode[rows]].tolist())
            return column(rows)

        compute(corpus, name, timed, *sizes, **named)

    def noting(sampler, corpus, rows, *random):
        used.update(corpus.identities[corpus.episode[rows]].tolist())
        return sample(sampler, corpus, rows, *random)

    monkeypatch.setattr(features, "FEWEST_ROWS", 10)
    monkeypatch.setattr(Corpus, "compute", slowly)
    monkeypatch.setattr(samples.Sampler, "sample", noting)
    train_small(data, tmp_path / "run", method=method, minutes=0.4)
    assert updates.total() <= 24
    assert updates["policy"] >= 8
    assert used <= set.intersection(*prepared.values())
    assert {number % 2 for number in used} == {0, 1}
    assert "of 27 episodes, spread over" in capsys.readouterr().err
