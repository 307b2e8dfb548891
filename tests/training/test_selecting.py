"""The flags that choose what to read, from training to scoring."""

import json
import shutil

import formats
import h5py
import numpy as np
import pytest
from small import interrupted, no_report, settings_with, train_small

import dejavla
from dejavla.policy import Run


def test_a_run_on_state_alone_is_scored_as_it_was_trained(tmp_path):
    episodes = [formats.smooth_recording(index, 4) for index in range(4)]
    episodes[3].states[2, 0] = np.nan
    (tmp_path / "data").mkdir()
    data, run = formats.write_aloha(tmp_path / "data", episodes), tmp_path / "run"
    chosen = {"state": "observations/qpos[0:3]", "action": "action[-2:]", "skip_cameras": "all"}
    settings = {name: it for name, it in settings_with(method="flow").items() if name != "method"}
    with pytest.raises(dejavla.UserError, match=r"NaN.*--skip-episodes 3$"):
        dejavla.train(data, run, steps=2, device="cpu", **settings, **chosen)
    dejavla.train(data, run, steps=2, device="cpu", skip_episodes=3, **settings, **chosen)
    with no_report():
        dejavla.train(data, run, resume=True, device="cpu")

    policy = dejavla.load(run, "cpu")
    assert (policy.cameras, policy.state_dim, policy.action_dim) == ((), 3, 2)
    assert np.isfinite(policy.start("").step({"state": episodes[0].states[0, :3]})).all()
    score = dejavla.evaluate(run, data=data, device="cpu", skip_episodes=3)
    assert score["episodes"] == 1  # The others are still known as trained on.
    converted = dejavla.convert(data, tmp_path / "converted", skip_episodes=3, **chosen)
    assert dejavla.evaluate(run, data=converted, device="cpu")["mse"] == score["mse"]


def test_stored_statistics_are_not_taken_on_trust(data, tmp_path):
    spoilt = shutil.copytree(data, tmp_path / "spoilt")
    stored = json.loads((spoilt / "meta/stats.json").read_text())
    wrong = {
        key: {name: (np.array(it) / 3).tolist() for name, it in own.items()} for key, own in stored.items()
    }
    (spoilt / "meta/stats.json").write_text(json.dumps(wrong))
    run = train_small(spoilt, tmp_path / "run", method="flow", steps=1, holdout=0)
    actions = np.concatenate([episode.actions for episode in dejavla.open_dataset(data)])
    np.testing.assert_allclose(Run(run).scaling().action.centre, actions.mean(axis=0), atol=1e-5)


def test_data_without_cameras_needs_no_flag(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    with h5py.File(
        formats.write_robomimic(tmp_path / "data", map(formats.smooth_recording, range(3))), "r+"
    ) as file:
        for demo in file["data"].values():
            del demo["obs/top"]
    with interrupted("policy", 1):
        dejavla.train(tmp_path / "data", tmp_path / "run", device="cpu")
    assert "Training flow on cpu" in capsys.readouterr().err
