"""A run's folder loads whole, or not at all."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from small import ARM, TASKS, act, arm_recording

import dejavla
from dejavla import UserError

EPISODE = arm_recording(1)
BANK = "unimpa.banks.action_values"


@pytest.fixture
def run(rig, tmp_path):
    return rig.save(tmp_path / "run")


def edit_weights(run, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(run / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, run / "model.safetensors")


def edit_json(path, change):
    saved = json.loads(path.read_text())
    change(saved)
    path.write_text(json.dumps(saved))


def first_named(rig, prefix):
    return next(name for name in rig.model.state_dict() if name.startswith(prefix))


def test_a_copied_folder_gives_the_same_policy_and_outlives_its_files(run, policy, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "elsewhere" / "copy")
    shutil.rmtree(run)
    monkeypatch.setenv("DEJAVLA_CACHE", str(tmp_path / "empty"))
    loaded = dejavla.load(str(copy), device="cpu")
    shutil.rmtree(copy)
    assert (loaded.cameras, loaded.state_dim, loaded.action_dim, loaded.fps) == (("top", "wrist"), 3, 4, 10)
    assert (loaded.robot, loaded.instructions) == (ARM, TASKS)
    assert_array_equal(act(loaded, EPISODE), act(policy, EPISODE))


def test_loading_leaves_the_callers_random_state_alone(run):
    state = torch.get_rng_state()
    dejavla.load(run, "cpu")
    assert torch.get_rng_state().equal(state)


def test_bfloat16_gives_nearly_the_same_actions(run, policy):
    coarse, exact = act(dejavla.load(run, "cpu", "bfloat16"), EPISODE, 4), act(policy, EPISODE, 4)
    assert coarse.dtype == np.float32
    assert not np.array_equal(coarse, exact)
    assert_allclose(coarse, exact, atol=0.05)


DAMAGE = {
    "missing": lambda tensors, name: tensors.pop(name),
    "renamed": lambda tensors, name: tensors.update({f"old.{name}": tensors.pop(name)}),
    "extra": lambda tensors, name: tensors.update({f"{name}_copy": tensors[name].clone()}),
    "misshapen": lambda tensors, name: tensors.update({name: tensors[name][1:].clone()}),
    "not finite": lambda tensors, name: tensors[name].fill_(torch.nan),
}


@pytest.mark.parametrize("prefix", ["backbone.", BANK])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_weight_is_named(rig, run, damage, prefix):
    name = first_named(rig, prefix)
    edit_weights(run, lambda tensors: DAMAGE[damage](tensors, name))
    with pytest.raises(UserError, match=rf"model\.safetensors.*{name}"):
        dejavla.load(run)


@pytest.mark.parametrize("name", ["model.safetensors", "statistics.json", "config.json"])
def test_a_cut_or_absent_file_is_named(run, name):
    whole = (run / name).read_bytes()
    (run / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        dejavla.load(run)
    (run / name).unlink()
    with pytest.raises(UserError, match=name):
        dejavla.load(run)


def test_statistics_under_another_key_are_refused_with_the_keys_that_are_there(run):
    edit_json(run / "statistics.json", lambda saved: saved.update({"so100.buffer": saved.pop("action")}))
    with pytest.raises(UserError, match=r"statistics\.json.*'action'") as refusal:
        dejavla.load(run)
    assert "so100.buffer" in str(refusal.value)


@pytest.mark.parametrize("low", [[0, 0], [0, 0, 0, float("nan")], None])
def test_statistics_that_do_not_fit_the_robot_are_refused(run, low):
    edit_json(run / "statistics.json", lambda saved: saved.update(low=low))
    with pytest.raises(UserError, match=r"statistics\.json is damaged"):
        dejavla.load(run)


@pytest.mark.parametrize("prefix", ["unimpa.banks.encoder.", "unimpa.frames."])
def test_a_bank_made_with_other_encoder_weights_fails_to_load(rig, run, prefix):
    edit_weights(run, lambda tensors: tensors[first_named(rig, prefix)].add_(1e-3))
    with pytest.raises(UserError, match="banks were made with other"):
        dejavla.load(run)


def test_a_bank_made_with_other_statistics_fails_to_load(run):
    edit_json(run / "statistics.json", lambda saved: saved["action"].update(centre=[1, 2, 3, 4]))
    with pytest.raises(UserError, match="banks were made with other"):
        dejavla.load(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(dejavla_format=99), "format 99"),
        (lambda saved: saved.pop("dejavla_format"), "not a dejavla run"),
        (lambda saved: saved.pop("robot"), r"config\.json.*robot"),
        (lambda saved: saved["policy"].update(method="telepathy"), "no method 'telepathy'"),
    ],
)
def test_a_config_that_this_release_cannot_read_is_refused(run, change, message):
    edit_json(run / "config.json", change)
    with pytest.raises(UserError, match=message):
        dejavla.load(run)


@pytest.mark.parametrize("given", [{"device": "abacus"}, {"dtype": "int8"}])
def test_an_unusable_device_or_dtype_is_named(run, given):
    with pytest.raises(UserError, match=next(iter(given.values()))):
        dejavla.load(run, **given)


def test_a_policy_too_large_for_its_device_names_what_would_help(run, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("dejavla.policy.model.Model.to", full)
    with pytest.raises(UserError, match=r"does not fit.*bfloat16"):
        dejavla.load(run, "cpu")
