"""What each command passes to the Python API, and what it prints."""

import inspect
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
from synthetic import random_recording, robot_for

import dejavla
from dejavla.data import write_dataset
from dejavla.policy.settings import GROUPS
from dejavla.training import TrainSettings

SUCCESS = {
    "suite": "toy",
    "success": 0.75,
    "interval": [0.301, 0.954],
    "episodes": 4,
    "errors": 4,
    "tasks": {
        "near": {
            "success": 0.75,
            "interval": [0.301, 0.954],
            "episodes": 4,
            "errors": 0,
            "failures": {"fell": 1},
        },
        "far": {"success": None, "interval": None, "episodes": 0, "errors": 4, "failures": {}},
    },
}


def stand_in(monkeypatch, name, result=None):
    """Takes the place of a public function, and refuses arguments that the real one would."""
    function = create_autospec(getattr(dejavla, name), return_value=result)
    monkeypatch.setitem(vars(dejavla), name, function)
    return function


def cells(output, start):
    (line,) = (line.strip() for line in output.splitlines() if line.strip().startswith(start))
    return re.split(r"\s{2,}", line)


@pytest.mark.parametrize(
    ("name", "arguments", "given"),
    [
        ("collect", "collect toy --out demos", {"suite": "toy", "out": "demos"}),
        ("evaluate", "eval run --env toy --json", {"run": "run", "env": "toy", "uaor": False}),
    ],
)
def test_every_parameter_has_a_flag_with_its_default(cli, monkeypatch, name, arguments, given):
    signature = inspect.signature(getattr(dejavla, name))
    function = stand_in(monkeypatch, name, {})
    assert cli(*arguments.split()).status == 0
    defaults = {name: it.default for name, it in signature.parameters.items() if it.kind != it.VAR_KEYWORD}
    passed = signature.bind(*function.call_args.args, **function.call_args.kwargs).arguments
    assert passed == defaults | given | {"options": {}}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("inspect", "inspect cups --json"),
        ("convert", "convert cups --out new"),
        ("evaluate", "eval run --data cups --json"),
    ],
)
def test_commands_that_read_data_share_their_flags(cli, monkeypatch, name, command):
    function = stand_in(monkeypatch, name, {})
    flags = "--skip-episodes 3 10-19 --rename-cameras a b --state q[0:6] --fps 15 --trim-idle"
    assert cli(*command.split(), *flags.split()).status == 0
    expected = {"skip_episodes": ("3", "10-19"), "rename_cameras": {"a": "b"}, "state": ("q[0:6]",)}
    assert (expected | {"fps": 15, "trim_idle": True}).items() <= function.call_args.kwargs.items()


def test_options_get_their_types(cli, monkeypatch):
    collect = stand_in(monkeypatch, "collect")
    cli(
        *[
            "collect",
            "toy",
            "--out",
            "demos",
            "--options",
            "strict",
            "True",
            "size",
            "1",
            "noise",
            "0.5",
            "park",
            "always",
        ]
    )
    assert (
        repr(collect.call_args.kwargs["options"])
        == "{'strict': True, 'size': 1, 'noise': 0.5, 'park': 'always'}"
    )


def test_demo_has_a_default_folder(cli, monkeypatch):
    demo = Mock()
    monkeypatch.setitem(sys.modules, "dejavla.demo", SimpleNamespace(demo=demo))
    cli("demo")
    cli("demo", "--out", "there", "--overwrite")
    assert [call.args for call in demo.call_args_list] == [(Path("runs/demo"), False), (Path("there"), True)]


def test_inspect_prints_the_summary_and_users_text_stays_text(cli, tmp_path):
    episode = random_recording(instruction="[bold]lift[/red] :smile: \x1b[2J the café")
    episode.actions[:, 1] = 0
    write_dataset(tmp_path / "data", [episode], robot_for(episode))
    summary = dejavla.inspect(tmp_path / "data")
    assert json.loads(cli("inspect", tmp_path / "data", "--json").out) == summary

    output = cli("inspect", tmp_path / "data").out
    assert r"[bold]lift[/red] :smile: \x1b[2J the café" in output
    assert cells(output, "1 ")[:3] == ["1", "a1", summary["actions"][1]["kind"]]
    assert "Constant action dimension: 1 (a1)." in output


def test_success_is_a_table_with_intervals_and_crashes(cli, monkeypatch):
    stand_in(monkeypatch, "evaluate", SUCCESS)
    output = cli("eval", "run", "--env", "toy").out
    assert cells(output, "near") == ["near", "75.0%", "30.1% to 95.4%", "4", "0", "fell 1"]
    assert cells(output, "far") == ["far", "n/a", "n/a", "0", "4"]
    assert "Not scored: 4 episodes" in output


