"""Three public robots in one run, and whether XR-1's codes carry anything.

    python benchmarks/robots.py [--public DIR] [--steps 500] [--methods NAME ...] [--work DIR] [--no-codes]

`public` holds dobot_v21, gr00t_v20 and pusht_images_v3. Each trial's figures replace those in
results/robots.json. A trial that `work` holds is skipped or resumed.
"""

import json
from functools import partial
from pathlib import Path

import tyro
from transfer import collect
from trials import record, train

PUBLIC = ("dobot_v21", "gr00t_v20", "pusht_images_v3")


def together(work: Path, public: Path, method: str, steps: int) -> dict:
    """Training ends with each robot's error on its own held-out episodes."""
    run = work / f"run-public-{method}-{steps}"
    training = train([public / name for name in PUBLIC], run, "--method", method, "--steps", str(steps))
    scores = [json.loads(path.read_text()) for path in sorted(run.glob("evaluations/held-out-*.json"))]
    return {"training": training, "scores": {score["robot"]: score for score in scores}}


def code_use(work: Path, steps: int) -> dict:
    """The tokenizer's stage ends with its probes of held-out episodes."""
    data, run = collect(work / "elbow-mt10", "elbow-mt10", 20, 101), work / f"run-codes-{steps}"
    training = train(data, run, "--method", "xr1", "--no-train-policy", "--steps", str(steps))
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {"training": training, "held_out": last["held_out"]}


def main(
    public: Path | None = None,
    steps: int = 500,
    methods: tuple[str, ...] = ("unimpa", "xr1"),
    codes: bool = True,
    work: Path = Path("runs/robots"),
) -> None:
    if codes:
        record("robots", work, f"codes-{steps}", partial(code_use, work, steps))
    for method in methods if public else ():
        record("robots", work, f"public-{method}-{steps}", partial(together, work, public, method, steps))


if __name__ == "__main__":
    tyro.cli(main)
