"""UAOR's switches."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dejavla.errors import UserError
from dejavla.settings import Count, Settings, Weight

Share = Annotated[float, Field(ge=0, le=1)]
Layer = Annotated[int, Field(ge=0)]

TRACE_KEY = "uaor"  # In a controller's trace.
AWARE = {"trigger": "soft", "depth": "ramp", "select": "instruction", "write": "read_rows"}


class UAORSettings(Settings):
    """How UAOR reinjects the observation. Giving any of these switches it on."""

    trigger: Literal["entropy", "always", "random", "off", "confident", "soft"] = "entropy"
    """When a layer fires. off only measures; soft always does, in proportion to the entropy."""
    content: Literal[
        "observation", "instruction", "observation+instruction", "other_episode", "gaussian", "none"
    ] = "observation"
    """What is looked up. none only scales the feed-forward output down."""
    retrieval: Literal["linear", "mean", "softmax"] = "linear"
    """How rows are weighted: by dot product, equally, or by a softmax of cosines."""
    merge: Literal["blend", "add"] = "blend"
    """blend replaces a share of the feed-forward output; add puts the whole lookup on top of it."""
    alpha: Share = 0.05
    """The share that is replaced."""
    rate: Share = 0.2
    """Thresholds are set so that this share of the readings fires."""
    thresholds: Literal["per_layer", "pooled"] = "per_layer"
    """One threshold for each layer, or one for all as in the paper."""
    gamma: Weight | None = None
    """A fixed threshold for all layers, in place of calibrated ones. Entropy runs from 0 to 1."""
    random_rates: tuple[Share, ...] | None = None
    """For the random trigger, each read layer's rate. By default, what its threshold gives."""
    warm_up: Count = 4
    """Without a calibration: passes that are only measured, before thresholds follow from them."""
    first_layer: Layer = 0
    """The first layer that is read, counted from 0."""
    last_layer: Layer | None = None
    """The last layer that is read. By default, the last whose firing can change the result."""
    once: bool = False
    """Fire at most once in a pass."""
    use_state: bool = True
    """Count the state's token as part of the observation."""
    center: bool = False
    """Subtract the mean from the rows that are looked up."""
    read: Literal["last_valid", "last_row"] = "last_valid"
    """Whose entropy counts. last_row may be padding, as in the authors' first code."""
    write: Literal["all", "read_rows"] = "all"
    """Which rows take the lookup."""
    depth: Literal["flat", "ramp"] = "flat"
    """ramp lets the share grow with the layer's depth."""
    select: Literal["all", "instruction"] = "all"
    """instruction weights the looked-up rows by their likeness to the instruction."""
    lens: Literal["shared", "final"] = "shared"
    """Without a vocabulary: the head that was fitted to all layers, or to the last alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.random_rates is not None and self.trigger != "random":
            raise ValueError("random_rates is for the random trigger. Choose that, or leave them out.")
        return self

    @classmethod
    def of(cls, given: "Switches") -> "UAORSettings | None":
        """None if UAOR is off."""
        if isinstance(given, Mapping):
            return cls.parse(given)
        if isinstance(given, UAORSettings):
            return given
        if given not in (None, False, True):
            raise UserError(
                f"uaor is {given!r}; it must be True, False or settings such as {{'alpha': 0.1}}."
            )
        return cls() if given else None

    @property
    def changed(self) -> dict[str, Any]:
        """Those that differ from the defaults, as plain values."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def window(self, deepest: int) -> range:
        """The layers to read, where `deepest` is the last one whose firing can matter."""
        if deepest < 0:
            raise UserError("This model has too few layers for UAOR to change its result. Run it without.")
        last = deepest if self.last_layer is None else self.last_layer
        if not self.first_layer <= last <= deepest:
            raise UserError(
                f"UAOR is to read layers {self.first_layer} to {last}, but in this model only a firing at "
                f"0 to {deepest} can change the result. Choose first_layer and last_layer among those."
            )
        window = range(self.first_layer, last + 1)
        if self.random_rates is not None and len(self.random_rates) != len(window):
            raise UserError(f"random_rates has {len(self.random_rates)} rates for {len(window)} read layers.")
        return window


Switches = bool | Mapping[str, Any] | UAORSettings | None
