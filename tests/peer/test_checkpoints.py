"""Checkpoints that LeRobot builds and saves give the actions here that they give there."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from recorded import recorded_cases

import dejavla
from dejavla.policy.origin import Origin
from dejavla.policy.settings import PolicySettings

PEER_PYTHON = os.environ.get("DEJAVLA_PEER_PYTHON", "")
pytestmark = pytest.mark.skipif(
    not PEER_PYTHON, reason="DEJAVLA_PEER_PYTHON does not name an interpreter with LeRobot"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    script = Path(__file__).with_name("save_with_lerobot.py")
    subprocess.run([PEER_PYTHON, script, folder], env=os.environ | offline, check=True)
    return folder


@pytest.mark.parametrize("name", ["smolvla", "smolvla-marked", "smolvla-shallow", "pi05", "pi05-relative"])
def test_actions_equal_lerobots_from_raw_pictures_to_raw_units(saved, name):
    policy = dejavla.load(saved / name, device="cpu")
    assert policy.cameras == ("top", "wrist", "side")
    for observation, case in recorded_cases(saved / f"{name}.npz"):
        task = str(case["task"])
        state = policy.scaling.state.apply(observation["state"])[None]
        assert policy.model.prompt([task], state, {})[0].tolist() == case["tokens"].tolist()
        actions = policy.start(task).predict(observation, noise=case["noise"])
        np.testing.assert_allclose(actions, case["actions"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("bare", "whole"), [("gemma", "pi05-relative"), ("smolvlm", "smolvla")])
def test_a_vlm_as_transformers_saves_it_lacks_only_the_action_parts(saved, bare, whole):
    origin, trained = Origin(saved / bare), dejavla.load(saved / whole, device="cpu").model
    model, fresh = origin.build(
        PolicySettings.parse({"backbone": whole.partition("-")[0], "method": "flow"}), trained.layout
    )
    assert {name.split(".")[1] for name in fresh} - {"state"} == set(model.backbone.action_parts)
    if bare == "gemma":  # It was saved from that policy.
        for part in ("tower", "connector", "reader"):
            torch.testing.assert_close(
                *(getattr(each.backbone, part).state_dict() for each in (model, trained))
            )
