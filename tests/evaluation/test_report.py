"""The report of runs whose files are written by hand."""

import base64
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from dejavla import UserError, report
from dejavla.evaluation.exhibits import save_exhibits
from dejavla.evaluation.html import films
from dejavla.files import png_address, write_json
from dejavla.policy.run import Run, RunConfig
from dejavla.policy.settings import PolicySettings
from dejavla.schema import ActionDimension, Gallery, Robot, Timeline

HOSTILE = """</script><marquee x='"'>$\\frac{$ {{ 7*7 }} &amp;"""


class Page(HTMLParser):
    """The report as a browser reads it: elements with their attributes, and the visible text."""

    def __init__(self, run):
        super().__init__()
        self.elements, self._pieces = [], []
        self.source = report(run.path).read_text()
        self.feed(self.source)
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem is None:
            self._pieces.append(data)

    def values(self, attribute, tag=None):
        return [each[attribute] for name, each in self.elements if attribute in each and tag in (None, name)]

    @property
    def videos(self):
        return [base64.b64decode(source.split(",")[1]).decode() for source in self.values("src", "video")]


def make_run(path, word="lift", instructions=None):
    robot = Robot(
        cameras=(word,), state_names=(word,), actions=(ActionDimension(word, "absolute", 0),), fps=10
    )
    config = RunConfig(
        recorded_size=32,
        policy=PolicySettings(method="flow"),
        training={"learning_rate": 0.00012345, "action_kinds": {word: "absolute"}},
        robot=robot,
        instructions=instructions or (word,),
        data=(word,),
        trained=("a", "b"),
        held_out=("c",),
    )
    run = Run(path)
    run.evaluations.mkdir(parents=True)
    write_json(run.config_file, config.to_json())
    return run


def add_success(run, name="env", word="lift", filmed=(("lift", True),), episodes=8):
    """Each video's file holds its own name."""
    trace = [{"step": 0, "similarity": 0.912345, word: word}, {"step": 8, "similarity": 0.5, "late": True}]
    rollouts = []
    for episode, (task, success) in enumerate(filmed):
        video = f"{name}.{episode}.mp4"
        (run.evaluations / video).write_text(video)
        rollouts.append(
            {"task": task, "episode": episode, "success": success, "steps": 12, "instruction": word}
            | {"video": video, "seconds_per_step": 0.025, "trace": trace}
        )
    rate = {"success": 0.75, "interval": [0.409, 0.929], "episodes": episodes, "errors": 3}
    crashed = {"success": None, "interval": None, "episodes": 0, "errors": 3, "failures": {}}
    tasks = {word: rate | {"errors": 0, "failures": {word: 2}}, "broken": crashed}
    record = {"kind": "env", "date": "2030-01-01", "suite": word, "seed": 0, "mujoco": "3", "execute": None}
    record |= {"options": {word: word}, "tasks": tasks, "rollouts": rollouts}
    write_json(run.evaluations / f"{name}.json", record | rate)


def add_error(run, word="lift", baseline=0.4):
    record = {"kind": "data", "date": "2030-01-01", "data": word, "seed": 0, "mse": 0.1, "episodes": 5}
    record |= {"baseline": "last_action", "baseline_mse": baseline, "moments": 9, "horizon": 16, "samples": 4}
    record |= {"baselines": {"mean_action": 2.0, "last_action": baseline}}
    record |= {"controls": {"pictures_shuffled": 0.3, "history_withheld": 0.2}}
    write_json(run.evaluations / "data.json", record)


def add_training(run, word="lift"):
    common = {"seconds": 30.0, "learning_rate": 0.001}
    logs = [
        {"stage": word, "update": 7, "train": {word: 3.0}},
        {"stage": "policy", "update": 1, "train": {"gate_rate": 0.5, "loss_action": 1.0}},
        {"stage": "policy", "update": 2, "train": {"gate_rate": 0.4, "loss_action": 0.25}}
        | {"held_out": {"loss_action": 0.375, "gate_rate": float("nan")}},
    ]
    run.metrics.write_text("".join(json.dumps(common | row) + "\n" for row in logs))


def add_exhibits(run, word="lift"):
    pictures = [np.zeros((4, 4, 3), np.uint8)] * 2
    gallery = Gallery(
        title=word, caption=word, rows={word: pictures, "true": pictures}, columns=[word, "later"]
    )
    events = {word: [False, True, True, False]}
    save_exhibits(
        run, [gallery, Timeline(title=word, caption=word, curves={word: [0, 1, 2, 1]}, events=events)]
    )


def full_run(path, word="lift"):
    run = make_run(path, word)
    add_success(run, word=word, filmed=[(word, True)])
    for add in (add_error, add_training, add_exhibits):
        add(run, word)
    run.weights.touch()
    return run


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return Page(full_run(tmp_path_factory.mktemp("report") / "run"))


def test_success_comes_first_with_intervals_counts_crashes_and_reasons(page):
    assert "75.0% 95% interval 40.9% to 92.9% 8 episodes of 2 tasks, 3 more crashed" in page.text[:400]
    assert "lift 75.0% 40.9% to 92.9% 8 lift 2 broken n/a n/a 0 3" in page.text


