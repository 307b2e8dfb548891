"""What the tokenizer is shown, and what it learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from small import ARM, CHUNK, SIZE, TASKS, arm_recording, corpus_of, make_rig, total_loss

from dejavla.methods.footage import Footage
from dejavla.methods.xr1.probes import codes_of, probe
from dejavla.methods.xr1.tokenizer import draw_transitions, transitions_at
from dejavla.methods.xr1.vision import moving, picture_error, shift_together
from dejavla.schema import Recording


def batch_of(rig, rows=range(0, 40, 5)):
    return transitions_at(rig.corpus, np.array(rows), np.linspace(0, 0.99, len(rows)))


def has_gradient(module):
    return any(weight.grad is not None and weight.grad.any() for weight in module.parameters())


def test_a_pair_and_its_chunk_cover_the_same_steps_of_one_episode_and_then_hold_still():
    def counting(first):
        steps = first + np.arange(12, dtype=np.float32)
        pictures = np.broadcast_to(steps.astype(np.uint8)[:, None, None, None], (12, SIZE, SIZE, 3))
        episode = arm_recording(first, 12)
        return replace(
            episode, actions=steps[:, None].repeat(4, 1), pictures={"top": pictures, "wrist": pictures + 100}
        )

    corpus = corpus_of([counting(0), counting(50)])
    batch = transitions_at(corpus, np.array([1, 9, 14]), np.array([0, 0, 0.9]))
    assert batch.pairs[:, :, 0, 0, 0].tolist() == [[1, 1 + CHUNK], [9, 11], [152, 152 + CHUNK]]
    assert batch.fixed.tolist() == [True, True, False]
    chunks = corpus.scaling.chunk.undo(batch.motions.chunk.numpy())
    assert chunks[0, :, 1] == pytest.approx(range(1, 1 + CHUNK), abs=1e-4)
    assert chunks[1, :, 1] == pytest.approx([9, 10, 11, 0, 0, 0, 0, 0], abs=1e-4)  # A delta stops,
    assert chunks[1, :, 3] == pytest.approx([9, 10, 11, 11, 11, 11, 11, 11], abs=1e-4)  # and a gripper stays.
    assert batch.motions.valid[1].tolist() == [True] * 3 + [False] * 5


@pytest.mark.parametrize("align", ["channels", "posterior"])
def test_the_alignment_alone_reaches_both_encoders_and_not_the_codebook(align):
    rig = make_rig(method="xr1", xr1={"align": align})
    tokenizer = rig.model.xr1.tokenizer
    tokenizer.figures(batch_of(rig), 1.0)["loss_alignment"].backward()
    assert has_gradient(tokenizer.vision.tower)
    assert has_gradient(tokenizer.motion.convolutions)
    assert not has_gradient(tokenizer.books)


def test_video_alone_is_finite_and_gives_the_motion_branch_no_gradient():
    rig = make_rig(method="xr1")
    tokenizer = rig.model.xr1.tokenizer.train()
    loss = total_loss(tokenizer.figures(batch_of(rig)._replace(motions=None), 1.0))
    loss.backward()
    assert loss.isfinite()
    assert has_gradient(tokenizer.vision)
    assert not has_gradient(tokenizer.motion)


@pytest.mark.parametrize(("changes", "filmed"), [({}, 2), ({"action_free_video": "none"}, 0)])
def test_video_takes_its_share_of_a_batch_and_brings_no_placeholder_actions(changes, filmed):
    rig = make_rig(method="xr1", xr1=changes)
    rig.corpus.footage = Footage(
        lambda rows: np.full((*rows.shape, SIZE, SIZE, 3), 7, np.uint8),
        lengths=[30],
        gaps=[4],
        captions=[""],
        weights=[1],
        share=0.25,
        views=[0],
        fixed=[True],
    )
    batch = draw_transitions(rig.corpus, rig.settings.xr1, np.random.default_rng(0))
    assert (batch.pairs == 7).flatten(1).all(dim=1).tolist() == [False] * (8 - filmed) + [True] * filmed
    assert len(batch.motions.chunk) == 8 - filmed


def test_a_fraction_of_the_corpus_is_that_share_of_its_episodes(rig):
    settings = rig.settings.xr1.model_copy(update={"stage1_fraction": 0.5, "tokenizer_batch": 300})
    drawn = draw_transitions(rig.corpus, settings, np.random.default_rng(0)).motions.state.numpy()
    states = rig.corpus.folded_states(np.arange(len(rig.corpus)))
    assert set(rig.corpus.episode[np.isin(states[:, 0], drawn[:, 0])].tolist()) == {0, 2, 4}


def test_both_pictures_are_shifted_alike_so_a_still_scene_has_no_moving_pixels():
    still = torch.randint(256, (16, 1, 32, 32, 3), dtype=torch.uint8).repeat(1, 2, 1, 1, 1)
    shifted = shift_together(still, 0.1)
    assert not shifted.equal(still)
    now, later = (shifted / 255).unbind(1)
    assert not moving(now, later).any()
    assert (
        picture_error(now, later, moving(now, later), torch.ones(16, dtype=torch.bool)).tolist() == [0] * 16
    )


def test_a_fixed_camera_weighs_the_fifth_that_moves_most_and_one_on_the_arm_weighs_all_alike():
    now, later = torch.zeros(2, 20, 20, 3), torch.rand(2, 20, 20, 3)
    moved = moving(now, later)
    assert moved.float().mean().item() == pytest.approx(0.2)
    # An error of 0.25 is 0.5 from -1 to 1. The moving part is summed over three colours.
    errors = picture_error(later + 0.25, later, moved, torch.tensor([True, False]))
    assert errors.tolist() == pytest.approx([0.9 * 3 * 0.25 + 0.1 * 0.25, 0.25])


def test_a_motion_code_depends_on_no_action_after_its_own_four(rig):
    motions, branch = batch_of(rig).motions, rig.model.xr1.tokenizer.motion
    changed = motions.chunk.clone()
    changed[:, 4:] += 1
    before, after = branch.encode(motions), branch.encode(motions._replace(chunk=changed))
    torch.testing.assert_close(before[:, 0], after[:, 0])
    assert not torch.allclose(before[:, 1], after[:, 1])


def sliding(direction):
    """A square leaves the centre. Nothing in the first picture or state tells which way."""
    step = np.array([np.cos(direction * np.pi / 4), np.sin(direction * np.pi / 4)])
    pictures = np.zeros((CHUNK + 1, SIZE, SIZE, 3), np.uint8)
    for time, picture in enumerate(pictures):
        x, y = np.round(12 + 1.3 * time * step).astype(int)
        picture[y : y + 8, x : x + 8] = 255
    return Recording(
        index=direction,
        instruction=TASKS[0],
        states=np.zeros((CHUNK + 1, 3), np.float32),
        actions=np.tile(np.float32([0, *step, 0]), (CHUNK + 1, 1)),
        pictures=dict.fromkeys(ARM.cameras, pictures),
    )


def test_codes_come_to_tell_eight_motions_apart_and_both_decoders_need_them():
    rig = make_rig([sliding(n) for n in range(8)], method="xr1", xr1={"shift": 0, "codebook_size": 32})
    tokenizer, batch = (
        rig.model.xr1.tokenizer.train(),
        transitions_at(rig.corpus, rig.corpus.starts, np.zeros(8)),
    )
    optimizer = torch.optim.Adam(tokenizer.parameters(), 5e-3, fused=True)
    for update in range(150):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / 150)
        total_loss(tokenizer.figures(batch, update / 150)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        figures, codes = probe(tokenizer.eval(), batch), codes_of(tokenizer, batch)
    assert [len(each.indices.unique(dim=0)) for each in codes.values()] == [8, 8]
    assert figures["picture_error_own"] < 0.5 * figures["picture_error_copied"]
    for what in ("picture", "motion"):
        spoiled = min(figures[f"{what}_error_zeroed"], figures[f"{what}_error_random"])
        assert figures[f"{what}_error_own"] < 0.5 * spoiled
    assert figures["retrieval"] > 0.5
