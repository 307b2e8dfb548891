"""Very small models and runs. Most need no training: random weights show the wiring just as well."""

import itertools
import json
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from encoders import shrunken_encoder
from shrunken import PRETRAINED, shrunken_checkpoint
from synthetic import random_recording
from torch import Tensor, nn

from dejavla.backbones import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.data import cache_folder, write_dataset
from dejavla.methods.base import Sample, Stage
from dejavla.methods.corpus import Corpus
from dejavla.policy import Policy, Run
from dejavla.policy.model import Model
from dejavla.policy.origin import Origin
from dejavla.policy.run import RunConfig, write_tensors
from dejavla.schema import ActionDimension, Observation, Recording, Robot, Segment
from dejavla.training import TrainSettings, job
from dejavla.training.samples import Sampler

SIZE, CHUNK, EXECUTE = 32, 8, 4
SETTINGS: dict[str, Any] = {
    "image_size": SIZE,
    "chunk": CHUNK,
    "execute": EXECUTE,
    "flow_steps": 2,
    "batch_size": 8,
    "draws": 2,
    "dtype": "float32",
    "tiny": {"width": 32, "expert_width": 32, "heads": 2, "head_size": 16, "channels": 8},
    "unimpa": {"world_width": 16, "feature_channels": 4, "pixel_size": 16, "memory_width": 16, "span": 4}
    | {"target_encoder": "own"},
}
_FRAMES = {"feature_channels": 4, "pixel_size": 16}
_MAPWAM_WIDTHS = {"planner_width": 32, "plan_width": 32, "progress_width": 32}
MEMORY_SETTINGS: dict[str, dict[str, Any]] = {
    "history": _FRAMES | {"width": 32, "stride": 2},
    "mapwam": _FRAMES
    | _MAPWAM_WIDTHS
    | {"planner_layers": 2, "planner_batch": 8, "plan_steps": 2, "writer": "none"},
    "xr1": {"width": 16, "layers": 1, "channels": 4, "pixel_size": 16, "code_dim": 8, "tokenizer_batch": 8},
}

# One action of each kind, and a state whose order differs from that of the actions.
ARM = Robot(
    cameras=("top", "wrist"),
    state_names=("speed", "x", "force"),
    actions=(
        ActionDimension("x", "absolute", anchor=1),
        ActionDimension("dy", "delta"),
        ActionDimension("yaw", "velocity"),
        ActionDimension("grip", "gripper"),
    ),
    fps=10,
)
TASKS = ("lift the cup", "push the box")


def arm_recording(index: int, length: int = 20, instruction: str = TASKS[0]) -> Recording:
    return random_recording(
        index, length, cameras=ARM.cameras, shape=(SIZE, SIZE), action_dim=4, instruction=instruction
    )


def arm_episodes() -> list[Recording]:
    """Two tasks in turn. One episode is shorter than a chunk, and one too long to be encoded at once."""
    lengths = (20, 14, 40, 5, 17, 11)
    return [arm_recording(100 + n, length, TASKS[n % 2]) for n, length in enumerate(lengths)]


def labelled_recording(index: int, lengths: Sequence[int], instruction: str = TASKS[0]) -> Recording:
    """Segments of these lengths, which take three labels in turn."""
    bounds = itertools.pairwise(np.cumsum([0, *lengths]).tolist())
    labels = itertools.cycle(("reach out", "press down", "go home"))
    segments = tuple(Segment(start, stop, next(labels)) for start, stop in bounds)
    return replace(arm_recording(index, sum(lengths), instruction), segments=segments)


def labelled_episodes() -> list[Recording]:
    lengths = ((12, 16, 9), (20, 1, 7, 8), (5,), (16, 16))
    return [labelled_recording(200 + n, each, TASKS[n % 2]) for n, each in enumerate(lengths)]


def observation_at(episode: Recording, step: int, /, **more: Any) -> Observation:
    images = {camera: episode.frame(camera, step) for camera in episode.cameras}
    return {"images": images, "state": episode.states[step], **more}


def settings_with(**changes: Any) -> dict[str, Any]:
    """The small settings. A group is merged with its changes."""
    methods = changes.get("method", "unimpa").split(",")
    small = SETTINGS | {name: group for name, group in MEMORY_SETTINGS.items() if name in methods}
    if changes.get("backbone") == "small":
        encoders = {"picture_encoder": shrunken_encoder("dinov2"), "text_encoder": shrunken_encoder("bert")}
        small["small"] = small["tiny"] | encoders
    merged = small | {
        name: small.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in changes.items()
    }
    if merged.get("backbone", "tiny") != "tiny":
        del merged["tiny"]
    if merged.get("backbone") in PRETRAINED:
        merged.setdefault("start_from", str(shrunken_checkpoint(merged["backbone"])))
    if "unimpa" not in methods:
        del merged["unimpa"]
    return merged


def corpus_of(
    episodes: Sequence[Recording],
    *,
    robot: Robot = ARM,
    scaling: Scaling | None = None,
    identities: Sequence[int] | None = None,
    skipped: Sequence[int] | None = None,
) -> Corpus:
    labels = tuple(dict.fromkeys(segment.label for episode in episodes for segment in episode.segments))
    layout = Layout(robot=robot, instructions=TASKS, image_size=SIZE, chunk=CHUNK, labels=labels)
    pictures = np.concatenate(
        [np.stack([episode.pictures[camera] for camera in robot.cameras], axis=1) for episode in episodes]
    )
    scaling = scaling or Scaling.fit(
        robot, [e.states for e in episodes], [e.actions for e in episodes], CHUNK
    )
    return Corpus(
        episodes,
        layout,
        scaling,
        lambda rows: pictures[rows],
        identities=identities or range(len(episodes)),
        skipped=skipped or [0] * len(episodes),
        scratch=cache_folder(),
    )


