"""The planners see the past in order, nothing of the future, and the same in training as in use."""

import numpy as np
import pytest
import torch
from small import labelled_episodes, labelled_recording, make_rig
from torch.testing import assert_close

from dejavla.methods.glimpses import Outlines, Sight
from dejavla.methods.mapwam.memory import Memory
from dejavla.methods.mapwam.planners import Records, count_labels
from dejavla.methods.phrases import Phrases
from dejavla.nn import flow


def story(rig, episode=1, finished=0, random=None):
    planning = rig.model.mapwam.planning
    told = planning.stories(rig.corpus, np.array([episode]), np.array([finished]), random)
    return told.with_sights(planning.sight)


def chosen(records, order):
    parts = {name: getattr(records, name)[:, order] for name in ("frames", "labels", "keyframes", "sights")}
    return Records(task=records.task, **parts)


def first(records, count):
    return chosen(records, slice(count))


def test_a_plan_depends_on_the_records_so_far_and_on_no_other_plan(rig):
    told = story(rig)
    frames, noisy = told.records.frames.requires_grad_(), torch.randn_like(told.plans).requires_grad_()
    estimates = rig.model.mapwam.planning.visual(
        told.records, told.labels, noisy, torch.rand(told.labels.shape)
    )
    of_records, of_plans = torch.autograd.grad(estimates[:, 2].square().sum(), (frames, noisy))
    assert of_records[0].flatten(1).any(dim=1).tolist() == [True, True, True, False, False]
    assert of_plans[0].flatten(1).any(dim=1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("visual_memory", [True, False])
@torch.no_grad()
def test_one_pass_equals_planning_record_by_record_on_a_growing_cache(visual_memory):
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam={"visual_memory": visual_memory})
    planning, told = rig.model.mapwam.planning, story(rig)
    noise = torch.randn_like(told.plans)
    logits, plans = (
        planning.language(told.records)[0],
        planning.visual.plan_all(told.records, told.labels, noise),
    )
    language_keys = visual_keys = None
    for slot in range(5):
        records = first(told.records, slot + 1)
        scores, language_keys = planning.language(records, language_keys)
        if visual_memory:
            _, visual_keys = planning.visual.remember(records, visual_keys)
        plan = planning.visual.plan_next(records, visual_keys, told.labels[:, slot], noise[:, slot])
        assert_close(scores[:, 0], logits[:, slot], atol=1e-5, rtol=1e-5)
        assert_close(plan, plans[:, slot], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("planner", ["language", "visual"])
@torch.no_grad()
def test_memory_has_an_order_and_counts(rig, planner):
    records = story(rig).records

    def output(order):
        return getattr(rig.model.mapwam.planning, planner).remember(chosen(records, order))[0][:, -1]

    assert not output([0, 1, 2, 3]).allclose(output([0, 2, 1, 3]), atol=1e-3)
    assert not output([0, 1, 1, 1]).allclose(output([0, 1, 1, 1, 1]), atol=1e-2)


@pytest.mark.parametrize(
    ("switches", "language_reads", "visual_reads"),
    [({}, 24, 24), ({"keyframes": "last"}, 3, 24), ({"visual_memory": False}, 24, 1)],
)
def test_switches_decide_how_many_frames_each_planner_reads(switches, language_reads, visual_reads):
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam=switches)
    planning, told = rig.model.mapwam.planning, story(rig)
    frames = told.records.frames.requires_grad_()
    outputs = (
        planning.language(told.records)[0],
        planning.visual.plan_all(told.records, told.labels, told.plans),
    )
    reads = [
        torch.autograd.grad(output[:, 2].square().sum(), frames)[0].any(dim=-1).sum() for output in outputs
    ]
    assert reads == [language_reads, visual_reads]


