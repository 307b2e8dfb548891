"""The flags that choose what to read, from training to scoring."""

import formats
import numpy as np
import pytest
from small import no_report, settings_with

import dejavla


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
