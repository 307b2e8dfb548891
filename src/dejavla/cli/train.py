"""`dejavla train`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from dejavla.cli.arguments import DATA_HELP, Device, Switch
from dejavla.cli.flags import flags_for, given
from dejavla.training import TrainSettings, train

if TYPE_CHECKING:
    Flags = Any
else:
    Flags = flags_for(TrainSettings)


@dataclass(frozen=True, kw_only=True)
class Command:
    data: Annotated[
        Positional[tuple[str, ...]],
        arg(metavar="DATA [DATA ...]", help=DATA_HELP, help_behavior_hint="(required)"),
    ]
    out: Annotated[str, arg(metavar="RUN")]
    """The run's folder."""
    resume: Switch = False
    """Go on with the run in that folder, if there is one. Its saved settings hold."""
    overwrite: Switch = False
    """Replace a run in that folder."""
    device: Device = None
    settings: Annotated[Flags, arg(name="")] = field(default_factory=lambda: Flags())

    def run(self) -> None:
        settings = given(self.settings, TrainSettings)
        train(
            self.data, self.out, resume=self.resume, overwrite=self.overwrite, device=self.device, **settings
        )
