"""SmolVLA with the real weights of its VLM: LeRobot builds and saves it, and our actions are held to its own.

    tests/peer/install.sh .venv-peer
    python benchmarks/checkpoints.py FOLDER --peer .venv-peer/bin/python

The checkpoint stays in FOLDER. Its action expert is as LeRobot initialises it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from trials import record

import dejavla
from dejavla.backbones.pretrained import SmolVLA

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
from recorded import recorded_cases  # noqa: E402


def build(folder: Path, peer: str) -> Path:
    """Have LeRobot save the checkpoint, unless it has. Returns the file with its actions."""
    if not (cases := folder.with_suffix(".npz")).exists():
        subprocess.run(
            [peer, TESTS / "peer" / "save_with_lerobot.py", folder, SmolVLA.default_origin], check=True
        )
    return cases


def compare(folder: Path, cases: Path) -> dict:
    policy, rows = dejavla.load(folder, "cpu", "float32"), []
    for observation, case in recorded_cases(cases):
        task = str(case["task"])
        actions = policy.start(task).predict(observation, noise=case["noise"])
        rows.append(
            {
                "pictures": [list(picture.shape[:2]) for picture in observation["images"].values()],
                "same_tokens": policy.model.backbone.tokenize([task])[0].tolist() == case["tokens"].tolist(),
                "largest_difference": float(np.abs(actions - case["actions"]).max()),
                "deviation_of_actions": float(case["actions"].std(axis=0).mean()),
            }
        )
    return {"vlm": SmolVLA.default_origin, "cases": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True, help="an interpreter with LeRobot")
    given = parser.parse_args()
    cases = build(given.folder, given.peer)
    record("checkpoints", given.folder.parent, "smolvla-parity", lambda: compare(given.folder, cases))
