"""Several robots, and video, in one run."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robots import CART, ROBOTS, episodes_of, write_robots, write_videos
from small import (
    CHUNK,
    TASKS,
    act,
    metrics_of,
    observation_at,
    settings_with,
    train_small,
    wake,
    write_arm_dataset,
)

import dejavla
from dejavla import UserError
from dejavla.backbones.fleet import assign_views, is_on_the_arm
from dejavla.backbones.scaling import Scaling
from dejavla.methods import METHODS
from dejavla.policy.model import Model
from dejavla.training import TrainSettings
from dejavla.training.corpora import configure, make_corpora
from dejavla.training.demonstrations import make_footage
from dejavla.training.samples import Sampler, rows_of_update
from dejavla.training.sources import open_mixture

ALL = ",".join(METHODS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_robots(tmp_path_factory.mktemp("robots"))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos") / "phone")


@pytest.fixture(scope="module")
def run(folders, videos, tmp_path_factory):
    """Every method at once, with the scores and the report."""
    out = tmp_path_factory.mktemp("run")
    return dejavla.train([*folders, videos], out, device="cpu", **settings_with(method=ALL, steps=2))


def laid_out(data, **changes):
    settings = TrainSettings.parse(settings_with(**{"method": "flow", "holdout": 0} | changes))
    mixture = open_mixture(data, settings)
    config = configure(mixture, settings)
    return mixture, config, make_corpora(config, mixture, None, settings, None)[0]


@pytest.mark.parametrize("name", ROBOTS)
def test_each_robot_gets_actions_of_its_own_width_and_units(run, name):
    policy, episodes = dejavla.load(run, "cpu", robot=name), episodes_of(name)
    assert (policy.robots, policy.robot) == (tuple(ROBOTS), ROBOTS[name])
    actions, shown = act(policy, episodes[0]), np.concatenate([each.actions for each in episodes])
    assert actions.shape == (10, ROBOTS[name].action_dim)
    assert (abs(actions - shown.mean(axis=0)) < np.ptp(shown, axis=0)).all()
    controller = dejavla.load(run, "cpu").start(episodes[0].instruction, robot=name)
    assert np.array_equal(controller.step(observation_at(episodes[0], 0)), actions[0])


def test_a_missing_or_unknown_name_gets_the_known_ones(run):
    policy = dejavla.load(run, "cpu")
    for ask in (
        lambda: policy.start(TASKS[0]),
        lambda: policy.cameras,
        lambda: policy.start("go", robot="crab"),
    ):
        with pytest.raises(UserError, match="arm, cart, hand"):
            ask()


def test_one_robot_needs_no_name_and_refuses_a_wrong_one(folders, tmp_path):
    policy = dejavla.load(train_small(folders[1], tmp_path, method="flow", steps=1), "cpu")
    episode = episodes_of("cart")[0]
    assert np.array_equal(act(policy, episode), act(policy.for_robot("cart"), episode))
    with pytest.raises(UserError, match=r"no robot 'arm'\. Choose from: cart"):
        policy.start(TASKS[0], robot="arm")


def test_training_and_evaluation_score_each_robot_on_its_own_held_out_episodes(run, folders, tmp_path):
    saved = [json.loads(path.read_text()) for path in sorted(run.glob("evaluations/held-out*.json"))]
    assert [each["robot"] for each in saved] == list(ROBOTS)
    again = dejavla.evaluate(run, data=folders[1], device="cpu")
    assert (again["robot"], again["episodes"], again["mse"]) == ("cart", 1, pytest.approx(saved[1]["mse"]))
    assert all(f"Robot: {name}" in (run / "report.html").read_text() for name in ROBOTS)
    renamed = replace(CART, state_names=("u", "v"))
    stranger = write_arm_dataset(tmp_path / "stranger", episodes_of("cart"), renamed)
    with pytest.raises(UserError, match="None of the run's robots"):
        dejavla.evaluate(run, data=stranger, device="cpu")
    assert dejavla.evaluate(run, data=stranger, device="cpu", robot="cart")["mse"] == again["mse"]


def test_each_robots_statistics_are_those_that_it_would_have_alone(folders):
    _, _, corpus = laid_out(folders)
    fleet = corpus.layout.fleet
    for number, (name, robot) in enumerate(ROBOTS.items()):
        episodes = episodes_of(name)
        alone = Scaling.fit(robot, [e.states for e in episodes], [e.actions for e in episodes], CHUNK)
        assert corpus.scaling.part(fleet.states[number], fleet.actions[number]).to_json() == alone.to_json()


@pytest.mark.parametrize("number", range(3))
def test_the_controller_shows_the_model_what_training_does(run, folders, number):
    policy = dejavla.load(run, "cpu")
    config = policy.config
    settings = TrainSettings.of_run(config)
    corpus = make_corpora(config, open_mixture(folders, settings), policy.scaling, settings, None)[0]
    with torch.no_grad():
        for method in policy.model.methods:
            method.prepare(corpus)
    first = int(np.argmax(corpus.robots == number))
    episode, asked = corpus.episodes[first], []

    def pool(policy, query):
        asked.append(query.inputs)
        return policy.sample_together([query])[0]

    controller = replace(policy, pool=pool).start(episode.instruction, robot=policy.robots[number])
    for step in range(5):
        observation = observation_at(episode, step, step=step, executed=episode.actions[:step][-1:])
        (controller.predict if step == 4 else controller.observe)(observation)
    trained = Sampler(policy.model).sample(corpus, corpus.starts[[first]] + 4).inputs
    for part in ("images", "state", "cameras", "robots"):
        torch.testing.assert_close(getattr(asked[0], part), getattr(trained, part))
    torch.testing.assert_close(asked[0].recalled["unimpa"].past, trained.recalled["unimpa"].past)


def test_what_a_robot_lacks_changes_no_loss_and_no_action(folders):
    _, config, corpus = laid_out(folders)
    model = Model(config.policy, config.layout).eval()
    wake(model)
    sample = Sampler(model).sample(corpus, np.flatnonzero(corpus.robots_at(np.arange(len(corpus))) == 1)[:4])
    own = corpus.layout.fleet.actions[1]

    def loss(sample):
        torch.manual_seed(0)
        return model.figures(sample, 2, 0.0)["loss_action"]

    images, chunk = sample.inputs.images.clone(), torch.randn_like(sample.chunk)
    images[:, 1], chunk[..., own] = 200, sample.chunk[..., own]
    assert loss(sample._replace(inputs=sample.inputs._replace(images=images), chunk=chunk)) == loss(sample)
    assert loss(sample._replace(chunk=sample.chunk + 1)) != loss(sample)
    noise = torch.randn(4, 1, CHUNK, 6)
    other = torch.cat([noise[..., :2], torch.randn(4, 1, CHUNK, 4)], dim=-1)
    assert model.sample(sample.inputs, noise)[..., :2].equal(model.sample(sample.inputs, other)[..., :2])


def test_a_narrow_robots_loss_is_the_mean_over_its_own_actions(folders):
    _, config, corpus = laid_out(folders)
    model = Model(config.policy, config.layout)  # Untrained, it predicts zeros.
    sample = Sampler(model).sample(corpus, corpus.starts[corpus.robots == 1])
    expected = sample.chunk[..., corpus.layout.fleet.actions[1]].square().mean()
    assert model.figures(sample, 2, 0.0)["loss_action"].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("weights", [(), (1, 6, 3)])
def test_rows_are_drawn_by_the_weights_or_else_by_the_root_of_the_frames(folders, weights):
    _, _, corpus = laid_out(folders, weights=weights)
    expected = np.array(weights or np.sqrt(np.bincount(corpus.robots, corpus.lengths)))
    rows = rows_of_update(corpus, 0, 20_000, 0)
    assert np.bincount(corpus.robots_at(rows)) / len(rows) == pytest.approx(
        expected / expected.sum(), abs=0.02
    )
    assert set(rows.tolist()) == set(corpus.drawable.tolist())


@pytest.mark.parametrize("method", ["flow", "mapwam"])
def test_post_training_draws_only_from_the_target(folders, tmp_path, monkeypatch, method):
    drawn, split = [], Sampler.split
    monkeypatch.setattr(
        Sampler,
        "split",
        lambda *given: drawn.append(set(given[1].robots_at(given[2]).tolist())) or split(*given),
    )
    train_small(folders, tmp_path, method=method, target=("cart",), post_share=0.4, steps=5, holdout=0)
    last = {row["stage"]: row["update"] for row in metrics_of(tmp_path)}
    assert (last["policy"], last["post-training"]) == (3, 2)
    assert set().union(*drawn[:3]) == {0, 1, 2}
    assert drawn[-2:] == [{1}, {1}]


def test_alike_datasets_are_one_robot_unless_they_are_named_apart(folders, tmp_path):
    more = write_arm_dataset(tmp_path / "cart", episodes_of("cart")[:2], CART)
    faster = write_arm_dataset(tmp_path / "fast" / "cart", episodes_of("cart"), replace(CART, fps=60))
    assert [each.name for each in laid_out([folders[1], faster, more])[1].robots] == ["cart", "cart-2"]
    assert [each.name for each in laid_out([folders[1], more], robots=("a", "b"))[1].robots] == ["a", "b"]


def test_cameras_and_kinds_are_chosen_for_each_robot(folders):
    kinds = {"hand/0": "velocity", "dy": "velocity"}
    arm, cart, hand = laid_out(folders, cameras=("top", "front", "side"), action_kinds=kinds)[1].robots
    assert [each.robot.cameras for each in (arm, cart, hand)] == [("top",), ("front",), ("side",)]
    assert (arm.robot.actions[1].kind, hand.robot.actions[0].kind) == ("velocity", "velocity")
    assert cart.robot == CART


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": (1, 2)}, "one for each DATA: 3"),
        ({"robots": ("a",)}, "one for each DATA with actions: 3"),
        ({"target": ("crab",)}, "arm, cart, hand"),
        ({"cameras": ("top", "side")}, "cart has no camera"),
        ({"action_kinds": {"0": "delta"}}, "Say whose it is"),
    ],
)
def test_settings_that_do_not_fit_the_robots_are_refused(folders, changes, message):
    with pytest.raises(UserError, match=message):
        laid_out(folders, **changes)


NAMES = st.lists(st.sampled_from(["top", "side", "front", "wrist", "hand"]), min_size=1, unique=True)


@given(NAMES, NAMES)
def test_cameras_get_distinct_slots_and_never_leave_the_main_one_empty(first, second):
    cameras, slots = sorted([first, second], key=len)
    views = assign_views(cameras, slots)
    assert len(set(views)) == len(cameras)
    assert slots.index(min(slots, key=is_on_the_arm)) in views
    assert assign_views(slots, slots) == list(range(len(slots)))


def test_a_camera_on_the_arm_takes_the_slot_of_another():
    assert assign_views(["hand", "side"], ["top", "front", "wrist"]) == [2, 0]


def test_a_pair_of_a_videos_frames_spans_the_time_of_a_chunk(folders, videos):
    mixture, config, _ = laid_out([folders[0], videos], weights=(3, 1))
    footage = make_footage(mixture, config.layout)
    rows = footage.starts[1] + np.array([0, 3, 20])
    # 8 steps at 10 Hz are 16 frames at 20, and the video ends with frame 24.
    assert footage.frames(footage.later(rows))[:, 0, 0, 0].tolist() == [8 * 16, 8 * 19, 8 * 24]
    assert footage.share == 0.25


def test_video_changes_nothing_for_a_method_that_cannot_use_it(folders, videos, tmp_path, capsys):
    both = train_small([videos, folders[0]], tmp_path / "both", method="flow")
    assert "The video is left out" in capsys.readouterr().err
    alone = train_small(folders[0], tmp_path / "alone", method="flow")
    assert (both / "model.safetensors").read_bytes() == (alone / "model.safetensors").read_bytes()


def test_video_alone_cannot_train_a_policy(videos, tmp_path):
    with pytest.raises(UserError, match="can train a tokenizer, but not a policy"):
        train_small(videos, tmp_path, method="xr1")


def test_an_unreadable_video_is_named_before_the_run_exists(folders, tmp_path):
    broken = write_videos(tmp_path / "videos") / "broken.mp4"
    broken.write_bytes(b"not a video")
    with pytest.raises(UserError, match=r"broken\.mp4"):
        train_small([folders[0], broken.parent], tmp_path / "run", method="xr1")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("backbone", ["smolvla", "pi05"])
def test_a_pretrained_backbone_serves_several_robots_and_video(folders, videos, tmp_path, backbone):
    run = train_small([*folders, videos], tmp_path, method="xr1", backbone=backbone, steps=1)
    policy = dejavla.load(run, "cpu")
    for name, robot in ROBOTS.items():
        assert act(policy.for_robot(name), episodes_of(name)[0], steps=1).shape == (1, robot.action_dim)
