"""A run's folder."""

import json
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dejavla import files
from dejavla.backbones import BACKBONES, Layout
from dejavla.backbones.fleet import Member
from dejavla.backbones.scaling import Scaling
from dejavla.errors import UserError, reading
from dejavla.policy.settings import PolicySettings
from dejavla.schema import Robot
from dejavla.settings import Count, Settings, explain

FORMAT_VERSION = 1
CALIBRATION_FILE = "uaor.safetensors"  # Also in another program's checkpoint.


class RunConfig(Settings):
    dejavla_format: int = FORMAT_VERSION
    policy: PolicySettings
    training: dict[str, Any]  # The remaining flags of `dejavla train`.
    robot: Robot  # With several, the joint one.
    robot_name: str = "robot"  # If it is the only one.
    members: tuple[Member, ...] = ()  # The robots, if there are several.
    recorded_size: Count  # The height of the first camera's pictures in the data.
    recorded_shapes: dict[str, tuple[int, int]] = Field(default_factory=dict)  # By camera.
    instructions: tuple[str, ...]
    labels: tuple[str, ...] = ()  # Of the data's segments.
    data: tuple[str, ...]
    trained: tuple[str, ...]  # Fingerprints of episodes.
    held_out: tuple[str, ...]
    videos: tuple[str, ...] = ()

    @property
    def has_policy(self) -> bool:
        return bool(self.training.get("train_policy", True))

    @property
    def is_foreign(self) -> bool:
        """Whether it describes another program's checkpoint, which records no data, rate or action kinds."""
        return not self.training

    @property
    def robots(self) -> tuple[Member, ...]:
        own = Member(
            name=self.robot_name,
            robot=self.robot,
            instructions=self.instructions,
            recorded_size=self.recorded_size,
            recorded_shapes=self.recorded_shapes,
        )
        return self.members or (own,)

    @property
    def layout(self) -> Layout:
        policy = self.policy
        return Layout(
            robot=self.robot,
            instructions=self.instructions,
            image_size=policy.image_size,
            chunk=policy.chunk,
            labels=self.labels,
            members=self.members,
            framing=BACKBONES[policy.backbone].framing,
        )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"policy": self.policy.unused_groups})


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.statistics = self.path / "statistics.json"
        self.weights = self.path / "model.safetensors"
        self.backbone_files = self.path / "backbone"  # Such as a tokenizer.
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.calibration = self.path / CALIBRATION_FILE
        self.metrics = self.path / "metrics.jsonl"
        self.exhibits = self.path / "exhibits.json"
        self.evaluations = self.path / "evaluations"
        self.trials = self.path / "trials"  # Folders that `dejavla.record` wrote.
        self.report = self.path / "report.html"

    @cached_property
    def config(self) -> RunConfig:
        if not self.config_file.is_file():
            raise UserError(
                f"{self.path} is not a run: it has no config.json. Give the --out of `dejavla train`."
            )
        with reading(self.config_file):
            saved = json.loads(self.config_file.read_bytes())
            version = saved.get("dejavla_format")
        if version is None:
            raise UserError(f"{self.path} is not a dejavla run: its config.json has no dejavla_format.")
        if version != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {version}; this release reads {FORMAT_VERSION}. Upgrade."
            )
        with reading(self.config_file):
            try:
                return RunConfig.model_validate(saved)
            except ValidationError as error:
                raise ValueError(explain(error)) from None

    def create(self, config: RunConfig, scaling: Scaling) -> None:
        files.write_json(self.config_file, config.to_json())
        files.write_json(self.statistics, scaling.to_json())
        self.config = config

    def scaling(self) -> Scaling:
        robot, chunk = self.config.robot, self.config.policy.chunk
        with reading(self.statistics):
            saved = json.loads(self.statistics.read_bytes())
            if missing := [part.name for part in fields(Scaling) if part.name not in saved]:
                raise ValueError(f"it has no {missing}, only {sorted(saved)}")
            return Scaling.from_json(saved, robot, chunk)

    def load_weights(self, model: nn.Module) -> None:
        if not self.weights.exists() and self.checkpoint.exists():
            raise UserError(
                f"{self.path} has not finished training. Continue it with `dejavla train --resume`."
            )
        load_strictly(model, read_tensors(self.weights)[0], self.weights)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Save atomically, with JSON `notes` in the same file."""
    plain, stored = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        plain[name] = tensor.clone() if tensor.data_ptr() in stored else tensor  # It takes no tied weights.
        stored.add(tensor.data_ptr())
    with files.replacing(path) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode
        try:
            save_file(plain, draft, {"notes": json.dumps(notes)})
            draft.chmod(usual_mode)  # safetensors lets only the owner read its files.
        except SafetensorError as error:
            raise UserError(f"{path} could not be written ({error}). Free some space and resume.") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    with reading(path, SafetensorError), safe_open(path, "pt") as saved:
        names = saved.keys()
        notes = json.loads((saved.metadata() or {}).get("notes", "null"))
        return {name: saved.get_tensor(name) for name in names}, notes


def load_strictly(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """A missing, unused or misshapen weight is an error, and so is one that is not finite."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{path} is damaged: {name} is not finite. Restore it from a copy.")
    empty = {name: weight.dtype for name, weight in model.named_parameters() if weight.is_meta}
    tensors = {name: tensor.to(empty.get(name, tensor.dtype)) for name, tensor in tensors.items()}
    try:
        model.load_state_dict(tensors, assign=bool(empty))
    except RuntimeError as error:
        faults = " ".join(str(error).split()[5:])
        raise UserError(f"{path} does not fit the run's config.json. {faults[:1500]}") from None
