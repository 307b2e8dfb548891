"""A whole job on the dot task, which only the pictures can solve."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from small import metrics_of, settings_with, train_small
from synthetic import DOT_INSTRUCTION, dot_picture, write_dot_dataset

import dejavla

PLAN = {"steps": 300, "batch_size": 32, "learning_rate": 5e-3}
UNIMPA = {"frames_share": 0.1, "banks_share": 0.03, "latent_weight": 1, "world_width": 32}


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    return write_dot_dataset(tmp_path_factory.mktemp("learning") / "dots", episodes=120, length=16)


@pytest.fixture(scope="module")
def unimpa(dots):
    return dejavla.train(dots, dots.with_name("unimpa"), device="cpu", **settings_with(unimpa=UNIMPA, **PLAN))


@pytest.fixture(scope="module")
def flow(dots):
    return train_small(dots, dots.with_name("flow"), method="flow", **PLAN)


@pytest.mark.parametrize("method", ["flow", "unimpa"])
def test_it_reaches_unseen_dots_in_closed_loop(request, method):
    policy, misses = dejavla.load(request.getfixturevalue(method), "cpu"), []
    for hand, dot in np.random.default_rng(1234).uniform(-0.7, 0.7, (20, 2, 2)):
        controller = policy.start(DOT_INSTRUCTION)
        for _ in range(24):
            hand = hand + controller.step({"images": {"top": dot_picture(hand, dot)}, "state": hand})
        misses.append(np.linalg.norm(hand - dot))
    # A policy that ignores the pictures does best to go to the middle, and misses by 0.53 on average.
    assert np.mean(misses) < 0.2


def test_predicted_features_beat_copying_the_present_ones(unimpa):
    last = metrics_of(unimpa)[-1]["held_out"]
    assert last["latent_error"] < 0.9 * last["latent_error_of_copying"]


def test_the_held_out_score_shows_that_it_uses_the_pictures(unimpa):
    score = json.loads((unimpa / "evaluations" / "held-out.json").read_text())
    assert score["episodes"] == 12
    assert score["mse"] < 0.8 * min(score["baseline_mse"], score["controls"]["pictures_shuffled"])


def test_a_run_holds_only_json_tensors_and_its_page(unimpa):
    files = {path for path in unimpa.rglob("*") if path.is_file() and path.stat().st_size}
    for path in files - {unimpa / "report.html", unimpa / "metrics.jsonl"}:
        assert load_file(path) if path.suffix == ".safetensors" else json.loads(path.read_bytes())
    with safe_open(unimpa / "model.safetensors", "pt") as saved:
        assert len(saved.get_tensor("unimpa.banks.action_keys")) == 108 * 16
    assert "Predicted and true futures" in (unimpa / "report.html").read_text()
