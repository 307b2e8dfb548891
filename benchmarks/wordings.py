"""Whether `small` follows wordings that it never saw.

    python benchmarks/wordings.py [--work DIR] [--quick] [--backbone B] [--seed S]

One policy learns pairs of opposite tasks from varied instructions. It then plays the same starts three times:
asked in wordings from training, in unseen ones, and for the opposite task. The last shows how far the
instruction matters at all. Figures replace those in results/wordings.json; what `work` holds is resumed.
"""

import subprocess
from pathlib import Path

import tyro
from trials import COMMAND, record, train

import dejavla
from dejavla.evaluation.comparing import Arm

PAIRS = ("faucet", "window", "drawer", "door")


def trial(work: Path, quick: bool, backbone: str, seed: int) -> dict:
    pairs = PAIRS[:2] if quick else PAIRS
    suite = ",".join(f"metaworld-mt50/{thing}-{way}" for thing in pairs for way in ("open", "close"))
    demonstrations, steps, episodes, limit = (24, 800, 18, 120) if quick else (48, 6000, 120, 200)
    data, run = work / f"wordings-{len(pairs)}-pairs", work / f"run-wordings-{len(pairs)}-pairs-{backbone}"
    if not data.exists():
        collecting = ["--out", data, "--episodes", str(demonstrations), "--options", "wording", "varied"]
        subprocess.run([*COMMAND, "collect", suite, *collecting], check=True)
    training = train(
        data, run, "--backbone", backbone, "--method", "flow", "--steps", str(steps), "--holdout", "0"
    )
    arms = [
        Arm(name=wording, run=run, options={"wording": wording, "step_limit": limit})
        for wording in ("varied", "unseen", "opposite")
    ]
    comparison = dejavla.compare(arms, env=suite, episodes=episodes, seed=seed)
    return {"demonstrations": demonstrations, "step_limit": limit, "training": training, **comparison}


def main(
    work: Path = Path("runs/benchmarks"), quick: bool = False, backbone: str = "small", seed: int = 0
) -> None:
    name = f"wordings-{backbone}{'-quick' * quick}-seed{seed}"
    record("wordings", work, name, lambda: trial(work, quick, backbone, seed))


if __name__ == "__main__":
    tyro.cli(main)
