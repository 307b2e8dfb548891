"""Frozen parts stay as they were, and LoRA leaves a run like any other."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from small import interrupted, make_rig, train_small, unit_noise, wake

import dejavla
from dejavla import UserError
from dejavla.policy import Run
from dejavla.policy.model import Model
from dejavla.training.parts import choose_weights, merged_weights


def changes(run):
    """What training added to each weight that it moved."""
    config = Run(run).config
    torch.manual_seed(config.training["seed"])
    first, last = Model(config.policy, config.layout), load_file(run / "model.safetensors")
    return {name: last[name] - w for name, w in first.named_parameters() if not last[name].equal(w)}


def test_frozen_weights_stay_bit_identical_and_all_others_train(data, tmp_path):
    everything = changes(train_small(data, tmp_path / "all"))
    freeze = ["backbone.eyes", "backbone.*.layers.0", "backbone.places", "unimpa.frames"]
    moved = changes(train_small(data, tmp_path / "some", freeze=freeze))
    starts = (*freeze, "backbone.reader.layers.0.", "backbone.expert.layers.0.")
    assert set(moved) == {name for name in everything if not name.startswith(starts)} != set(everything)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freeze": ["model.backbone.eyes"]}, r"'model\.backbone\.eyes'.*no weight.*backbone\.eyes, "),
        ({"freeze": ["backbone.eyes", "backbone.eye"]}, r"'backbone\.eye'.*no weight"),
        ({"freeze": ["backbone.reader.layers.7"]}, r"backbone\.reader\.layers\.2"),
        ({"freeze": ["*"]}, "nothing would train"),
        ({"lora": 2, "lora_parts": ["reader"]}, "--lora-parts names 'reader'"),
        ({"lora": 2, "lora_parts": ["backbone.words"]}, "no linear layer"),
        ({"lora_alpha": 4}, "need a rank"),
    ],
)
def test_a_name_that_does_nothing_is_refused(data, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        train_small(data, tmp_path / "run", method="flow", **given)
    assert not (tmp_path / "run").exists()


def test_merged_weights_act_as_the_adapted_model():
    rig, plain = make_rig(method="flow", lora=2, lora_alpha=6), make_rig(method="flow").model
    inputs, noise = rig.sample([0, 9]).inputs, unit_noise(2, 1)
    choose_weights(rig.model, rig.settings)
    before = plain.sample(inputs, noise)
    assert rig.model.sample(inputs, noise).equal(before)
    wake(rig.model)
    adapted = rig.model.sample(inputs, noise)
    plain.load_state_dict(dict(merged_weights(rig.model, lambda tensor: tensor)))
    torch.testing.assert_close(plain.sample(inputs, noise), adapted)
    assert not plain.sample(inputs, noise).allclose(before, atol=1e-3)


def test_lora_makes_low_rank_changes_resumes_exactly_and_loads_without_peft(data, tmp_path, monkeypatch):
    given = {"method": "flow", "lora": 2, "steps": 4, "freeze": ["backbone.expert.layers.1"]}
    run = train_small(data, tmp_path / "straight", **given)
    moved = changes(run)
    trunk = {name: change for name, change in moved.items() if ".layers." in name}
    assert {int(torch.linalg.matrix_rank(change, atol=1e-6)) for change in trunk.values()} == {2}
    assert {name.split(".")[1] for name in trunk} == {"reader", "expert"}
    assert not [name for name in moved if "expert.layers.1" in name or "eyes" in name]
    assert "backbone.action_out.weight" in moved

    with interrupted("policy", 1):
        train_small(data, tmp_path / "broken", **given)
    broken = train_small(data, tmp_path / "broken", resume=True, **given)
    assert (broken / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()

    monkeypatch.setitem(sys.modules, "peft", None)
    dejavla.load(run)
    with pytest.raises(UserError, match=r"\[lora\]"):
        train_small(data, tmp_path / "without", **given)