def test_the_error_stands_beside_controls_and_trivial_predictors(page):
    assert (
        "Policy 0.1 0.25x Policy, pictures shuffled 0.3 0.75x Policy, history withheld 0.2 0.50x "
        "Trivial: last action 0.4 1.00x Trivial: mean action 2 5.00x"
    ) in page.text


def test_a_video_carries_each_key_of_its_trace(page):
    assert page.videos == ["env.0.mp4"]
    assert page.values("data-noted") == ["[0, 8]"]
    texts = list(map(json.loads, page.values("data-texts")))
    assert texts == [["0.9123", "0.5"], ["lift", "none"], ["none", "yes"]]


def test_pictures_in_a_trace_are_shown_as_pictures_from_their_step_on(tmp_path):
    run = make_run(tmp_path)
    add_success(run)
    first, second = (png_address(np.full((2, 16, 3), shade, np.uint8)) for shade in (0, 255))
    record = json.loads((run.evaluations / "env.json").read_text())
    record["rollouts"][0]["trace"] = [{"step": 0, "plan": first}, {"step": 4}, {"step": 8, "plan": second}]
    write_json(run.evaluations / "env.json", record)
    page = Page(run)
    assert page.values("src", "img") == [first, second]
    assert page.values("data-from") == ["0", "8"]
    assert not page.values("data-texts")


def test_each_stage_has_its_curves_with_losses_first(page):
    assert "Stage 1: lift 7 updates" in page.text
    assert re.search(r"Stage 2: policy 2 updates in 0 s loss action 0.25 0.375 .* gate rate 0.4 ", page.text)
    assert not any("nan" in path for path in page.values("d"))


def test_exhibits_and_settings_are_shown(page):
    assert len(page.values("src", "img")) == 4
    assert "lift 2 of 4 steps" in page.text
    assert "left: 25.0%; width: 50.0%" in page.values("style")
    for setting in ("lift absolute, followed by lift", "--tiny.layers 3", "--learning-rate 0.00012345"):
        assert setting in page.text


def test_the_page_needs_nothing_else(page):
    assert all(source.startswith("data:") for source in page.values("src"))
    anchors = {f"#{name}" for name in page.values("id")}
    assert set(page.values("href")) <= anchors | {"data:,"}
    assert "url(" not in page.source


def test_markup_in_any_text_changes_nothing_but_the_text(page, tmp_path):
    hostile = Page(full_run(tmp_path / "run", HOSTILE))
    assert hostile.text == page.text.replace("lift", HOSTILE)
    assert [(tag, set(each)) for tag, each in hostile.elements] == [
        (tag, set(each)) for tag, each in page.elements
    ]
    assert json.loads(hostile.values("data-texts")[1])[0] == HOSTILE


def test_a_config_alone_makes_a_page(page, tmp_path):
    run = make_run(tmp_path)
    run.evaluations.rmdir()
    bare = Page(run)
    assert bare.values("id") == ["setup"]
    assert "has not finished" in bare.text
    assert "has not finished" not in page.text


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a run"):
        report(tmp_path)
    assert not list(tmp_path.iterdir())


def test_damaged_files_are_named_and_the_rest_is_shown(tmp_path):
    run = full_run(tmp_path)
    run.metrics.write_text('{"stage": "pol')
    (run.evaluations / "notes.json").write_text("[]")
    (run.evaluations / ".1.partial.draft.json").write_text("{")
    (run.evaluations / "env.0.mp4").unlink()
    page = Page(run)
    assert "unreadable: metrics.jsonl, evaluations/notes.json." in page.text
    assert "Left out: 1 video" in page.text
    assert page.values("id") == ["success-1", "error-1", "exhibits", "setup"]


def test_a_video_is_never_read_from_outside_the_evaluations(tmp_path):
    run = make_run(tmp_path)
    add_success(run)
    (run.evaluations / "env.0.mp4").rename(tmp_path / "env.0.mp4")
    file = run.evaluations / "env.json"
    file.write_text(file.read_text().replace("env.0.mp4", "../env.0.mp4"))
    assert Page(run).videos == []


def test_a_perfect_trivial_predictor_gives_no_ratio(tmp_path):
    run = make_run(tmp_path)
    add_error(run, baseline=0.0)
    assert "Policy 0.1 n/a" in Page(run).text


def test_scarce_room_goes_to_the_largest_evaluation_and_to_varied_videos(tmp_path, monkeypatch):
    run = make_run(tmp_path)
    add_success(run, "few", episodes=4)
    add_success(run, "all", filmed=[("a", True), ("a", True), ("a", False), ("b", True)], episodes=400)
    monkeypatch.setattr(films, "VIDEO_BYTES", 3 * len("all.0.mp4"))
    assert Page(run).videos == ["all.0.mp4", "all.2.mp4", "all.3.mp4"]


def test_thousands_of_instructions_keep_the_page_small(tmp_path):
    page = Page(make_run(tmp_path, instructions=tuple(f"move block {number}" for number in range(5000))))
    assert "5,000 instructions" in page.text
    assert "The other 4,950" in page.text
    assert len(page.source) < 30_000
