"""What each perturbation costs a `flow` run on MT10 at several strengths. Strength 1 should cost a third."""

from functools import partial
from pathlib import Path

import tyro
from trials import evaluate, record

from dejavla.sim.perturbations import KINDS

TUNING_SEED = "100"


def score(run: Path, perturb: str | None, episodes: int) -> dict:
    flags = ["--env", "metaworld-mt10", "--seed", TUNING_SEED, "--episodes", str(episodes), "--videos", "0"]
    result = evaluate(run, *flags, *(["--perturb", perturb] if perturb else []))
    return {key: result[key] for key in ("success", "interval", "episodes")}


def main(
    run: Path, work: Path, strengths: tuple[float, ...] = (0.5, 1, 2), episodes: int = 10, quick: bool = False
) -> None:
    if quick:
        print(score(run, "mixed", episodes=1))
        return
    work.mkdir(parents=True, exist_ok=True)
    for perturb in [None, *(f"{kind}={strength:g}" for strength in strengths for kind in KINDS)]:
        record("perturbations", work, perturb or "none", partial(score, run, perturb, episodes))


if __name__ == "__main__":
    tyro.cli(main)
