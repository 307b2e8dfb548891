"""How well a sentence encoder tells opposite tasks apart in a wording that was left out.

    python benchmarks/text_encoders.py [--work DIR] [--encoders ID...]

No policy is trained, and the `unseen` wordings are never read. A linear map stands in for the policy: it is
fitted to a pair's other `varied` wordings by least squares, under the noise that `small` trains with.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tyro
from trials import record

from dejavla.backbones.small import SmallSettings
from dejavla.nn.pretrained import TextEncoder
from dejavla.sim.meta_world.instructions import wordings

PAIRS = (
    *(f"{thing}-open {thing}-close" for thing in ("faucet", "window", "drawer", "door")),
    *(f"{thing}-push {thing}-pull" for thing in ("coffee", "stick")),
    "door-lock door-unlock",
    "handle-press handle-pull",
    "assembly disassemble",
    "push pick-place",
    "plate-slide plate-slide-back",
    "peg-insert-side peg-unplug-side",
)
DEFAULTS = SmallSettings()


def trial(source: str) -> dict:
    encoder, mapped, nearest = TextEncoder(source, "Name another."), [], []
    for pair in PAIRS:
        texts = [wordings(task, "varied") for task in pair.split()]
        signs = np.repeat([1.0, -1.0], list(map(len, texts)))
        vectors = np.stack([encoder.encode(text) for each in texts for text in each]) * encoder.width**0.5
        for left_out, (asked, truth) in enumerate(zip(vectors, signs, strict=True)):
            known, sides = (np.delete(part, left_out, axis=0) for part in (vectors, signs))
            nearest.append(sides[(known @ asked).argmax()] != truth)
            shares = 0.5 / (sides[:, None] == sides).sum(axis=1)  # Both tasks are shown as often.
            known, asked = known - shares @ known, asked - shares @ known
            weights = np.linalg.solve(known @ known.T + np.diag(DEFAULTS.text_noise**2 / shares), sides)
            mapped.append(asked @ known.T @ weights * truth < 0)
    return {"wordings": len(mapped), "wrong_by_map": int(sum(mapped)), "wrong_by_nearest": int(sum(nearest))}


def main(
    work: Path = Path("runs/benchmarks"),
    encoders: tuple[str, ...] = (DEFAULTS.text_encoder, "sentence-transformers/all-MiniLM-L6-v2"),
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for source in encoders:
        record("text_encoders", work, Path(source).name, partial(trial, source))


if __name__ == "__main__":
    tyro.cli(main)
