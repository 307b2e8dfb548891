"""`dejavla convert`."""

from dataclasses import dataclass, field
from typing import Annotated

from tyro.conf import DisallowNone, Positional, arg

import dejavla
from dejavla.cli.arguments import DATA_HELP, Switch
from dejavla.cli.selecting import SelectionFlags, no_selection, selected


@dataclass(frozen=True, kw_only=True)
class Command:
    data: Annotated[Positional[str], arg(metavar="DATA", help=DATA_HELP)]
    out: Annotated[str, arg(metavar="DIR")]
    """The folder of the new LeRobot v3.0 dataset."""
    image_size: Annotated[DisallowNone[int | None], arg(help_behavior_hint="(default: as recorded)")] = None
    """Pixels on the shorter side of each picture."""
    overwrite: Switch = False
    """Replace a dataset in that folder."""
    selection: SelectionFlags = field(default_factory=no_selection)

    def run(self) -> None:
        selection = selected(self.selection)
        dejavla.convert(
            self.data, self.out, image_size=self.image_size, overwrite=self.overwrite, **selection
        )
