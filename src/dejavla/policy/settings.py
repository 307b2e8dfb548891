"""The settings that shape a policy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, create_model, model_validator

from dejavla.backbones import BACKBONES, Backbone
from dejavla.methods import BASELINE, METHODS
from dejavla.settings import Count, Settings

# Each backbone and method has a group of settings under its own name, as in --unimpa.gate.
GROUPS: dict[str, type[Settings]] = {
    **{name: backbone.settings_type for name, backbone in BACKBONES.items()},
    **{name: method.settings_type for name, method in METHODS.items()},
}


class _Core(Settings):
    method: str = "unimpa"
    """A method, or several joined by commas. `flow` is the backbone alone."""
    backbone: str = "tiny"
    """The network that the methods are added to."""
    image_size: Annotated[int, Field(ge=16, le=1024)] = 96
    """Pictures are resized to this many pixels a side."""
    chunk: Annotated[int, Field(ge=1, le=256)] = 16
    """Actions predicted at once."""
    execute: Count = 8
    """Actions of a chunk that run before the next is predicted."""
    flow_steps: Count = 10
    """Euler steps from noise to actions."""

    @property
    def methods(self) -> list[str]:
        """In a fixed order, without the baseline."""
        return sorted({name.strip() for name in self.method.split(",")} - {BASELINE})

    @property
    def unused_groups(self) -> set[str]:
        return set(GROUPS) - {self.backbone, *self.methods}

    @model_validator(mode="before")
    @classmethod
    def _backbone_defaults(cls, values: Any) -> Any:
        usual = cls.model_fields["backbone"].default
        backbone = BACKBONES.get(str(values.get("backbone", usual))) if isinstance(values, Mapping) else None
        return values if backbone is None else {**cls._defaults(backbone, values), **values}

    @classmethod
    def _defaults(cls, backbone: type[Backbone], values: Mapping[str, Any]) -> dict[str, Any]:
        methods = [METHODS.get(name.strip()) for name in str(values.get("method")).split(",")]
        layers = [*(method.defaults for method in methods if method), backbone.defaults]
        defaults = {
            name: value for layer in layers for name, value in layer.items() if name in cls.model_fields
        }
        if "execute" in defaults and isinstance(values.get("chunk"), int):
            defaults["execute"] = max(min(defaults["execute"], values["chunk"]), 1)
        return defaults

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.methods:
            if name not in METHODS:
                raise ValueError(
                    f"There is no method {name!r}. Choose from {', '.join([BASELINE, *METHODS])}."
                )
        if self.backbone not in BACKBONES:
            raise ValueError(f"There is no backbone {self.backbone!r}. Choose from {', '.join(BACKBONES)}.")
        if self.execute > self.chunk:
            raise ValueError(f"--execute is {self.execute}, but a chunk has {self.chunk} actions. Lower it.")
        for name in self.unused_groups:
            if getattr(self, name) != GROUPS[name]():
                raise ValueError(f"The run does not use {name}: drop the --{name}.* settings, or choose it.")
        return self


if TYPE_CHECKING:
    PolicySettings = _Core
else:
    _groups: dict[str, Any] = {name: (group, group()) for name, group in GROUPS.items()}
    PolicySettings = create_model("PolicySettings", __base__=_Core, __module__=__name__, **_groups)
