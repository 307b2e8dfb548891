"""pi05 and smolvla at full size on one GPU, with random weights. It needs no network, simulator or data.

    python benchmarks/gpu.py [ROW ...] [--out FILE] [--shrunken] [--profile]

Each row runs in a process of its own, and its figures or its error are written as soon as it ends. A chunk is
timed from NumPy pictures to NumPy actions: 2 views, 50 actions, 10 Euler steps, bfloat16. Rows that compile
spend a minute or two on that first.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import send_to_device
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch.utils.flop_counter import FlopCounterMode

from dejavla.backbones.pretrained.architecture import ARCHITECTURE_FILE, PI05, SMOLVLA, TOKENIZER_FILE
from dejavla.backbones.scaling import Scaling
from dejavla.files import write_json
from dejavla.methods.corpus import Corpus
from dejavla.policy import Policy
from dejavla.policy.graphs import speed_up
from dejavla.policy.hardware import computing_in, pick_device
from dejavla.policy.model import Model
from dejavla.policy.reinjecting import Reinjector
from dejavla.policy.run import RunConfig
from dejavla.schema import ActionDimension, Recording, Robot
from dejavla.training import TrainSettings
from dejavla.training.gradients import Gradients
from dejavla.training.optimizers import make_optimizers
from dejavla.training.pieces import pieces_of
from dejavla.training.placing import place
from dejavla.training.samples import Sampler
from dejavla.training.stages import make_stages
from dejavla.training.team import Team
from dejavla.uaor import UAORSettings

TASK = "put the red mug on the left plate and close the drawer"
ROBOT = Robot(
    cameras=("top", "wrist"),
    state_names=tuple("abcdefgh"),
    actions=tuple(ActionDimension(name, "delta") for name in "abcdefg"),
    fps=30,
)
SMALL = {"layers": 4, "head_size": 8, "width": 32, "hidden": 64, "expert_width": 32, "expert_hidden": 64}
SMALL_TOWER = {"layers": 1, "width": 48, "hidden": 64, "heads": 2, "patch": 8, "grid": 8, "resolution": 64}
BF16 = torch.bfloat16


def make(options: argparse.Namespace, backbone: str, method: str, dtype: torch.dtype, **changes) -> tuple:
    """A policy whose backbone is drawn on the device in `dtype`, its settings, and a prepared corpus."""
    sizes, device = {"pi05": PI05, "smolvla": SMOLVLA}[backbone], pick_device(None)
    if options.shrunken:
        sizes = sizes.parse(sizes.model_dump() | SMALL | {"vocabulary": 64, "tower": SMALL_TOWER})
        changes |= {"batch_size": 2}
    if method == "unimpa":  # V-JEPA 2 would need a network, and runs only before the timed work.
        changes |= {"unimpa": {"target_encoder": "own"}}
    side = sizes.tower.resolution
    settings = TrainSettings.parse({"backbone": backbone, "method": method, "image_size": side, **changes})
    random, frames = np.random.default_rng(0), 100
    pictures = random.integers(256, size=(frames, 2, side, side, 3), dtype=np.uint8)
    episodes = [
        Recording(
            index=number,
            instruction=TASK,
            states=random.standard_normal((frames, ROBOT.state_dim), np.float32),
            actions=random.standard_normal((frames, ROBOT.action_dim), np.float32),
            pictures={camera: pictures[:, view] for view, camera in enumerate(ROBOT.cameras)},
        )
        for number in range(4)
    ]
    policy, training = settings.split()
    config = RunConfig(
        policy=policy,
        training=training,
        robot=ROBOT,
        recorded_size=side,
        instructions=(TASK,),
        data=(),
        trained=(),
        held_out=(),
    )
    scaling = Scaling.fit(ROBOT, [e.states for e in episodes], [e.actions for e in episodes], settings.chunk)
    scratch = Path(tempfile.gettempdir())
    corpus = Corpus(
        episodes,
        config.layout,
        scaling,
        lambda rows: pictures[rows % frames],
        identities=range(4),
        skipped=[0] * 4,
        scratch=scratch,
    )

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        # As many tokens as the real ones give: one for each word, digit and sign.
        tokenizer = Tokenizer(models.WordLevel({"?": 0} | {str(n): n + 1 for n in range(10)}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|[^A-Za-z]"), "isolated")
        tokenizer.save(str(Path(folder, TOKENIZER_FILE)))
        Path(folder, ARCHITECTURE_FILE).write_text(sizes.model_dump_json())
        model = Model(policy, replace(config.layout, files=Path(folder)))
    model.backbone.hold_in(dtype)
    model.backbone.to_empty(device=device)
    with torch.no_grad(), computing_in(BF16, device):
        for weight in model.backbone.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5)
        for gate in model.to(device).eval().gates.parameters():
            gate.fill_(0.01)
        for each in model.methods:
            for stage in each.stages(corpus):
                stage.begin()
                stage.finish()
            each.prepare(corpus)
    return Policy(config, model, scaling, BF16), settings, corpus


def timed(options: argparse.Namespace, work: Callable[[], object], warm_up: int, count: int) -> dict:
    def once() -> float:
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began)

    first, *_ = (once() for _ in range(warm_up))
    times = sorted(once() for _ in range(2 if options.shrunken else count))
    if options.profile:
        with torch.profiler.profile() as profile:
            once()
        print(
            profile.key_averages().table(
                sort_by="self_device_time_total", row_limit=20, max_name_column_width=60
            )
        )
    return {
        "median_ms": round(statistics.median(times), 2),
        "slowest_ms": round(times[-1], 2),
        "calls": len(times),
        "first_call_s": round(first / 1000, 1),
        "peak_memory_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1)
        if torch.cuda.is_available()
        else None,
    }


def chunk(backbone: str, method: str, way: str, options: argparse.Namespace, uaor: bool = False) -> dict:
    policy, _, corpus = make(options, backbone, method, BF16)
    policy.model.requires_grad_(False)
    episode = corpus.episodes[0]

    def player(uaor: bool = uaor) -> Callable[[], np.ndarray]:
        """Each call predicts a chunk for another observation, a whole chunk later."""
        # On a GPU a layer costs the same whether or not it fires.
        reinjector = Reinjector(policy.model, UAORSettings(trigger="always"), None) if uaor else None
        controller, calls = replace(policy, uaor=reinjector).start(TASK), iter(range(10**6))

        def predict() -> np.ndarray:
            call = next(calls)
            images = {camera: episode.frame(camera, call % len(episode)) for camera in ROBOT.cameras}
            state = episode.states[call % len(episode)]
            return controller.predict({"images": images, "state": state, "step": call * policy.chunk})

        return predict

    eager = player()
    expected = [eager() for _ in range(3)]
    if way != "eager":
        speed_up(policy.model, compile=way == "compiled")
    figures, again = timed(options, player(), 3, 10 if way == "eager" else 50), player()
    if uaor:
        plain = timed(options, player(uaor=False), 3, 50)["median_ms"]
        figures |= {
            "median_ms_without_uaor": plain,
            "share_added": round(figures["median_ms"] / plain - 1, 3),
        }
    return figures | {
        "difference_from_eager": round(float(np.mean([np.abs(again() - each) for each in expected])), 5),
        "deviation_of_actions": round(float(np.std(expected)), 3),
        "prompt_tokens": policy.model.backbone.tokenize([TASK]).shape[1],
    }


def training(method: str, changes: dict, options: argparse.Namespace) -> dict:
    """Whole updates as the trainer makes them: drawing a batch, both passes, clipping and AdamW."""
    policy, settings, corpus = make(options, "pi05", method, torch.float32, **changes)
    model, team = policy.model, Team(None)
    stage = make_stages(model, corpus, None, settings, pieces_of(settings.batch_size, 1, team))[-1]
    trained = [
        weight for weight in torch.nn.ModuleList(stage.trains).train().parameters() if weight.requires_grad
    ]

    # Counted before anything is recomputed or compiled, so that only useful arithmetic counts.
    pair = send_to_device(Sampler(model).sample(corpus, np.arange(2)), team.device)
    with FlopCounterMode(display=False) as counter:
        with computing_in(BF16, team.device):
            loss = stage.figures(pair, 0.0)["loss_action"]
        loss.backward()
    model.zero_grad()
    flops = counter.get_total_flops() * settings.batch_size / 2

    place(model, settings, team, BF16)
    gradients, optimizers = (
        Gradients(trained, team, BF16, None),
        make_optimizers(stage.trains, settings, BF16),
    )
    losses, random = [], np.random.default_rng(0)
    with ThreadPoolExecutor(1) as loader:

        def draw() -> object:
            return send_to_device(stage.draw(random, len(losses)), team.device)

        coming = [loader.submit(draw)]

        def update() -> None:
            batch = coming.pop().result()
            coming.append(loader.submit(draw))
            losses.append(gradients.compute(stage, batch, 0.5, len(losses))["loss_action"])
            gradients.clip(settings.clip)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = settings.learning_rate
                optimizer.step()
                optimizer.zero_grad()

        figures = timed(options, update, 2, 6)
    seconds = figures["median_ms"] / 1000
    return figures | {
        **settings.model_dump(include={"batch_size", "draws", "gradient_checkpointing", "compile"}),
        "trained_weights": sum(weight.numel() for weight in trained),
        "samples_per_second": round(settings.batch_size / seconds, 1),
        "tflops": round(flops / seconds / 1e12, 1),
        "share_of_peak": round(flops / seconds / 1e12 / options.peak, 3),
        "losses": [round(float(loss), 3) for loss in losses],
    }


STORED = {"gradient_checkpointing": False, "batch_size": 12}
ROWS = {
    "pi05-graphed": partial(chunk, "pi05", "flow", "graphed"),
    "pi05-eager": partial(chunk, "pi05", "flow", "eager"),
    "smolvla-graphed": partial(chunk, "smolvla", "flow", "graphed"),
    "pi05-unimpa-graphed": partial(chunk, "pi05", "unimpa", "graphed"),
    "smolvla-uaor-graphed": partial(chunk, "smolvla", "flow", "graphed", uaor=True),
    "pi05-uaor-graphed": partial(chunk, "pi05", "flow", "graphed", uaor=True),
    "pi05-train": partial(training, "flow", {}),
    "pi05-unimpa-train": partial(training, "unimpa", {}),
    "pi05-compiled": partial(chunk, "pi05", "flow", "compiled"),
    "pi05-train-compiled": partial(training, "flow", {"compile": True}),
    "pi05-train-stored": partial(training, "flow", STORED | {"compile": True}),
    "smolvla-compiled": partial(chunk, "smolvla", "flow", "compiled"),
    "pi05-unimpa-compiled": partial(chunk, "pi05", "unimpa", "compiled"),
}


def measure(name: str, options: argparse.Namespace) -> dict:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.shrunken:
        raise RuntimeError("There is no GPU. Try the script out with --shrunken.")
    return ROWS[name](options) | {
        "device": device,
        "torch": str(torch.__version__),
        "shrunken": options.shrunken,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {' '.join(ROWS)}")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "gpu.json")
    parser.add_argument("--shrunken", action="store_true", help="tiny models, to try the script on a CPU")
    parser.add_argument("--profile", action="store_true", help="also print each row's slowest kernels")
    parser.add_argument(
        "--peak", type=float, default=989, help="dense bf16 TFLOP/s; by default an H100 SXM's"
    )
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    for row in given.rows or ROWS:
        try:  # A failed kernel spoils its process, and must not spoil the other rows.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(measure, row, given).result()
        except Exception:
            result = {"error": traceback.format_exc()[-4000:]}
        print(row, json.dumps(result, indent=1).replace("\\n", "\n"), flush=True)
        write_json(
            given.out, (json.loads(given.out.read_text()) if given.out.exists() else {}) | {row: result}
        )
