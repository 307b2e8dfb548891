"""SmolVLA with the real weights of its VLM, unimpa and LoRA, fine-tuned on a CPU and scored held out.

    python benchmarks/finetune.py DATA WORK [--steps N]

To fit a CPU, the vision tower sees 256 px and a chunk has 16 actions. The tower's features are cached if the
run is long enough to meet a picture twice. The action expert is new and trains in full; LoRA adapts the
language model.
"""

import argparse
import json
import resource
from pathlib import Path

import numpy as np
import torch
from trials import record, train

import dejavla
from dejavla.policy import Policy, Run
from dejavla.policy.hardware import fastest_dtype
from dejavla.policy.origin import Origin
from dejavla.policy.settings import PolicySettings

FLAGS = (
    "--backbone smolvla --method unimpa --unimpa.target-encoder own --lora 8 --smolvla.resolution 256 "
    "--chunk 16 --batch-size 4 --draws 4"
)
MOMENTS, SAMPLES = 12, 4  # For each held-out episode; for each moment.


def untrained(trained: Policy) -> Policy:
    """What the run began as. Its method's gate was shut, so that is the backbone alone."""
    config = trained.config
    bare = PolicySettings.parse(config.policy.model_dump(exclude={"unimpa"}) | {"method": "flow"})
    torch.manual_seed(config.training["seed"])
    model = Origin(config.training["start_from"]).build(bare, config.layout)[0]
    model.backbone.hold_in(trained.dtype)
    return Policy(config, model.eval().requires_grad_(False), trained.scaling, trained.dtype)


def errors(policy: Policy, episodes: list) -> dict[str, float]:
    """Mean squared errors over a chunk, in the data's own units."""
    squares: dict[str, list] = {"policy": [], "last_action": [], "mean_action": []}
    for episode in episodes:
        controller, now = policy.start(episode.instruction), 0
        for step in np.linspace(1, len(episode) - policy.chunk, MOMENTS).astype(int).tolist():
            images = {camera: episode.frame(camera, step) for camera in policy.cameras}
            seen = {
                "images": images,
                "state": episode.states[step],
                "step": step,
                "executed": episode.actions[now:step],
            }
            guesses = (
                controller.sample(seen, SAMPLES).mean(axis=0),
                episode.actions[step - 1],
                policy.scaling.action.centre,
            )
            for found, guess in zip(squares.values(), guesses, strict=True):
                found.append(np.square(guess - episode.actions[step : step + policy.chunk]))
            now = step
    return {name: float(np.mean(found)) for name, found in squares.items()}


def trial(data: Path, run: Path, steps: int) -> dict:
    figures = train(data, run, *FLAGS.split(), "--steps", str(steps))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    rows = map(json.loads, Run(run).metrics.read_text().splitlines())
    losses = {
        row["update"]: round(row["held_out"]["loss_action"], 4)
        for row in rows
        if "loss_action" in row.get("held_out", ())
    }
    policy = dejavla.load(run, "cpu", fastest_dtype(torch.device("cpu")))
    episodes = [each for each in dejavla.open_dataset(data) if each.fingerprint in policy.config.held_out]
    after, before = errors(policy, episodes), errors(untrained(policy), episodes)
    return figures | {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        "held_out_flow_loss_by_update": losses,
        "held_out_episodes": len(episodes),
        "moments": MOMENTS * len(episodes),
        "samples": SAMPLES,
        "mse": {"before": before["policy"], "after": after.pop("policy"), **after},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    name = f"{given.data.name}-{given.steps}-steps"
    record("finetune", given.work, name, lambda: trial(given.data, given.work / name, given.steps))
