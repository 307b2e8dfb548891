"""Every setting of a training run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from accelerate.utils import parse_flag_from_env
from pydantic import Field, model_validator

from dejavla.backbones import Backbone
from dejavla.data import Selection
from dejavla.errors import UserError
from dejavla.policy.run import RunConfig
from dejavla.policy.settings import PolicySettings
from dejavla.settings import Count, Fraction, Positive, Settings, Weight

# They leave the result alone, so a resumed run may change them.
_CHANGEABLE = {"accumulate", "gradient_checkpointing", "compile", "fsdp", "save_every", "track"}
_LORA_RATE = 3e-4  # On a pretrained backbone, whose own rate is far too low for adapters.


class TrainSettings(Selection, PolicySettings):
    start_from: str | None = None
    """A run, a LeRobot checkpoint or a bare VLM to start from, by folder or hub id. Its settings hold."""
    statistics: Literal["auto", "checkpoint", "data"] = "auto"
    """With --from, whose statistics scale the numbers; auto keeps the checkpoint's if they suit the data."""
    minutes: Positive | None = None
    """Time from the decoded frames to the saved policy, all stages included."""
    steps: Count | None = None
    """Policy updates; other stages scale with it. With neither limit, the amount of data decides."""
    holdout: Fraction = 0.1
    """Share of the episodes kept out of training and scored."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the initial weights, the split and the order of samples."""
    batch_size: Count = 64
    """Observations in each update, over all processes."""
    accumulate: Count = 1
    """Each process takes its part of a batch in so many passes. The result is the same, in less memory."""
    gradient_checkpointing: bool = False
    """Work the trunk's activations out again in the backward pass, to save memory."""
    compile: bool = False
    """Compile the backbone's layers, which pays on a GPU after the first minute."""
    fsdp: bool = Field(default_factory=lambda: parse_flag_from_env("ACCELERATE_USE_FSDP"))
    """Under a launcher, give each process a shard of the large weights, not a copy."""
    draws: Count = 4
    """Noise draws for each observation."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon orthogonalises the updates of weight matrices, and leaves the rest to AdamW."""
    learning_rate: Positive = 3e-3
    """The peak rate, which falls in a straight line to zero."""
    method_rate: Positive | None = None
    """The peak rate of the methods' parts, if not that. Beside pretrained weights they need a higher one."""
    warmup: Fraction = 0.03
    """Share of each stage over which the rate rises."""
    weight_decay: Weight = 0.05
    """Decoupled decay of weight matrices."""
    clip: Positive = 1.0
    """Largest gradient norm."""
    average: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the weights with this decay, such as 0.999, and end each stage with it."""
    freeze: tuple[str, ...] = ()
    """Parts or weights that do not train, by name, as in backbone.reader or 'backbone.*.layers.0'."""
    lora: Count | None = None
    """Freeze the bulk of the backbone and train adapters of this rank, which are merged in at the end."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by this over its rank. By default, the rank."""
    lora_parts: tuple[str, ...] = ()
    """The parts whose linear layers get adapters, named as for --freeze. By default, the backbone's trunk."""
    robots: tuple[str, ...] = ()
    """A robot's name for each DATA with actions. By default, alike ones share their first folder's name."""
    weights: tuple[Positive, ...] = ()
    """How often to draw from each DATA. By default, each robot and video by the root of its frames."""
    target: tuple[str, ...] = ()
    """The robots that post-training draws from. By default, all."""
    post_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """Post-training's share of the policy's. By default 0, or 0.15 if --target or a method asks."""
    post_rate: Positive = 0.3
    """Post-training's learning rate, as a multiple of the run's."""
    train_policy: bool = True
    """Without it, only the methods' own stages run, and the result serves as a --from."""
    trim_idle: bool = True
    """Skip the start of an episode while nothing moves, so that the policy does not learn to wait."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of matrix products; auto is bfloat16 where the hardware has it."""
    save_every: Positive | None = None
    """Seconds between checkpoints. By default 60, or more if saving would take over 5% of the time."""
    track: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also log to these."""

    @classmethod
    def _defaults(cls, backbone: type[Backbone], values: Mapping[str, Any]) -> dict[str, Any]:
        adapts = backbone.pretrained and values.get("lora")
        return super()._defaults(backbone, values) | ({"learning_rate": _LORA_RATE} if adapts else {})

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.minutes is not None and self.steps is not None:
            raise ValueError("Give either --minutes or --steps, not both.")
        if not self.lora and (self.lora_alpha or self.lora_parts):
            raise ValueError("--lora-alpha and --lora-parts need a rank, as in --lora 16.")
        return self

    def split(self) -> tuple[PolicySettings, dict[str, Any]]:
        """What shapes the policy, and the rest, as a run's config holds them."""
        shaping = set(PolicySettings.model_fields)
        return PolicySettings.parse(self.model_dump(include=shaping)), self.model_dump(exclude=shaping)

    @classmethod
    def of_run(cls, config: RunConfig) -> Self:
        return cls.parse(config.policy.model_dump() | config.training)

    def resumed(self, given: Mapping[str, Any]) -> Self:
        """Refuse given settings that would change the result, and take the others."""
        saved = self.model_dump()
        groups = {
            name: saved[name] | dict(value)
            for name, value in given.items()
            if isinstance(getattr(self, name, None), Settings) and isinstance(value, Mapping)
        }
        limits = {"minutes": None, "steps": None} if given.keys() & {"minutes", "steps"} else {}
        now = self.parse({**saved, **limits, **given, **groups})
        for name, value in now.model_dump(exclude=_CHANGEABLE).items():
            if value != saved[name]:
                raise UserError(
                    f"A resumed run keeps its settings, but {name} was {saved[name]!r} and is now "
                    f"{given.get(name)!r}. Leave the setting out, or start a new run."
                )
        return now
