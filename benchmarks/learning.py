"""What dejavla learns in a fixed time, through its command line and with its default settings.

    python benchmarks/learning.py [--work DIR] [--real-arm DATA] [--only NAME ...]

Each trial's figures replace those in results/learning.json. A trial that `work` holds is skipped or
resumed, so measure a changed dejavla in a new folder.
"""

import subprocess
from pathlib import Path

import tyro
from absolute_demos import rewrite
from trials import COMMAND, evaluate, record, train

SUITE = "metaworld-mt10"


def mt10(work: Path, method: str, absolute: bool) -> dict:
    data = work / "mt10"
    if not data.exists():
        subprocess.run([*COMMAND, "collect", SUITE, "--out", data, "--episodes", "50"], check=True)
    if absolute:
        rewritten = work / "mt10-absolute"
        data = rewritten if rewritten.exists() else rewrite(data, rewritten)
    run = work / f"run-{data.name}-{method}"
    training = train(data, run, "--method", method, "--minutes", "10", "--holdout", "0")
    return {"training": training, "score": evaluate(run, "--env", SUITE, "--episodes", "20")}


def recorded(work: Path, data: Path) -> dict:
    run = work / "run-real-arm"
    training = train(data, run, "--minutes", "5")
    return {"data": data.name, "training": training, "score": evaluate(run, "--data", data)}


def main(
    work: Path = Path("runs/benchmarks"), real_arm: Path | None = None, only: tuple[str, ...] = ()
) -> None:
    trials = {
        "mt10-unimpa": lambda: mt10(work, "unimpa", absolute=False),
        "mt10-flow": lambda: mt10(work, "flow", absolute=False),
        "mt10-absolute-unimpa": lambda: mt10(work, "unimpa", absolute=True),
    }
    if real_arm:
        trials["real-arm"] = lambda: recorded(work, real_arm)
    for name in only or trials:
        record("learning", work, name, trials[name])


if __name__ == "__main__":
    tyro.cli(main)
