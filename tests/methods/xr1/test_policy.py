"""The queries, the warm start and the three stages."""

import json

import numpy as np
import pytest
import torch
from robots import episodes_of, write_robots, write_videos
from small import (
    CHUNK,
    TASKS,
    act,
    arm_episodes,
    interrupted,
    make_rig,
    metrics_of,
    observation_at,
    settings_with,
    train_small,
    unit_noise,
)
from torch import nn

import dejavla
from dejavla import UserError
from dejavla.methods.xr1.borrowing import action_side, overwrite, weights_of
from dejavla.methods.xr1.method import QUERIES
from dejavla.methods.xr1.probes import codes_of
from dejavla.methods.xr1.teaching import CODES
from dejavla.methods.xr1.tokenizer import transitions_at
from dejavla.policy.run import read_tensors
from dejavla.training import TrainSettings
from dejavla.training.demonstrations import make_footage
from dejavla.training.sources import open_mixture


def weights(run, part):
    return {name: each for name, each in read_tensors(run / "model.safetensors")[0].items() if part in name}


def same(ours, theirs):
    return len(ours) > 0 and ours.keys() == theirs.keys() and all(ours[n].equal(theirs[n]) for n in ours)


def logged(run):
    """Each stage's losses, but for the one that goes with each quantising loss."""
    return {
        row["stage"]: {name for name in row["train"] if "loss" in name and "redundancy" not in name}
        for row in metrics_of(run)
    }


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return train_small(data, tmp_path_factory.mktemp("run"), method="xr1", steps=8)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos") / "phone")


@pytest.mark.parametrize("camera", range(2))
def test_the_stored_codes_are_the_motions_and_then_each_cameras(rig, camera):
    rows = np.arange(len(rig.corpus))
    with torch.no_grad():
        codes = codes_of(
            rig.model.xr1.tokenizer, transitions_at(rig.corpus, rows, np.full(len(rows), camera / 2))
        )
    stored = rig.corpus.columns[CODES]
    assert np.array_equal(stored[:, 0], codes["motion"].indices)
    assert np.array_equal(stored[:, 1 + camera], codes["vision"].indices)


def test_the_future_changes_the_targets_and_no_prediction():
    rig, episodes = make_rig(method="xr1"), arm_episodes()
    tokenizer, rows = rig.model.xr1.tokenizer, np.arange(64)
    for _ in range(30):  # Its statistics and rows settle on the data.
        tokenizer.train().figures(transitions_at(rig.corpus, rows, rows / 64), 0.0)
    tokenizer.eval()
    before = rig.sample([2], rig.prepared(episodes))
    episodes[0].pictures["top"][2 + CHUNK] = 255
    after = rig.sample([2], rig.prepared(episodes))
    assert not after.targets["xr1"].indices.equal(before.targets["xr1"].indices)
    assert (
        rig.model.encode(after.inputs)
        .outputs[QUERIES]
        .equal(rig.model.encode(before.inputs).outputs[QUERIES])
    )
    assert rig.model.sample(after.inputs, unit_noise(1, 1)).equal(
        rig.model.sample(before.inputs, unit_noise(1, 1))
    )


def test_the_queries_never_read_the_actions_and_the_actions_read_the_queries(rig):
    sample = rig.sample([1, 25])
    figures, other = rig.figures(sample), rig.figures(sample._replace(chunk=-sample.chunk))
    assert all(figures[name] == other[name] for name in ("loss_motion_codes", "loss_vision_codes"))
    (gradient,) = torch.autograd.grad(figures["loss_action"], rig.model.xr1.predictor.offsets)
    assert gradient.any(dim=1).all()


@pytest.mark.parametrize("sees", [True, False])
def test_the_queries_see_the_state_unless_that_is_switched_off(sees):
    rig = make_rig(method="xr1", xr1={"queries_see_state": sees})
    inputs = rig.sample([1]).inputs
    first, second = (
        rig.model.encode(inputs._replace(state=inputs.state + n)).outputs[QUERIES] for n in (0, 1)
    )
    assert first.equal(second) != sees


def test_an_absent_cameras_pixels_and_codes_change_nothing(rig):
    sample = rig.sample([1, 25])
    sample = sample._replace(
        inputs=sample.inputs._replace(cameras=torch.tensor([[True, False], [True, True]]))
    )

    def spoiled(row):
        images, indices = sample.inputs.images.clone(), sample.targets["xr1"].indices.clone()
        images[row, 1], indices[row, 2] = 9, (indices[row, 2] + 1) % 128
        targets = {"xr1": sample.targets["xr1"]._replace(indices=indices)}
        return rig.figures(sample._replace(inputs=sample.inputs._replace(images=images), targets=targets))

    assert spoiled(0) == rig.figures(sample)
    assert spoiled(1)["loss_vision_codes"] != rig.figures(sample)["loss_vision_codes"]