def test_the_offline_table_holds_the_figures_of_the_json(cli, dot_run, dots):
    score = json.loads(cli("eval", dot_run, "--data", dots, "--json").out)
    output = cli("eval", dot_run, "--data", dots).out
    for label, mse in {
        "Policy  ": score["mse"],
        "Policy, pictures shuffled": score["controls"]["pictures_shuffled"],
        "Policy, history withheld": score["controls"]["history_withheld"],
        "Trivial: last action": score["baselines"]["last_action"],
    }.items():
        _, error, ratio = cells(output, label)
        assert float(error) == pytest.approx(mse, rel=1e-3)
        assert float(ratio.removesuffix("x")) == pytest.approx(mse / score["baseline_mse"], abs=0.01)


def test_flags_reach_the_saved_settings(dot_run):
    config = json.loads((dot_run / "config.json").read_text())
    assert (config["policy"]["image_size"], config["policy"]["tiny"]["width"]) == (32, 64)
    assert (config["training"]["steps"], config["training"]["trim_idle"]) == (3, False)


def test_train_gets_only_the_settings_that_were_given(cli, monkeypatch):
    train = Mock()
    monkeypatch.setattr("dejavla.cli.train.train", train)
    flags = "--seed 0 --tiny.layers 3 --action-kinds dx delta --resume"
    assert cli("train", "a", "b", "--out", "run", *flags.split()).status == 0
    settings = {"seed": 0, "tiny": {"layers": 3}, "action_kinds": {"dx": "delta"}}
    train.assert_called_once_with(("a", "b"), "run", resume=True, overwrite=False, device=None, **settings)


def test_the_help_explains_every_setting(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")  # One column, so that wrapped sentences stay together.
    text = " ".join(re.sub("[│|]", " ", cli("train", "--help").out).split())
    groups = {"": TrainSettings} | {f"{name}.": group for name, group in GROUPS.items()}
    for prefix, settings in groups.items():
        for name, field in settings.model_fields.items():
            if prefix or name not in GROUPS:
                assert f"--{prefix}{name.removeprefix('start_').replace('_', '-')}" in text
                assert " ".join((field.description or "").split()) in text


@pytest.mark.parametrize("flags", ["--image-size 96", "--tiny.width 192", "--trim-idle", "--minutes 1"])
def test_resume_refuses_another_value_even_if_it_is_the_default(cli, dot_run, dots, flags):
    outcome = cli("train", dots, "--out", dot_run, "--resume", *flags.split())
    assert outcome.status == 2
    assert "A resumed run keeps its settings" in outcome.err


def test_resume_takes_the_saved_settings(cli, dot_run, dots):
    outcome = cli("train", dots, "--out", dot_run, "--resume", "--steps", 3)
    assert (outcome.status, outcome.out) == (0, "")
    assert "has finished training" in outcome.err


def test_report_writes_the_page_again(cli, dot_run):
    page = dot_run / "report.html"
    page.unlink()
    assert cli("report", dot_run).out == f"{page}\n"
    assert "Policy, pictures shuffled" in page.read_text()
    assert "loss action" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train DATA --out new --method flow --steps 0", "steps is 0"),
        ("train DATA --out new --method flow --tiny.layers 1", "tiny.layers is 1"),
        ("train DATA --out new --method flwo", "no method 'flwo'"),
        ("train DATA --out RUN --method flow", "already holds a run"),
        ("train --out new --method flow", "at least one dataset"),
        ("eval RUN", "exactly one of"),
        ("collect nothing --out new", "no suite 'nothing'"),
        ("report [red]\x1b[2J", r"[red]\x1b[2J is not a run"),
    ],
)
def test_a_mistake_gets_one_message(cli, dot_run, dots, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*({"DATA": dots, "RUN": dot_run}.get(word, word) for word in arguments.split()))
    assert (outcome.status, outcome.out) == (2, "")
    (line,) = outcome.err.splitlines()
    assert message in line


def test_a_refusal_of_the_system_names_the_file(cli, monkeypatch):
    stand_in(monkeypatch, "report").side_effect = PermissionError(13, "Permission denied", "run/report.html")
    outcome = cli("report", "run")
    assert outcome.status == 2
    assert outcome.err.startswith("error: Permission denied: run/report.html.")


def test_a_fault_of_ours_keeps_its_traceback(cli, monkeypatch):
    stand_in(monkeypatch, "report").side_effect = ValueError("a bug")
    with pytest.raises(ValueError, match="a bug"):
        cli("report", "run")
