"""Training never destroys what it was not asked to."""

import shutil

import pytest
from small import contents, train_small

import dejavla
from dejavla import UserError

QUICK = {"method": "flow", "steps": 1}
ROWS, VIDEO = "data/*/*.parquet", "videos/*wrist/*/*.mp4"


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return train_small(data, tmp_path_factory.mktemp("finished"), **QUICK)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("flags", [{}, {"resume": True, "overwrite": True}])
def test_a_run_is_never_overwritten_unasked(data, run, flags):
    before = contents(run)
    with pytest.raises(UserError, match="--resume or --overwrite"):
        train_small(data, run, seed=1, **QUICK, **flags)
    assert contents(run) == before


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("name", ["notes.txt", "config.json", "model.safetensors", ".thesis.partial.txt"])
def test_a_folder_of_other_files_is_refused_whatever_the_flags(data, tmp_path, name, flags):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=r"not a (dejavla )?run"):
        train_small(data, tmp_path, **QUICK, **flags)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_file_is_refused(data, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(UserError, match="is a file"):
        train_small(data, tmp_path / "out", overwrite=True, **QUICK)
    assert contents(tmp_path) == {"out": b"mine"}


def test_overwriting_replaces_the_run_and_its_results(data, run):
    (run / "evaluations").mkdir()
    stale = [run / "evaluations" / "held-out.json", run / "report.html", run / ".123.partial.config.json"]
    for path in stale:
        path.write_text("{}")
    old = (run / "model.safetensors").read_bytes()
    train_small(data, run, overwrite=True, seed=1, **QUICK)
    assert not any(path.exists() for path in stale)
    assert (run / "model.safetensors").read_bytes() != old
    assert dejavla.load(run).config.training["seed"] == 1


@pytest.mark.parametrize(
    "name", ["notes.txt", "videos/robot.mp4", "evaluations/notes.txt", "evaluations/robot.json"]
)
def test_overwriting_keeps_the_users_own_files(data, run, name):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("mine")
    train_small(data, run, overwrite=True, **QUICK)
    assert contents(run).get(name) == b"mine"


@pytest.mark.parametrize(("pattern", "damage"), [(ROWS, "cut"), (ROWS, "deleted"), (VIDEO, "cut")])
def test_damaged_data_is_named_before_any_run_is_touched(data, run, tmp_path, pattern, damage):
    damaged = shutil.copytree(data, tmp_path / "damaged")
    file, before = min(damaged.glob(pattern)), contents(run)
    if damage == "cut":
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    else:
        file.unlink()
    for out in (tmp_path / "new", run):
        with pytest.raises(UserError, match=f"{file.parent.name}.{file.name}"):
            train_small(damaged, out, overwrite=True, **QUICK)
    assert not (tmp_path / "new").exists()
    assert contents(run) == before


def test_a_camera_without_any_video_is_left_out_only_when_asked(data, tmp_path):
    partial = shutil.copytree(data, tmp_path / "partial")
    (lost := min(partial.glob(VIDEO))).unlink()
    with pytest.raises(dejavla.UserError, match=f"'wrist'.*{lost.name}.*--skip-cameras wrist"):
        train_small(partial, tmp_path / "run", **QUICK)
    with pytest.raises(dejavla.UserError, match=r"'wrist'.*has no files"):
        train_small(partial, tmp_path / "run", cameras=["wrist"], **QUICK)
    assert dejavla.load(train_small(partial, tmp_path / "run", cameras=["top"], **QUICK)).cameras == ("top",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": 5, "minutes": 1}, "either --minutes or --steps"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"epochs": 3}, "no setting 'epochs'"),
        ({"method": "unimpa,magic"}, "no method 'magic'.*flow, .*unimpa"),
        ({"backbone": "huge"}, "no backbone 'huge'.*tiny"),
        ({"execute": 99}, "--execute is 99"),
        ({"unimpa": {"gate": "never"}}, r"unimpa\.gate is 'never'"),
        ({"unimpa": {"rotation_dims": [7]}}, "from 0 to 3"),
        ({"unimpa": {"frames_share": 0.5, "banks_share": 0.5}}, "Lower their shares"),
        ({"unimpa": {"prior": "copy", "memory": "none"}}, "needs the action bank"),
        ({"unimpa": {"prior": "no_proposer", "bank_target": "current"}}, "bank-target future"),
        ({"unimpa": {"prior_loss": 0, "prior_detach": True}}, "nothing trains the prior"),
        ({"unimpa": {"predict": "latent", "gate": "random"}}, "no pixels to gate"),
        ({"action_kinds": {"elbow": "delta"}}, "elbow"),
    ],
)
def test_a_bad_setting_is_named_before_a_folder_is_made(data, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        train_small(data, tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()