def test_the_order_of_an_observations_cameras_changes_nothing(rig):
    observation = observation_at(arm_episodes()[0], 3)
    turned = observation | {"images": dict(reversed(observation["images"].items()))}
    assert np.array_equal(*(rig.policy.start("lift the cup").predict(each) for each in (observation, turned)))


def test_a_chunk_from_the_cached_queries_equals_one_that_encodes_at_every_step(rig):
    model, inputs = rig.model, rig.sample([1]).inputs
    point = noise = unit_noise(1, 1)
    for time in (1.0, 0.5):
        point = (
            point - (point - model.denoise(model.encode(inputs), point, torch.full((1, 1), time))) / time / 2
        )
    torch.testing.assert_close(model.sample(inputs, noise), point, atol=1e-5, rtol=0)


@pytest.mark.parametrize("warm", [True, False])
def test_the_warm_start_copies_the_decoder_once_and_shares_no_storage(warm):
    rig = make_rig(method="xr1", xr1={"warm_start": warm})
    method = rig.model.xr1
    expert, decoder = weights_of(action_side(rig.model.backbone)), weights_of(method.tokenizer.motion.decoder)
    method.has_policy.fill_(False)
    for weight in decoder.values():
        weight.data += 1
    method.begin_policy(post_training=False)
    assert same(expert, decoder) == warm
    assert not {each.data_ptr() for each in expert.values()} & {each.data_ptr() for each in decoder.values()}
    expert["action_places"].data += 1
    method.begin_policy(post_training=False)  # As after a resume.
    assert not same(expert, decoder)


def test_a_copy_between_other_shapes_raises():
    with pytest.raises(ValueError, match="weight"):
        overwrite(weights_of(nn.Linear(2, 3)), weights_of(nn.Linear(1, 3)))


@pytest.mark.parametrize("backbone", ["smolvla", "pi05", "small"])
def test_the_branches_start_from_a_pretrained_backbones_tower_and_expert(backbone):
    model = make_rig(method="xr1", backbone=backbone).model
    tokenizer = model.xr1.tokenizer
    assert same(weights_of(tokenizer.vision.tower), weights_of(model.backbone.picture_encoder()))
    assert same(weights_of(tokenizer.motion.decoder), weights_of(action_side(model.backbone)))
    assert all(weight.requires_grad for weight in tokenizer.parameters())


@pytest.mark.parametrize("queries", ["keep", "drop"])
def test_post_training_begins_with_the_pretrained_actions_if_it_keeps_the_queries(queries, tmp_path):
    rig, episode = make_rig(method="xr1", xr1={"stage3_queries": queries}), arm_episodes()[0]
    pretrained = act(rig.policy, episode)
    assert np.array_equal(act(dejavla.load(rig.save(tmp_path / "before"), "cpu"), episode), pretrained)
    rig.model.xr1.begin_policy(post_training=True)
    after = act(rig.policy, episode)
    assert np.array_equal(after, pretrained) == (queries == "keep")
    assert np.array_equal(act(dejavla.load(rig.save(tmp_path / "after"), "cpu"), episode), after)


TOKENIZER = {
    "loss_picture",
    "loss_motion",
    "loss_alignment",
    "loss_vision_quantising",
    "loss_motion_quantising",
}
PRETRAINING = {"loss_action", "loss_motion_codes", "loss_vision_codes"}
STAGES = {"tokenizer": TOKENIZER, "policy": PRETRAINING, "post-training": {"loss_action"}}


@pytest.mark.parametrize(
    ("switch", "changed"),
    [
        ({}, {"policy": PRETRAINING | {"loss_video_codes"}}),
        ({"action_free_video": "tokenizer", "shared_codebook": False, "stage2_data": "target"}, {}),
        ({"action_free_video": "none", "stage3_code_loss": True}, {"post-training": PRETRAINING}),
        ({"code_loss_weight": 0}, {"policy": {"loss_action"}}),
        ({"uvmc": False}, {"tokenizer": None, "policy": {"loss_action"}}),
        (
            {"branches": "motion"},
            {
                "tokenizer": {"loss_motion", "loss_motion_quantising"},
                "policy": {"loss_action", "loss_motion_codes"},
            },
        ),
        (
            {"branches": "vision"},
            {
                "tokenizer": {"loss_picture", "loss_vision_quantising"},
                "policy": {"loss_action", "loss_vision_codes", "loss_video_codes"},
            },
        ),
    ],
)
def test_each_switch_trains_its_own_losses(data, videos, tmp_path, switch, changed):
    run = train_small([data, videos], tmp_path, method="xr1", xr1=switch, steps=2, holdout=0)
    assert logged(run) == {stage: losses for stage, losses in (STAGES | changed).items() if losses}
    assert np.isfinite(act(dejavla.load(run, "cpu"), arm_episodes()[0], steps=1)).all()


