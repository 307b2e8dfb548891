"""What the executor may read, and what it is taught."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from small import CHUNK, act, labelled_episodes, make_rig, total_loss
from torch.testing import assert_close

from dejavla.methods.mapwam.executor import PLAN
from dejavla.training.samples import Sampler

ROWS = [0, 9, 20, 34]  # Of the first episode, whose segments stop at 12, 28 and 37.
NOISE = torch.randn(len(ROWS), 1, CHUNK, 5, generator=torch.Generator().manual_seed(0))


def told(inputs, **changes):
    return inputs._replace(recalled={"mapwam": inputs.recalled["mapwam"]._replace(**changes)})


def test_the_plans_keys_change_with_nothing_but_the_plan(rig):
    inputs = rig.sample(ROWS).inputs
    other = told(inputs, progress=torch.rand(4))._replace(state=-inputs.state, images=inputs.images.flip(0))
    assert_close(*(rig.model.encode(each).cache[PLAN].values for each in (inputs, other)), atol=0, rtol=0)


def test_the_context_reads_the_plan(rig):
    inputs = rig.sample(ROWS).inputs
    other = told(inputs, plan=inputs.recalled["mapwam"].plan.flip(0))
    assert not torch.allclose(
        *(rig.model.encode(each).cache["context"].values[-1] for each in (inputs, other))
    )


@pytest.mark.parametrize("context", ["plan", "full_history"])
def test_caches_change_no_action(context):
    def actions(kv_cache):
        rig = make_rig(
            labelled_episodes(), method="mapwam", mapwam={"kv_cache": kv_cache, "context": context}
        )
        rig.model.mapwam.planning.segmenter.timeout.fill_(8)
        rig.model.mapwam.planning.choose_labels = lambda logits, *_, **__: logits[:, :3].argmax(dim=1)
        return act(rig.policy, rig.corpus.episodes[0], steps=28)

    assert_close(actions(True), actions(False), atol=1e-4, rtol=0)


def test_the_future_frames_reach_only_their_own_loss():
    rig = make_rig(labelled_episodes(), method="mapwam")
    sample = rig.sample(ROWS)
    outcome = sample.targets["mapwam"]
    usual = rig.figures(sample)
    changed = rig.figures(
        sample._replace(targets={"mapwam": outcome._replace(frames=outcome.frames.flip(0))})
    )
    rig.model.mapwam.video = None
    without = rig.figures(sample)
    assert usual["loss_video"] != changed["loss_video"]
    assert list(without) == ["loss_action", "loss_progress"]
    for name, loss in without.items():
        assert loss == usual[name] == changed[name]


def test_actions_and_progress_read_each_other_within_one_draw_only(rig):
    noisy = torch.randn(4, 2, CHUNK, 5, requires_grad=True)
    clean = rig.model.denoise(rig.model.encode(rig.sample(ROWS).inputs), noisy, torch.rand(4, 2))
    for part in (clean[:, 0, :, :4], clean[:, 0, :, 4]):
        (gradient,) = torch.autograd.grad(part.sum(), noisy, retain_graph=True)
        assert gradient.any(dim=2).any(dim=0).tolist() == [[True] * 5, [False] * 5]


def test_past_a_boundary_it_is_taught_to_hold_still_by_the_kind_of_each_action(rig):
    episode, sample = rig.corpus.episodes[0], rig.sample([9])
    actions = rig.corpus.scaling.restore_chunk(sample.chunk[0].numpy(), episode.states[9])
    assert_close(actions[:3], episode.actions[9:12])
    assert_close(actions[3:], np.tile(episode.actions[11] * np.float32([1, 0, 0, 1]), (5, 1)))
    assert sample.valid.all()
    assert sample.targets["mapwam"].progress[0].tolist() == pytest.approx([10 / 12, 11 / 12] + [1] * 6)


def test_past_the_episodes_end_no_action_is_taught(rig):
    assert rig.sample([34]).valid[0].tolist() == [True] * 3 + [False] * 5


def test_the_next_segment_reaches_no_loss(rig):
    def figures(edit_from):
        episode = labelled_episodes()[0]
        episode.actions[edit_from:] *= -1
        episode.states[edit_from + 1 :] *= -1
        episode.pictures["top"][edit_from + 1 :] = 0
        first, second, third = episode.segments
        edited = replace(episode, segments=(first, replace(second, label=third.label), third))
        return total_loss(
            rig.figures(rig.sample([9, 11], rig.prepared([edited if edit_from < 37 else episode])))
        )

    assert figures(12) == figures(37) != figures(11)


def test_training_perturbs_what_is_told_but_not_what_is_taught(rig):
    rows = np.full(400, 20)
    clean, noisy = (
        Sampler(rig.model).sample(rig.corpus, rows, random) for random in (None, np.random.default_rng(0))
    )
    assert_close((noisy.targets, noisy.chunk), (clean.targets, clean.chunk), atol=0, rtol=0)
    brief = noisy.inputs.recalled["mapwam"]
    assert (brief.progress.min(), brief.progress.max()) == pytest.approx((0.35, 0.65), abs=0.01)
    no_label, no_plan = brief.label == rig.model.mapwam.planning.done, ~brief.plan.flatten(1).any(dim=1)
    assert (no_label.float().mean(), no_plan.float().mean()) == pytest.approx((0.3, 0.1), abs=0.06)
    assert not (no_label & no_plan).any()


@pytest.mark.parametrize(
    ("switches", "read"),
    [
        ({}, {"label", "plan", "progress"}),
        ({"progress_condition": False}, {"label", "plan"}),
        ({"progress": "done_classifier"}, {"label", "plan"}),
        ({"visual_plan": False}, {"label", "progress"}),
    ],
)
@torch.no_grad()
def test_switches_decide_what_the_executor_reads(switches, read):
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam=switches)
    inputs = rig.sample(ROWS).inputs
    plan = torch.randn(4, 8, rig.model.mapwam.planning.frames.width)
    changes = {"label": torch.tensor([2, 2, 0, 0]), "plan": plan, "progress": torch.rand(4)}
    usual = rig.model.sample(inputs, NOISE)
    assert read == {
        name
        for name, value in changes.items()
        if not rig.model.sample(told(inputs, **{name: value}), NOISE).equal(usual)
    }


def test_the_done_classifier_is_taught_only_whether_the_segment_is_over():
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam={"progress": "done_classifier"})
    assert rig.model.mapwam.channel_targets(rig.sample([9])).flatten().tolist() == [-1] * 2 + [1] * 6
