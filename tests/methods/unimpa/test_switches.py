"""Each ablation trains, and changes what its name says."""

import numpy as np
import pytest
import torch
from small import CHUNK, act, arm_recording, make_rig, train_small, unit_noise, write_arm_dataset
from torch.testing import assert_close

import dejavla
from dejavla.methods.unimpa.banks import RETRIEVED_ENTRY
from dejavla.methods.unimpa.pretraining import draw_bank_batch

VARIANTS = {
    "predict": ["latent", "pixel"],
    "gate": ["always", "random", "action", "latent"],
    "memory": ["none", "no_visual_bank", "no_action_bank"],
    "temporal": ["none", "window"],
    "bank_target": ["current"],
    "prior": ["copy", "no_proposer", "condition", "history_only"],
    "retrieval": ["random"],
}
SWITCHES = {f"{name}={value}": {name: value} for name, values in VARIANTS.items() for value in values}
SWITCHES["as reported"] = {"prior_loss": 0, "prior_detach": False, "prior_input": False, "queries": 16}
SWITCHES["pixels without banks"] = {"predict": "pixel", "memory": "none"}
ROWS = [2, 5, 22, 40]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("switches") / "data")


def actions_after_training(data, out, switches):
    # A low quantile makes the gate's indicators differ within so few samples.
    unimpa = {"gate_quantile": 0.7} | switches
    policy = dejavla.load(train_small(data, out, steps=4, batch_size=16, unimpa=unimpa), "cpu")
    assert policy.config.policy.unimpa.model_dump().items() >= switches.items()
    return act(policy, arm_recording(9), steps=9)


@pytest.fixture(scope="module")
def usual_actions(data):
    return actions_after_training(data, data.with_name("usual"), {})


@pytest.mark.parametrize("name", SWITCHES)
def test_each_switch_trains_saves_loads_and_acts_differently(data, usual_actions, tmp_path, name):
    actions = actions_after_training(data, tmp_path, SWITCHES[name])
    assert np.isfinite(actions).all()
    assert not np.array_equal(actions, usual_actions)


@pytest.mark.parametrize(
    ("switches", "losses", "banks"),
    [
        ({}, "action latent pixel prior", "action visual"),
        ({"predict": "latent"}, "action latent prior", "action"),
        ({"predict": "pixel"}, "action pixel prior", "action visual"),
        ({"memory": "none"}, "action latent pixel", ""),
        ({"memory": "no_visual_bank"}, "action latent pixel prior", "action"),
        ({"memory": "no_action_bank"}, "action latent pixel", "visual"),
    ],
)
def test_losses_and_banks_exist_only_where_switched_on(switches, losses, banks):
    rig = make_rig(unimpa=switches)
    trained = [name for name in rig.figures(rig.sample(ROWS)) if name.startswith("loss")]
    saved = [name for name in rig.model.state_dict() if name.endswith("_keys")]
    assert sorted(trained) == [f"loss_{name}" for name in losses.split()]
    assert sorted(saved) == [f"unimpa.banks.{kind}_keys" for kind in banks.split()]
    assert rig.policy.has_state == ("action" in banks)


@pytest.mark.parametrize(("target", "ahead"), [("future", CHUNK), ("current", 0)])
def test_the_bank_target_decides_which_picture_is_reconstructed(target, ahead):
    episode = arm_recording(0)
    rig = make_rig([episode], unimpa={"bank_target": target})
    batch = draw_bank_batch(rig.corpus, rig.settings.unimpa, np.random.default_rng(0))
    steps = (batch.pictured + ahead).clamp(max=len(episode) - 1).numpy()
    assert np.array_equal(batch.pictures[:, 0], episode.pictures["top"][steps])


def test_copy_executes_the_chunk_that_followed_the_nearest_entry():
    rig = make_rig(unimpa={"prior": "copy"})
    index, entries = rig.model.unimpa.banks.index, rig.corpus.columns[RETRIEVED_ENTRY][ROWS]
    stored = rig.corpus.starts[index.episode[entries]] + index.place[entries].numpy()
    chunks = rig.model.sample(rig.sample(ROWS).inputs, unit_noise(4, 1))
    assert np.array_equal(chunks[:, 0], rig.corpus.chunk(stored)[0])


def test_without_a_proposer_the_prior_is_the_banks_own_decoding():
    rig = make_rig(unimpa={"prior": "no_proposer", "prior_scale": 2})
    method, inputs = rig.model.unimpa, rig.sample(ROWS).inputs
    decoded = method.reconstruction.chunk(inputs.recalled["unimpa"].value)
    assert_close(
        rig.model.source(rig.model.encode(inputs), unit_noise(4, 1)), unit_noise(4, 1) + 2 * decoded[:, None]
    )


@pytest.mark.parametrize(
    ("switches", "shifts", "is_input"),
    [
        ({"prior_input": True}, True, True),
        ({"prior_input": False}, True, False),
        ({"prior": "condition", "prior_input": False}, False, True),
    ],
)
def test_the_prior_takes_only_the_routes_that_are_switched_on(switches, shifts, is_input):
    rig, noise = make_rig(unimpa=switches), unit_noise(4, 1)
    inputs = rig.sample(ROWS).inputs
    withheld = inputs.recalled["unimpa"]._replace(given=torch.zeros(4, dtype=torch.bool))
    encoded, bare = rig.model.encode(inputs), rig.model.encode(inputs._replace(recalled={"unimpa": withheld}))
    first, second = (rig.model.denoise(each, noise, torch.ones(4, 1)) for each in (encoded, bare))
    assert rig.model.source(encoded, noise).equal(noise) != shifts
    assert first.equal(second) != is_input


def test_history_only_reads_the_past_and_not_the_bank():
    rig = make_rig(unimpa={"prior": "history_only"})
    proposer, experience = rig.model.unimpa.proposer, rig.sample(ROWS).inputs.recalled["unimpa"]
    assert proposer(experience._replace(value=-experience.value)).equal(proposer(experience))
    assert not proposer(experience._replace(past=-experience.past)).allclose(proposer(experience))


def test_random_retrieval_meets_the_same_noise_as_the_real_one():
    unused = {"prior_scale": 0, "prior_input": False}
    real, random = (make_rig(unimpa=unused | {"retrieval": kind}).policy for kind in ("nearest", "random"))
    assert np.array_equal(act(real, arm_recording(9)), act(random, arm_recording(9)))


def test_random_retrieval_ignores_the_query_but_keeps_to_other_episodes_of_the_task():
    banks = make_rig(unimpa={"retrieval": "random"}).model.unimpa.banks
    first = torch.zeros(50, dtype=torch.int64)
    one, other = (
        banks.search("action", keys, first, first, torch.Generator().manual_seed(0)).entry
        for keys in (banks.action_keys[:50], banks.action_keys[50:100])
    )
    assert one.equal(other)
    assert len(one.unique()) > 5
    assert set(banks.index.episode[one].tolist()) == {2, 4}
