"""UAOR on whole policies: calibrated in training, and run from the folder alone."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from shrunken import PRETRAINED, shrunken_checkpoint
from small import (
    TASKS,
    act,
    arm_episodes,
    arm_recording,
    labelled_episodes,
    make_rig,
    observation_at,
    write_arm_dataset,
)
from torch.testing import assert_close

import dejavla
from dejavla.backbones.pretrained.base import PADDING
from dejavla.errors import UserError
from dejavla.methods import METHODS
from dejavla.policy.calibration import Calibration
from dejavla.policy.reinjecting import Reinjector, vocabulary_lens
from dejavla.policy.run import CALIBRATION_FILE, read_tensors, write_tensors
from dejavla.training.calibrating import calibrate_briefly, calibrate_on
from dejavla.uaor import AWARE, UAORSettings
from dejavla.uaor.trigger import Draw

EPISODE = arm_recording(7, 40)


@pytest.fixture(scope="module", params=["tiny", *PRETRAINED])
def run(request, tmp_path_factory):
    rig = make_rig(backbone=request.param, **({"tiny": {"layers": 4}} if request.param == "tiny" else {}))
    folder = rig.save(tmp_path_factory.mktemp("uaor") / "run")
    calibrate_on(rig.model, folder, rig.corpus, None)
    return folder


def traces(policy, steps=40):
    controller, found = policy.start(EPISODE.instruction, execute=1), []
    for step in range(steps):
        controller.step(observation_at(EPISODE, step))
        found.append(controller.trace["uaor"])
    return found


def test_it_is_off_unless_asked_and_changes_no_bit_while_it_only_measures(run):
    policy = dejavla.load(run, "cpu")
    plain = act(policy, EPISODE)
    assert policy.uaor is None
    never = {
        "trigger": "random",
        "random_rates": (0, 0),
        "content": "gaussian",
    }  # It draws, but not our noise.
    for off in ({"alpha": 0, "trigger": "always"}, {"gamma": 1}, {"trigger": "off"}, never):
        assert np.array_equal(act(dejavla.load(run, "cpu", uaor=off), EPISODE), plain)


def test_every_content_moves_the_actions_in_a_way_of_its_own_and_leaves_the_weights(run):
    contents = ("observation", "instruction", "observation+instruction", "other_episode", "gaussian", "none")
    switches = [{"trigger": "off"}, AWARE, *({"trigger": "always", "content": each} for each in contents)]
    policies = [dejavla.load(run, "cpu", uaor=each) for each in switches]
    assert len({act(policy, EPISODE, 4).tobytes() for policy in policies}) == len(switches)
    assert_close(policies[-1].model.state_dict(), dejavla.load(run, "cpu").model.state_dict(), atol=0, rtol=0)


def test_new_observations_fire_at_about_the_rate_asked_for_with_no_data_at_hand(run, tmp_path):
    assert Calibration.find(run).findings["rates"][0] == pytest.approx(0.2, abs=0.02)
    copy = shutil.copytree(run, tmp_path / "copy")
    rates = [
        np.mean([note["fired"] for note in traces(dejavla.load(copy, "cpu", uaor={"rate": rate}))])
        for rate in (0.2, 0.8)
    ]
    assert 0 < rates[0] < 0.5 < rates[1] < 1


def test_episodes_that_take_turns_or_share_a_pass_act_as_they_do_alone(run):
    policy = dejavla.load(run, "cpu", uaor={"trigger": "random", "rate": 0.5, "content": "other_episode"})
    episodes, queries = [arm_recording(n, instruction=TASKS[n] + "!" * 5 * n) for n in range(2)], []
    recording = replace(
        policy, pool=lambda _, query: queries.append(query) or policy.sample_together([query])[0]
    )
    controllers = [recording.start(episode.instruction, seed) for seed, episode in enumerate(episodes)]
    turns = [
        [
            each.step(observation_at(episode, step))
            for each, episode in zip(controllers, episodes, strict=True)
        ]
        for step in range(10)
    ]
    for seed, episode in enumerate(episodes):
        assert np.array_equal(np.array(turns)[:, seed], act(policy, episode, seed=seed))
    for query, together in zip(queries, policy.sample_together(queries), strict=True):
        (alone,) = policy.sample_together([query])
        np.testing.assert_allclose(together.chunks, alone.chunks, atol=1e-4)
        assert together.notes["uaor"]["fired"] == alone.notes["uaor"]["fired"]
        assert together.notes["uaor"]["entropy"] == pytest.approx(alone.notes["uaor"]["entropy"], abs=1e-5)


@pytest.fixture(scope="module", params=PRETRAINED)
def rig(request):
    return make_rig(method="flow", backbone=request.param)


@torch.no_grad()
def forced(rig, inputs, layers=(0, 1), **switches):
    """The chunks and the trace when these layers fire."""
    thresholds = torch.tensor([[-math.inf if depth in layers else math.inf for depth in range(2)]])
    noise = torch.randn(len(inputs.state), 1, 8, 32, generator=torch.Generator().manual_seed(0))
    return Reinjector(rig.model, UAORSettings(**switches), None).sample(
        inputs, noise, Draw(thresholds, None), None
    )


def test_a_firing_reaches_later_readings_and_the_cached_keys_up_to_the_last_layer_of_the_window(rig):
    inputs = rig.sample([3]).inputs
    (plain, quiet), (_, first), (last, _) = (forced(rig, inputs, layers) for layers in ((), (0,), (1,)))
    assert first.entropy[0, 0] == quiet.entropy[0, 0]
    assert first.entropy[0, 1] != quiet.entropy[0, 1]
    assert not last.allclose(plain, atol=1e-5)
    with pytest.raises(UserError, match="0 to 1 can change"):
        forced(rig, inputs, last_layer=2)


def test_padded_text_and_a_hidden_camera_change_nothing_unless_the_last_row_is_read(rig):
    inputs = rig.sample([3]).inputs._replace(cameras=torch.tensor([[True, False]]))
    padded = inputs._replace(
        text=torch.nn.functional.pad(inputs.text, (0, 5), value=PADDING),
        images=inputs.images.index_fill(1, torch.tensor(1), 0),
    )
    assert_close(forced(rig, padded), forced(rig, inputs), atol=1e-4, rtol=1e-4)
    assert not forced(rig, padded, read="last_row")[1].entropy.allclose(forced(rig, padded)[1].entropy)


def test_the_lens_gives_the_language_models_own_logits(rig):
    rows = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    assert_close(
        vocabulary_lens(rig.model).logits(rows).sort().values,
        rig.model.backbone.word_head(rows).sort().values,
    )


def test_a_checkpoint_sets_thresholds_within_each_episode_until_it_is_calibrated(tmp_path, capsys):
    folder = shutil.copytree(shrunken_checkpoint("smolvla"), tmp_path / "checkpoint")
    policy = dejavla.load(folder, "cpu", uaor={"rate": 0.9})
    assert "dejavla calibrate" in capsys.readouterr().err
    found = traces(policy, 10)
    assert [any(note["fired"]) for note in found[:4]] == [False] * 4
    assert any(any(note["fired"]) for note in found[4:])
    assert traces(policy, 10) == found

    findings = dejavla.calibrate(folder, write_arm_dataset(tmp_path / "data"), observations=40, device="cpu")
    assert findings["observations"] == 40
    capsys.readouterr()
    assert any(any(note["fired"]) for note in traces(dejavla.load(folder, "cpu", uaor={"rate": 0.9}), 4))
    assert not capsys.readouterr().err


def test_a_calibration_that_is_missing_damaged_or_of_other_weights_is_named_and_can_be_made_again(tmp_path):
    folder = make_rig(method="flow").save(tmp_path / "run")
    with pytest.raises(UserError, match=r"has none.*dejavla calibrate"):
        dejavla.load(folder, uaor=True)
    dejavla.calibrate(folder, write_arm_dataset(tmp_path / "data", arm_episodes()[:4]), device="cpu")
    assert traces(dejavla.load(folder, "cpu", uaor=True), 1)[0]["layers"] == [0]
    page = (folder / "report.html").read_text()
    assert "Entropy by layer and time" in page
    assert 'class="fired"' in page

    weights = read_tensors(folder / "model.safetensors")[0]
    write_tensors(folder / "model.safetensors", weights | {"backbone.places": weights["backbone.places"] + 1})
    with pytest.raises(UserError, match="other weights"):
        dejavla.load(folder, uaor=True)
    (folder / CALIBRATION_FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        dejavla.load(folder, uaor=True)
    assert dejavla.load(folder).uaor is None
    assert CALIBRATION_FILE in dejavla.report(folder).read_text()


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"unimpa"}))
def test_it_joins_every_other_method(method, tmp_path):
    rig = make_rig(labelled_episodes(), method=method)
    folder = rig.save(tmp_path / "run")
    calibrate_on(rig.model, folder, rig.corpus, None, seconds=0)
    assert not np.array_equal(
        *(act(dejavla.load(folder, "cpu", uaor=on), EPISODE, 2) for on in (AWARE, False))
    )


@pytest.mark.parametrize("length", [1, 2])
def test_hardly_any_data_still_gives_a_calibration(length, tmp_path):
    rig = make_rig([arm_recording(0, length)], method="flow")
    assert calibrate_on(rig.model, rig.save(tmp_path / "run"), rig.corpus, None)["observations"] == length
    assert "Entropy by layer" in dejavla.report(tmp_path / "run").read_text()


def test_a_model_too_shallow_for_it_trains_without_a_calibration_and_refuses_it(tmp_path):
    rig = make_rig(method="flow", backbone="pi05")
    rig.model.backbone.expert.geometry = replace(rig.model.backbone.expert.geometry, layers=2)
    calibrate_briefly(rig.model, tmp_path, rig.corpus, None)
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="too few layers"):
        Reinjector(rig.model, UAORSettings(), None)


def test_a_timed_run_calibrates_in_proportion_and_never_replaces_a_calibration(tmp_path):
    rig = make_rig(method="flow")
    folder = rig.save(tmp_path / "run")
    calibrate_briefly(rig.model, folder, rig.corpus, None, minutes=1e-9)
    assert Calibration.find(folder).findings["observations"] < len(rig.corpus)
    calibrate_on(rig.model, folder, rig.corpus, None)
    calibrate_briefly(rig.model, folder, rig.corpus, None, minutes=1e-9)
    assert Calibration.find(folder).findings["observations"] == len(rig.corpus)
