"""Few-shot transfer: a new robot with 5 demonstrations a task, alone or beside other robots' data and video.

    python benchmarks/transfer.py [--minutes 10] [--seeds 0 1 2] [--device cuda] [--work DIR]

The other robots have 50 demonstrations a task. The video shows the new robot in 50 other layouts of each,
each camera on its own, with neither states nor actions. A trial that `work` holds is skipped or resumed.
"""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import av
import tyro
from trials import COMMAND, evaluate, record, train

import dejavla
from dejavla.evaluation.rates import wilson_interval

SUITES = ("metaworld-mt10", "elbow-mt10", "scara-mt10")
FEW, MANY = 5, 50
# Whether a trial gets the mixture, its share of the minutes, and its flags.
TRIALS = {
    "xr1": (True, 1, ("--method", "xr1", "--xr1.stage3-code-loss")),
    "flow-mixture": (True, 1, ("--method", "flow")),
    "flow-alone": (False, 1, ("--method", "flow")),
    "flow-alone-short": (False, 0.2, ("--method", "flow")),  # In case the full time only makes it overfit.
    "xr1-no-video": (
        True,
        1,
        ("--method", "xr1", "--xr1.stage3-code-loss", "--xr1.action-free-video", "none"),
    ),
    "xr1-as-published": (True, 1, ("--method", "xr1", "--xr1.action-free-video", "tokenizer")),
}


def narrowed(suite: str, tasks: tuple[str, ...]) -> str:
    return ",".join(f"{suite}/{task}" for task in tasks) or suite


def collect(out: Path, suite: str, episodes: int, seed: int) -> Path:
    """Each dataset has its own seed, and so its own layouts."""
    if not out.exists():
        sizes = "--episodes", str(episodes), "--seed", str(seed)
        subprocess.run([*COMMAND, "collect", suite, "--out", out, *sizes], check=True)
    return out


def film(out: Path, suite: str, episodes: int) -> Path:
    """H.264 files in a folder for each camera, each beside a text file that says what is done in it."""
    if out.exists():
        return out
    recorded, draft = collect(out.with_name("filmed"), suite, episodes, 9), out.with_name("draft")
    dataset = dejavla.open_dataset(recorded)
    for camera in dataset.cameras:
        (draft / camera).mkdir(parents=True, exist_ok=True)
        for episode in dataset:
            (draft / camera / f"{episode.index}.txt").write_text(episode.instruction)
            with av.open(draft / camera / f"{episode.index}.mp4", "w") as file:
                # Lossless, as the demonstrations are: some goals are two pixels wide.
                stream = file.add_stream(
                    "libx264rgb", round(dataset.fps), {"crf": "0", "preset": "ultrafast"}
                )
                stream.height, stream.width = episode.frame(camera, 0).shape[:2]
                stream.pix_fmt = "rgb24"
                for picture in episode.frames(camera):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
                file.mux(stream.encode())
    draft.rename(out)
    shutil.rmtree(recorded)
    return out


def main(
    minutes: float = 10,
    seeds: tuple[int, ...] = (0, 1, 2),
    device: str = "cpu",
    work: Path = Path("runs/transfer"),
    only: tuple[str, ...] = ("xr1", "flow-mixture", "flow-alone", "flow-alone-short"),
    new: str = SUITES[0],
    episodes: int = 20,
    quick: bool = False,
) -> None:
    """`seeds` choose the 5 demonstrations and the training. `quick` tries the script on one task."""
    tasks, many = (("push",), 2) if quick else ((), MANY)
    label = f"{'quick-' * quick}{new}"
    folder = work / label
    folder.mkdir(parents=True, exist_ok=True)

    def mixture() -> list[Path]:
        seeded = [(suite, seed) for seed, suite in enumerate(SUITES, start=1) if suite != new]
        others = [collect(folder / suite, narrowed(suite, tasks), many, seed) for suite, seed in seeded]
        return [*others, film(folder / "video", narrowed(new, tasks), many)]

    def trial(name: str, seed: int) -> dict:
        mixed, share, flags = TRIALS[name]
        own = collect(folder / f"seed{seed}" / new, narrowed(new, tasks), FEW, 10 + seed)
        run = own.with_name(f"run-{name}-{minutes:g}")
        flags += (
            "--minutes",
            f"{share * minutes:g}",
            "--seed",
            str(seed),
            "--holdout",
            "0",
            "--device",
            device,
        )
        training = (
            train([own, *mixture()], run, *flags, "--target", new) if mixed else train(own, run, *flags)
        )
        scoring = "--episodes", str(episodes), "--videos", "0", "--device", "cpu"
        return {"training": training, "score": evaluate(run, "--env", narrowed(new, tasks), *scoring)}

    names = {name: [f"{label}-{name}-{minutes:g}-seed{seed}" for seed in seeds] for name in only}
    for place, seed in enumerate(seeds):
        for name in only:
            record("transfer", work, names[name][place], partial(trial, name, seed))
    for name in only:
        scores = [json.loads((work / f"{each}.json").read_text())["score"] for each in names[name]]
        total = sum(score["episodes"] for score in scores)
        successes = round(sum(score["success"] * score["episodes"] for score in scores))
        low, high = wilson_interval(successes, total)
        by_seed = ", ".join(f"{score['success']:.1%}" for score in scores)
        print(f"{name}: {successes / total:.1%} of {total} ({low:.1%} to {high:.1%}); by seed {by_seed}")


if __name__ == "__main__":
    tyro.cli(main)
