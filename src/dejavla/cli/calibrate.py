"""`dejavla calibrate`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import DisallowNone, Positional, arg

import dejavla
from dejavla.cli.arguments import DATA_HELP, Device, Json, RunFolder
from dejavla.cli.output import Result, table


@dataclass(frozen=True, kw_only=True)
class Command:
    folder: RunFolder
    data: Annotated[Positional[str], arg(metavar="DATA", help=DATA_HELP)]
    observations: int = 512
    """How many the thresholds are taken from."""
    robot: Annotated[DisallowNone[str | None], arg(help_behavior_hint="(default: the one that fits)")] = None
    """One of a run's several robots."""
    device: Device = None
    json: Json = False

    def run(self) -> Result:
        found = dejavla.calibrate(
            self.folder, self.data, observations=self.observations, robot=self.robot, device=self.device
        )
        if self.json:
            return found
        headings = ["Layer", "Mean entropy", "Threshold", "Fired"]
        columns = zip(found["layers"], found["entropy"], found["thresholds"], found["rates"], strict=True)
        rows = [(layer, f"{mean:.4f}", f"{limit:.4f}", f"{rate:.0%}") for layer, mean, limit, rate in columns]
        return table(headings, rows, figures=headings)
