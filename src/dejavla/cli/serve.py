"""`dejavla serve`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import DisallowNone, arg

from dejavla.cli.arguments import Device, RunFolder, Switch
from dejavla.cli.flags import flags_for, given
from dejavla.cli.reinjection import WithUAOR
from dejavla.serving import ServeSettings, serve

if TYPE_CHECKING:
    Flags = Any
else:
    Flags = flags_for(ServeSettings)


@dataclass(frozen=True, kw_only=True)
class Command(WithUAOR):
    folder: RunFolder
    device: Device = None
    dtype: Annotated[
        DisallowNone[Literal["float32", "bfloat16"] | None], arg(help_behavior_hint="(default: float32)")
    ] = None
    """The precision of matrix products."""
    robot: Annotated[DisallowNone[str | None], arg(metavar="NAME", help_behavior_hint="")] = None
    """Of a run with several robots, the one for clients that name none."""
    compile: Switch = False
    """Spend the start on torch.compile, for faster chunks."""
    settings: Annotated[Flags, arg(name="")] = field(default_factory=lambda: Flags())

    def run(self) -> None:
        serve(
            self.folder,
            device=self.device,
            dtype=self.dtype,
            robot=self.robot,
            compile=self.compile,
            uaor=self.switches,
            **given(self.settings, ServeSettings),
        )