def test_the_policys_stages_leave_the_tokenizer_as_its_own_left_it(data, trained, tmp_path):
    # 8 policy updates bring the tokenizer 2.
    alone = train_small(data, tmp_path, method="xr1", train_policy=False, steps=2)
    assert same(weights(alone, "xr1.tokenizer"), weights(trained, "xr1.tokenizer"))
    with pytest.raises(UserError, match="as --from"):
        dejavla.load(alone)


@pytest.mark.parametrize("stop", [("tokenizer", 0), ("policy", 2)])
def test_a_resumed_run_ends_as_an_unbroken_one(data, trained, tmp_path, stop):
    with interrupted(*stop):
        train_small(data, tmp_path, method="xr1", steps=8)
    resumed = train_small(data, tmp_path, method="xr1", steps=8, resume=True)
    assert same(weights(resumed, ""), weights(trained, ""))


def test_from_a_finished_run_the_tokenizer_is_reused_and_the_expert_is_not_overwritten(
    data, trained, tmp_path
):
    run = train_small(data, tmp_path, method="xr1", start_from=str(trained), learning_rate=1e-12)
    assert list(logged(run)) == ["policy", "post-training"]
    assert same(weights(run, "xr1.tokenizer"), weights(trained, "xr1.tokenizer"))
    torch.testing.assert_close(weights(run, "backbone.expert"), weights(trained, "backbone.expert"))


def test_on_a_new_robot_the_tokenizer_trains_on_and_is_never_used_with_other_statistics(trained, tmp_path):
    _, cart, _ = write_robots(tmp_path)
    given = {"method": "xr1", "start_from": str(trained), "learning_rate": 1e-12}
    run = train_small(cart, tmp_path / "run", **given)
    assert logged(run) == STAGES
    for part in ("tokenizer.vision.tower", "backbone.eyes.0", "predictor.queries"):
        torch.testing.assert_close(weights(run, part), weights(trained, part))
    assert act(dejavla.load(run, "cpu"), episodes_of("cart")[0]).shape == (10, 2)
    with pytest.raises(UserError, match="this data's statistics"):
        train_small(cart, tmp_path / "stale", **given, xr1={"tokenizer_share": 0})
    paper = train_small(cart, tmp_path / "paper", **given, xr1={"tokenizer_share": 0}, post_share=1)
    assert logged(paper) == {"post-training": {"loss_action"}}


def test_a_tokenizer_from_video_alone_starts_a_robots_run(data, videos, tmp_path):
    first = dejavla.train(
        videos, tmp_path / "video", device="cpu", **settings_with(method="xr1", train_policy=False, steps=2)
    )
    assert logged(first) == {"tokenizer": {"loss_picture", "loss_vision_quantising"}}
    run = train_small(data, tmp_path / "run", method="xr1", start_from=str(first), learning_rate=1e-12)
    assert logged(run) == STAGES
    torch.testing.assert_close(weights(run, "vision.tower"), weights(first, "vision.tower"))


def test_the_report_shows_code_use_and_futures_from_predicted_zeroed_and_random_codes(data, tmp_path):
    run = dejavla.train(data, tmp_path, device="cpu", **settings_with(method="xr1", steps=2))
    use, futures = json.loads((run / "exhibits.json").read_text())
    assert [column.split(":")[0] for column in use["columns"]] == ["vision", "motion"]
    assert {f"from {kind} codes" for kind in ("predicted", "zeroed", "random")} <= futures["rows"].keys()
    assert futures["title"] in (run / "report.html").read_text()


def test_a_video_of_a_known_task_teaches_the_queries_of_the_camera_that_its_folder_names(data, tmp_path):
    videos = write_videos(tmp_path / "wrist", captions=(TASKS[1], "dance"))
    settings = TrainSettings.parse(settings_with(method="xr1", weights=(1, 1)))
    rig = make_rig(method="xr1")
    rig.corpus.footage = make_footage(open_mixture([data, videos], settings), rig.corpus.layout)
    with torch.no_grad():
        rig.model.xr1.prepare(rig.corpus)
    sample = rig.sample(range(8))
    lesson = sample.targets["xr1"].lesson
    assert lesson.inputs.text.equal(rig.model.backbone.tokenize([TASKS[1]] * 4))
    is_plain = (lesson.inputs.images == lesson.inputs.images[:, :, :1, :1]).flatten(2).all(dim=2)
    assert is_plain.tolist() == [[False, True]] * 4
    assert not rig.corpus.footage.fixed.any()
    outputs = {
        name: torch.randn(size, 1, 6, 16, requires_grad=True)
        for name, size in ((QUERIES, 8), ("codes of video", 4))
    }
    rig.model.xr1.figures(sample, None, outputs, 0.0)["loss_video_codes"].backward()
    assert outputs["codes of video"].grad.any(dim=3).all(dim=0).tolist() == [[False] * 4 + [True] * 2]