@torch.no_grad()
def wake(module: nn.Module) -> None:
    """Randomise the weights that start at zero, behind which a leak would hide."""
    for weight in module.parameters():
        if not weight.any():
            weight.normal_(std=0.5 * weight.shape[-1] ** -0.5)


@dataclass(frozen=True)
class Rig:
    """A model with random weights and filled banks, and the episodes that they hold."""

    settings: TrainSettings
    model: Model
    corpus: Corpus

    @property
    def config(self) -> RunConfig:
        policy, training = self.settings.split()
        return RunConfig(
            recorded_size=32,
            policy=policy,
            training=training,
            robot=self.corpus.layout.robot,
            instructions=TASKS,
            labels=self.corpus.layout.labels,
            data=("memory",),
            trained=tuple(episode.fingerprint for episode in self.corpus.episodes),
            held_out=(),
        )

    @property
    def policy(self) -> Policy:
        return Policy(self.config, self.model, self.corpus.scaling, torch.float32)

    def sample(self, rows: Sequence[int], corpus: Corpus | None = None) -> Sample:
        return Sampler(self.model).sample(corpus or self.corpus, np.array(rows))

    def figures(self, sample: Sample, progress: float = 0.0) -> dict[str, Tensor]:
        torch.manual_seed(0)
        return self.model.figures(sample, 2, progress)

    @torch.no_grad()
    def prepared(self, episodes: Sequence[Recording], identities: Sequence[int] | None = None) -> Corpus:
        """Other episodes, beside the same banks and statistics. By default the banks do not know them."""
        identities = identities or range(1000, 1000 + len(episodes))
        corpus = corpus_of(episodes, scaling=self.corpus.scaling, identities=identities)
        for method in self.model.methods:
            method.prepare(corpus)
        return corpus

    def save(self, folder: Path) -> Path:
        folder.mkdir()
        run = Run(folder)
        run.create(self.config, self.corpus.scaling)
        self.model.save_files(run.backbone_files)
        write_tensors(run.weights, self.model.state_dict())
        return folder


@torch.no_grad()
def make_rig(episodes: Sequence[Recording] | None = None, **changes: Any) -> Rig:
    settings = TrainSettings.parse(settings_with(**changes))
    corpus = corpus_of(episodes or arm_episodes())
    torch.manual_seed(0)
    origin = Origin.named_by(settings.model_dump())
    model = (origin.build(settings, corpus.layout)[0] if origin else Model(settings, corpus.layout)).eval()
    wake(model)
    for method in model.methods:
        for stage in method.stages(corpus):
            stage.begin()
            stage.finish()
        method.begin_policy(post_training=False)
        method.prepare(corpus)
    return Rig(settings, model, corpus)


def unit_noise(*leading: int, seed: int = 0) -> Tensor:
    return torch.randn(*leading, CHUNK, ARM.action_dim, generator=torch.Generator().manual_seed(seed))


def act(policy: Policy, episode: Recording, steps: int = 10, seed: int = 0) -> np.ndarray:
    """The actions of a new controller that is shown the episode's first steps."""
    controller = policy.start(episode.instruction, seed)
    return np.stack([controller.step(observation_at(episode, step)) for step in range(steps)])


def total_loss(figures: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([value for name, value in figures.items() if name.startswith("loss")]).sum()


@contextmanager
def no_report() -> Iterator[None]:
    """Leave out the scores and the page, which take longer than a short training."""
    with mock.patch.object(job, "_present"):
        yield


def train_small(data: Path | Sequence[Path], out: Path, **changes: Any) -> Path:
    limit = {} if "minutes" in changes else {"steps": 3}
    with no_report():
        return job.train(data, out, device="cpu", **settings_with(**limit | changes))


@contextmanager
def before_each_update(hook: Callable[[str, int], None]) -> Iterator[None]:
    """Call `hook` with the stage's name and the number of its updates so far in this block."""
    make_stages = job.make_stages

    def hooked(stage: Stage) -> Stage:
        updates = itertools.count()

        def figures(batch: Any, progress: float) -> dict[str, Tensor]:
            hook(stage.name, next(updates))
            return stage.figures(batch, progress)

        return replace(stage, figures=figures)

    with mock.patch.object(job, "make_stages", lambda *given: list(map(hooked, make_stages(*given)))):
        yield


@contextmanager
def interrupted(stage: str, update: int, number: int = signal.SIGINT) -> Iterator[None]:
    """Send this process a signal during that update, and expect the training to stop."""

    def hook(*position: Any) -> None:
        if position == (stage, update):
            signal.raise_signal(number)

    with before_each_update(hook), pytest.raises(KeyboardInterrupt):
        yield


def write_arm_dataset(folder: Path, episodes: Sequence[Recording] | None = None, robot: Robot = ARM) -> Path:
    write_dataset(folder, episodes or [arm_recording(n, 9 + n, TASKS[n % 2]) for n in range(5)], robot)
    return folder


def metrics_of(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Run(run).metrics.read_text().splitlines()]


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
