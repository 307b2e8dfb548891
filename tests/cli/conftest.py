from dataclasses import dataclass

import pytest
from synthetic import write_dot_dataset

from dejavla.cli import dispatch
from dejavla.cli.process import explained_exits


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, which spares each test the import of PyTorch."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        status = 0
        try:
            with explained_exits():
                dispatch(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def dots(tmp_path_factory):
    return write_dot_dataset(tmp_path_factory.mktemp("cli") / "dots", episodes=4, length=24)


@pytest.fixture(scope="session")
def dot_run(dots):
    out = dots.with_name("run")
    flags = (
        "--method flow --image-size 32 --steps 3 --batch-size 4 --flow-steps 1 --tiny.width 64 --no-trim-idle"
    )
    dispatch(["train", str(dots), "--out", str(out), "--holdout", "0.25", *flags.split()])
    return out
