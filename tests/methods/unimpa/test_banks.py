"""What the banks hold, and how their encoders are trained."""

import math

import numpy as np
import pytest
import torch
from small import CHUNK, TASKS, arm_recording, make_rig, total_loss
from torch.testing import assert_close

from dejavla.methods.unimpa.banks import FEATURES
from dejavla.methods.unimpa.pretraining import draw_bank_batch, pair_loss
from dejavla.methods.unimpa.retrieval import Index

CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def encode_alone(rig, episode):
    corpus = rig.corpus
    features = torch.tensor(corpus.columns[FEATURES][corpus.episode_rows(episode)])
    actions = torch.from_numpy(corpus.scaling.action.apply(corpus.episodes[episode].actions))
    previous = torch.cat([torch.zeros_like(actions[:1]), actions[:-1]])
    valid = torch.ones(1, len(actions), dtype=torch.bool)
    return features, rig.model.unimpa.banks.encoder(features[None], previous[None], valid)[0]


@pytest.mark.parametrize(("target", "ahead"), [("future", CHUNK), ("current", 0)])
def test_entries_are_those_of_each_episode_encoded_alone(target, ahead):
    rig = make_rig(unimpa={"bank_target": target})
    banks = rig.model.unimpa.banks
    for number, episode in enumerate(rig.corpus.episodes):
        features, encoding = encode_alone(rig, number)
        ends = (torch.arange(len(episode)) + ahead).clamp(max=len(episode) - 1)
        entries = banks.index.episode == number
        assert banks.index.place[entries].tolist() == list(range(len(episode)))
        assert_close(banks.visual_keys[entries], banks.encoder.visual_keys(features[ends]), **CLOSE)
        for name, expected in encoding._asdict().items():
            assert_close(banks.get_buffer(name)[entries], expected[0], **CLOSE)


def test_a_capped_bank_keeps_whole_episodes_of_every_task():
    episodes = [arm_recording(index, 10, TASKS[index >= 4]) for index in range(6)]
    index = make_rig(episodes, unimpa={"bank_size": 45}).model.unimpa.banks.index
    assert index.task.bincount().tolist() == [20, 20]
    assert index.episode.unique(return_counts=True)[1].tolist() == [10] * 4


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_holds_two_episodes_of_each_of_its_tasks(rig, seed):
    index = draw_bank_batch(rig.corpus, rig.settings.unimpa, np.random.default_rng(seed)).origins
    assert min(len(index.episode[index.task == task].unique()) for task in index.task.unique()) >= 2


def test_a_stretch_from_the_middle_of_an_episode_is_encoded_as_in_the_bank():
    rig = make_rig([arm_recording(0, 80), arm_recording(1, 45), arm_recording(2, 9)])
    banks = rig.model.unimpa.banks
    batches = (draw_bank_batch(rig.corpus, rig.settings.unimpa, np.random.default_rng(n)) for n in range(20))
    batch, carried = next(batch for batch in batches if len(batch.lead_in) > 1), None
    for piece in (*batch.lead_in, batch.steps):
        encoding, carried = banks.encoder(*piece, carried)
    features = torch.tensor(rig.corpus.columns[FEATURES]).flatten(1)
    drawn = batch.steps.features[batch.steps.valid].flatten(1)
    rows = (drawn[:, None] == features).all(dim=2).nonzero()[:, 1]
    assert_close(encoding.action_values[batch.steps.valid], banks.action_values[rows], **CLOSE)
    assert_close(batch.chunks, torch.from_numpy(rig.corpus.chunk(rows.numpy())[0]))


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_weight_of_an_early_stage_gets_a_gradient(bfloat16):
    rig = make_rig([arm_recording(0, 80), arm_recording(1, 90)])
    for stage in rig.model.unimpa.stages(rig.corpus):
        # A lead-in runs without gradients, and must not take those of the steps that follow it.
        batches = (stage.draw(np.random.default_rng(seed), 0) for seed in range(20))
        batch = next(batch for batch in batches if stage.name != "banks" or batch.lead_in)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = total_loss(stage.figures(batch, 0.0))
        loss.backward()
        weights = torch.nn.ModuleList(stage.trains).named_parameters()
        assert [name for name, w in weights if w.grad is None or not w.grad.isfinite().all()] == []


def test_the_pair_loss_counts_no_neighbour_as_a_negative():
    # All values are alike, so each step's loss is the logarithm of its number of candidates.
    index = Index(*torch.tensor([[0] * 6, [0, 0, 0, 0, 0, 1], [0, 1, 2, 3, 4, 0], [5, 5, 5, 5, 5, 1]]))
    expected = np.mean([math.log(count) for count in (4, 3, 2, 3, 4, 6)])
    assert pair_loss(torch.ones(6, 3), torch.ones(6, 3), index, 0.1).item() == pytest.approx(expected, 1e-5)
