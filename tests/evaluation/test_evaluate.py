"""The whole path: a run's folder, worker processes, saved results and the report."""

import json

import numpy as np
import pytest
from sim.toy import ROBOT, register_toy_suite
from synthetic import random_recording

from dejavla import UserError, calibrate, compare, evaluate
from dejavla.backbones.scaling import Scaling
from dejavla.data import write_dataset
from dejavla.evaluation.saving import evaluation_name, save_evaluation
from dejavla.policy.model import Model
from dejavla.policy.run import Run, RunConfig, write_tensors
from dejavla.policy.settings import PolicySettings


@pytest.fixture(autouse=True)
def toy_suite(monkeypatch):
    register_toy_suite(monkeypatch)


def save_constant_policy(path, move):
    """A run that needs no training: a policy stays within the demonstrated range, here one value."""
    config = RunConfig(
        policy=PolicySettings(method="flow", image_size=32),
        recorded_size=32,
        training={},
        robot=ROBOT,
        instructions=("go near", "go far"),
        data=(),
        trained=(),
        held_out=(),
    )
    states = np.arange(20, dtype=np.float32)[:, None]
    path.mkdir(exist_ok=True)
    run = Run(path)
    run.create(config, Scaling.fit(ROBOT, [states], [np.full_like(states, move)], config.policy.chunk))
    write_tensors(run.weights, Model(config.policy, config.layout).state_dict())
    return run


def test_a_result_is_saved_and_a_retrained_run_is_scored_anew(tmp_path):
    run = save_constant_policy(tmp_path / "run", move=0.5)  # Enough for the near goal only.
    arguments = {"env": "toy", "episodes": 5, "execute": 3, "options": {"crash_in": "step"}}
    result = evaluate(run.path, **arguments)

    assert (result["success"], result["episodes"], result["errors"]) == (0.5, 8, 2)
    assert result["tasks"]["far"]["failures"] == {"timeout": 4}
    assert (result["suite"], result["seed"], result["mujoco"]) == ("toy", 0, "3.3.0")
    (file,) = run.evaluations.glob("*.json")
    saved = json.loads(file.read_text())
    assert saved.items() >= (result | {"kind": "env"}).items()
    near, far = saved["rollouts"]
    assert (near["success"], far["success"], far["steps"], far["instruction"]) == (True, False, 12, "go far")
    assert [chunk["step"] for chunk in far["trace"]] == [0, 3, 6, 9]
    assert {video.name for video in run.evaluations.glob("*.mp4")} == {near["video"], far["video"]}
    assert run.report.exists()

    save_constant_policy(run.path, move=1)
    assert evaluate(run.path, **arguments, videos=0)["success"] == 1
    assert list(run.evaluations.iterdir()) == [file]


def test_a_result_that_cannot_be_saved_is_still_returned(tmp_path, capsys):
    run = save_constant_policy(tmp_path / "run", move=1)
    run.evaluations.touch()  # Unlike permissions, a file in the way also stops root.
    assert evaluate(run.path, env="toy/near", episodes=1, videos=0)["success"] == 1
    assert "could not be kept" in capsys.readouterr().err


def test_different_evaluations_are_kept_side_by_side(tmp_path):
    for subject, seed, settings in [
        ("memory/a-b", 0, {}),
        ("memory/a_b", 0, {}),
        ("memory-a/b", 0, {}),
        ("memory/a-b", 1, {}),
        ("memory/a-b", 0, {"options": {"strict": True}}),
        ("/long/../päth" * 40, 0, {}),
    ]:
        save_evaluation(tmp_path, evaluation_name(subject, seed, settings), {}, None)
    assert len(list(tmp_path.glob("*.json"))) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"env": "toy", "data": "demos"}, "exactly one"),
        ({"env": "toy", "episodes": 0}, "at least 1"),
        ({"env": "toy", "videos": -1}, "0 or more"),
        ({"data": "demos", "execute": 4}, "simulators only"),
        ({"env": "metaworld-mt10"}, "does not fit metaworld-mt10"),
    ],
)
def test_mistakes_are_named_and_leave_no_result(tmp_path, arguments, message):
    run = save_constant_policy(tmp_path / "run", move=1)
    with pytest.raises(UserError, match=message):
        evaluate(run.path, **arguments)
    assert not run.evaluations.exists()


def test_runs_are_compared_on_the_same_episodes(tmp_path):
    slow, fast = (
        save_constant_policy(tmp_path / name, move).path for name, move in (("slow", 0.5), ("fast", 1))
    )
    result = compare([slow, fast, fast], env="toy", episodes=10, options={"crash_in": "step"})
    assert [run["success"] for run in result["runs"].values()] == [0.5, 1, 1]
    gain, _, same = result["differences"]
    assert (gain["run"], gain["against"], gain["difference"]) == (str(fast), str(slow), 0.5)
    assert (gain["pairs"], gain["won"], gain["lost"], gain["tasks"]["near"]["won"]) == (16, 8, 0, 0)
    assert gain["adjusted_p_value"] == pytest.approx(3 * 2 / 2**8)
    assert (gain["within_noise"], same["within_noise"], same["run"]) == (False, True, f"{fast} (3)")
    for runs, uaor in (([slow], False), ([slow, fast], True)):
        with pytest.raises(UserError, match="--uaor"):
            compare(runs, env="toy", uaor=uaor)


def test_uaor_is_scored_apart_and_compared_with_its_controls(tmp_path):
    run = save_constant_policy(tmp_path / "run", move=1)
    episodes = [
        random_recording(n, cameras=ROBOT.cameras, state_dim=1, action_dim=1, instruction="go near")
        for n in range(4)
    ]
    write_dataset(tmp_path / "data", episodes, ROBOT)
    calibrate(run.path, tmp_path / "data")
    for uaor in ({"trigger": "always"}, False):
        evaluate(run.path, env="toy/near", episodes=1, uaor=uaor)
    assert len(list(run.evaluations.glob("*.json"))) == 2
    page = run.report.read_text()
    assert "with UAOR (trigger always)" in page
    assert page.count("entropy by layer<") == 1

    arms = compare([run.path], env="toy/far", episodes=2, uaor={"gamma": 0})["runs"]
    assert {name: arm["uaor"]["rates"] for name, arm in arms.items()} == {
        "off": [0],
        "uaor": [1],
        "always": [1],
        "random": [1],
        "no content": [1],
    }
    assert arms["random"]["uaor"]["settings"]["random_rates"] == [1]
