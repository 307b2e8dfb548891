"""Methods combine, and the rest of the program knows none of them."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small import act, labelled_episodes, metrics_of, train_small, write_arm_dataset

import dejavla
from dejavla.methods import METHODS
from dejavla.training import calibrate

PAPERS = ("unimpa", "xr1", "mapwam")
SUBSETS = [",".join(each) for size in (1, 2, 3) for each in itertools.combinations(PAPERS, size)]
LOSSES = {"unimpa": "loss_latent", "xr1": "loss_vision_codes", "mapwam": "loss_progress"}
PACKAGE = Path(dejavla.__file__).parent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm", labelled_episodes())


@pytest.mark.parametrize("method", SUBSETS)
def test_every_subset_of_the_papers_trains_and_runs_with_and_without_uaor(data, tmp_path, method):
    run, episode = train_small(data, tmp_path, method=method, steps=2, holdout=0), labelled_episodes()[0]
    losses = next(row["train"] for row in metrics_of(run) if row["stage"] == "policy")
    assert {name for name in PAPERS if LOSSES[name] in losses} == set(method.split(","))
    calibrate(run, data, observations=4, device="cpu")
    plain, reinjected = (
        act(dejavla.load(run, "cpu", uaor=each), episode) for each in (None, {"trigger": "always"})
    )
    assert np.isfinite([plain, reinjected]).all()
    assert not np.array_equal(plain, reinjected)


@pytest.mark.parametrize("package", ["training", "control", "policy", "serving", "client", "evaluation"])
def test_the_trainer_the_controller_and_the_server_name_no_method(package):
    naming, found = re.compile(rf"(?<![a-z])({'|'.join(METHODS)})(?![a-z])"), set()
    files = list((PACKAGE / package).rglob("*.py"))
    for path in files:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            words = [getattr(node, part, None) for part in ("id", "attr", "module", "name")]
            # "history" is also an ordinary word, so it counts only where it stands alone.
            words += [node.value] if isinstance(node, ast.Constant) and id(node) not in prose else []
            for word in filter(lambda each: isinstance(each, str), words):
                if set(naming.findall(word.lower())) - {"history"} or "history" in word.split("."):
                    found.add((path.name, word))
    assert files
    assert found <= {("settings.py", "unimpa")}  # The default of --method.


def test_the_manuals_example_method_trains_and_runs_as_one_new_folder(data, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "adding-a-method.md").read_text()
    package = shutil.copytree(PACKAGE, tmp_path / "dejavla")
    (package / "methods" / "lookahead").mkdir()
    (package / "methods" / "lookahead" / "__init__.py").write_text(
        re.search(r"```python\n(.*?)```", page, re.S)[1]
    )
    flags = re.search(r"dejavla train DATA --out \S+ (.*)", page)[1].split()
    small = ["--steps=6", "--batch-size=4", "--image-size=16", "--flow-steps=1", "--xr1.tokenizer-batch=4"]
    command = [sys.executable, "-m", "dejavla", "train", data, "--out", tmp_path / "run", *flags, *small]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    losses = [
        row["held_out"]["loss_lookahead"] for row in metrics_of(tmp_path / "run") if row["stage"] == "policy"
    ]
    assert losses[0] != losses[-1]
    assert (tmp_path / "run" / "evaluations" / "held-out.json").exists()  # The loaded policy has acted.