@torch.no_grad()
def test_a_live_memory_holds_the_real_records_that_training_cuts_also_past_its_capacity():
    episode = labelled_recording(0, (9, 1, 14, 8, 3, 12, 7, 10, 6))
    rig = make_rig([episode], method="mapwam", mapwam={"capacity": 4})
    planning, generator = rig.model.mapwam.planning, torch.Generator()
    frames = torch.from_numpy(planning.frames.read(rig.corpus, np.arange(len(episode))))
    pictures = torch.from_numpy(rig.corpus.frames(np.arange(len(episode)))[:, planning.frames.view])
    memory, sizes = Memory(planning, 0, frames[0], pictures[0]), []
    for finished, segment in enumerate(episode.segments[:-1], start=1):
        label = torch.tensor([planning.segmenter.labels.index(segment.label)])
        memory.pending |= {
            step: frames[step] for step in range(segment.start + 1, segment.stop + 1) if step % 4 == 0
        }
        memory.file(label, segment.start, segment.stop, pictures[segment.stop // 4 * 4])
        memory.next_plan(memory.next_label(), generator)

        told = story(rig, 0, finished)
        expected = first(told.records, int(told.slot) + 1)
        assert told.counted[0, told.slot]
        assert_close(memory.records[:4], expected[:4], atol=0, rtol=0)
        assert_close(memory.records.sights, expected.sights)
        assert_close(memory.visual_keys.keys, planning.visual.remember(expected)[1].keys)
        assert_close(memory.language_keys.values, planning.language(expected)[1].values)
        sizes.append((memory.records.labels.shape[1] - 1, len(memory.pending)))
    assert sizes == [(records, 1) for records in (1, 2, 3, 4, 3, 4, 3, 4)]
    assert story(rig, 0, 5).counted.tolist() == [[False, False, False, True, True]]


def test_labels_are_counted_alone_and_after_the_latest():
    blank, labels = 3, torch.tensor([[3, 0, 1, 2, 0, 1, 0]])
    alone, after_latest = count_labels(labels, blank + 1)[0].unbind(-1)
    assert alone[[0, 3, 6]].tolist() == [[0, 0, 0, 0], [1, 1, 1, 0], [3, 2, 1, 0]]
    assert after_latest[[1, 4, 5, 6]].tolist() == [[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 2, 0, 0]]


def test_training_moves_the_cells_but_not_the_place_that_they_report():
    sight, picture = Sight().train(), torch.zeros(1, 96, 96, 3, dtype=torch.uint8)
    picture[0, 32:48, 56:72, 0] = 255
    sight.shapes.weight.data.fill_(1)
    sight.colours.weight.data.zero_()[:, 0] = 10
    sight.colours.bias.data.fill_(-100)
    places = []
    for seed in range(8):
        torch.manual_seed(seed)
        cells = sight(picture)[0].detach()
        places.append(cells[:, 0] @ cells[:, -2:] / cells[:, 0].sum() * 24)  # In pixels from the centre.
    assert (torch.stack(places) - torch.tensor([40 - 48, 64 - 48])).abs().max() < 3


@pytest.mark.parametrize("degrees", [-60, -20, 0, 35, 80])
def test_an_outline_gives_the_place_and_angle_of_a_bar(degrees):
    outlines, angle = Outlines(24).eval(), np.radians(degrees)
    outlines.out = torch.nn.Identity()
    y, x = np.mgrid[:96, :96] - np.array([30, 60])[:, None, None]
    along, across = y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)
    picture = np.full((1, 96, 96, 3), 70, np.uint8)
    picture[0, (abs(along) < 10) & (abs(across) < 3)] = (30, 60, 250)
    y, x, straight, slanted = (
        outlines(torch.from_numpy(picture), torch.zeros(1, 24)).view(4, 6)[:, 4].tolist()
    )
    assert (48 + 24 * y, 48 + 24 * x) == pytest.approx((30, 60), abs=1.5)
    assert np.degrees(np.arctan2(slanted, straight)) / 2 == pytest.approx(degrees, abs=6)


def test_the_last_slot_is_taught_done_and_padding_is_not_taught(rig):
    planning = rig.model.mapwam.planning
    told = planning.stories(rig.corpus, np.array([0, 2]), np.array([0, 0]))
    assert told.counted.tolist() == [[True] * 4, [True, True, False, False]]
    assert told.labels[told.counted].tolist() == [0, 1, 2, planning.done, 0, planning.done]


def test_jittered_records_never_reach_into_the_segment_that_they_predict(rig, monkeypatch):
    monkeypatch.setattr(rig.model.mapwam.planning.frames, "read", lambda _, rows, *__: rows)
    latest = np.stack(
        [story(rig, 0, 0, np.random.default_rng(seed)).records.frames[0, :, -1] for seed in range(60)]
    )
    assert latest.max(axis=0).tolist() == [0, 12, 28, 36]
    assert len(set(latest[:, 1].tolist())) > 4


def test_only_labels_of_the_task_are_chosen_and_done_only_when_allowed():
    episodes = [labelled_recording(0, (5, 5)), labelled_recording(1, (5, 5, 5), "push the box")]
    planning = make_rig(episodes, method="mapwam").model.mapwam.planning
    logits, tasks = torch.arange(planning.done + 1.0).expand(2, -1), torch.tensor([0, 1])
    assert planning.choose_labels(logits, tasks, may_end=False).tolist() == [1, 2]
    assert planning.choose_labels(logits, tasks, may_end=True).tolist() == [planning.done] * 2


@pytest.mark.parametrize(
    "labels", [["turn +90", "turn -90", "\u2191", "\u2193"], [f"take part {n}" for n in range(4000)]]
)
def test_no_two_labels_are_embedded_alike_nor_any_as_done(labels):
    embedded = Phrases(labels, 8)(torch.arange(len(labels) + 1))
    assert len(embedded.detach().unique(dim=0)) == len(labels) + 1


def test_a_planner_that_knows_the_clean_plan_samples_it(rig, monkeypatch):
    planner, told = rig.model.mapwam.planning.visual, story(rig)
    changes, noise = told.plans - told.records.frames[:, :, -1:], torch.randn_like(told.plans)

    def knowing(records, labels, noisy, time):
        assert_close(noisy, flow.interpolate(changes, noise, time[..., None, None]))
        return changes

    monkeypatch.setattr(planner, "forward", knowing)
    assert_close(planner.plan_all(told.records, told.labels, noise), told.plans)
