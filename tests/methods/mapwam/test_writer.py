"""The language planner as a pretrained VLM, here a shrunken random one."""

import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from shrunken import write_language_model
from small import (
    SIZE,
    TASKS,
    act,
    arm_recording,
    labelled_episodes,
    labelled_recording,
    make_rig,
    observation_at,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla.errors import UserError
from dejavla.methods.mapwam.writer import DONE, Notebook, Writer
from dejavla.policy.run import read_tensors
from dejavla.schema import Segment


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return str(write_language_model(tmp_path_factory.mktemp("vlm")))


def rig_with(vlm, episodes, **settings):
    return make_rig(episodes, method="mapwam", backbone="smolvla", mapwam={"writer": vlm, **settings})


def test_it_learns_to_write_the_step_that_an_earlier_keyframe_decides(vlm):
    """Only the first picture tells the episodes apart, and the second step depends on it."""
    episodes = []
    for number, word in enumerate(("up", "go")):
        episode = arm_recording(number, 16)
        pictures = np.full((16, SIZE, SIZE, 3), 128, np.uint8)
        pictures[0] = 255 * np.eye(3, dtype=np.uint8)[number]
        segments = Segment(0, 8, "a"), Segment(8, 16, word)
        episodes.append(
            replace(episode, pictures=dict.fromkeys(episode.cameras, pictures), segments=segments)
        )
    rig = rig_with(vlm, episodes, writer_rank=8)
    planning = rig.model.mapwam.planning
    writer = planning.writer
    page = writer.page(rig.corpus, planning.segmenter.segments(rig.corpus), 0, np.array([0, 2]), None)
    tuned = {name: weight for name, weight in writer.named_parameters() if weight.requires_grad}
    assert all("lora_" in name for name in tuned)
    optimizer = torch.optim.Adam(tuned.values(), 1e-2)
    for _ in range(300):
        figures = writer.figures(page)
        if figures["writer_accuracy"] == 1:
            break
        figures["loss_writer"].backward()
        optimizer.step()
        optimizer.zero_grad()

    for episode in episodes:
        notebook, written = Notebook(writer, torch.from_numpy(episode.frame("top", 0))), []
        for _ in range(3):
            written.append(notebook.next_step(0))
            notebook.file(written[-1], torch.from_numpy(episode.frame("top", 8)), 0)
        assert written == ["a", episode.segments[1].label, DONE]


def test_training_reads_what_a_live_episode_holds_after_it_has_forgotten(vlm):
    episode = labelled_recording(0, [4] * 6 + [5])
    rig = rig_with(vlm, [episode], capacity=4)
    planning = rig.model.mapwam.planning
    writer = planning.writer
    page = writer.page(rig.corpus, planning.segmenter.segments(rig.corpus), 0, np.array([5]), None)
    assert np.array_equal(page.keyframes, episode.pictures["top"][[0, 12, 16, 20, 24]])
    taught = writer._tokenizer.decode(page.targets[page.targets >= 0].tolist())
    assert taught == "".join(f" {segment.label}\n" for segment in episode.segments[5:])


@pytest.mark.parametrize(
    ("written", "doing"), [("press it down firmly", "press it down firmly"), (DONE, None), ("", None)]
)
def test_its_own_words_reach_the_prompt_and_it_cannot_end_before_it_begins(vlm, written, doing):
    rig = rig_with(vlm, labelled_episodes())
    backbone = rig.model.backbone
    with (
        mock.patch.object(Writer, "write", return_value=written),
        mock.patch.object(backbone, "prompt", wraps=backbone.prompt) as prompt,
    ):
        controller = rig.policy.start(TASKS[0])
        controller.step(observation_at(labelled_episodes()[0], 0))
    assert controller.trace["doing"] in ([doing] if doing else rig.corpus.layout.labels)
    assert prompt.call_args.args[0] == [f"{TASKS[0]}. Now: {controller.trace['doing']}"]


def test_a_run_holds_the_tuned_writer_and_needs_its_source_no_more(vlm, tmp_path):
    source, data = (
        shutil.copytree(vlm, tmp_path / "vlm"),
        write_arm_dataset(tmp_path / "data", labelled_episodes()),
    )
    run = train_small(
        data, tmp_path / "run", method="mapwam", backbone="smolvla", lora=2, mapwam={"writer": str(source)}
    )
    before = read_tensors(source / "model.safetensors")[0]["model.text_model.layers.0.mlp.up_proj.weight"]
    shutil.rmtree(source)
    policy = dejavla.load(run, "cpu")
    after = policy.model.mapwam.planning.writer.language.layers[0].mlp.up_proj.weight
    assert 0 < (after - before).abs().max() < 0.01
    assert np.isfinite(act(policy, labelled_episodes()[0], 2)).all()


def test_a_model_of_another_kind_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="its type is gpt2"):
        rig_with(str(tmp_path), labelled_episodes())
