"""`dejavla eval`."""

from dataclasses import asdict, dataclass, field
from typing import Annotated

from tyro.conf import DisallowNone, arg

import dejavla
from dejavla.cli.arguments import DATA_HELP, SUITE_HELP, Device, Json, Options, Perturb, RunFolder
from dejavla.cli.output import Result
from dejavla.cli.reinjection import FIELDS, WithUAOR
from dejavla.cli.selecting import SelectionFlags, no_selection, selected


@dataclass(frozen=True, kw_only=True)
class Command(WithUAOR):
    folder: RunFolder
    env: Annotated[
        DisallowNone[str | None], arg(metavar="SUITE", help=SUITE_HELP, help_behavior_hint="(this or --data)")
    ] = None
    data: Annotated[
        DisallowNone[str | None], arg(metavar="DATA", help=DATA_HELP, help_behavior_hint="(this or --env)")
    ] = None
    episodes: Annotated[
        DisallowNone[int | None], arg(help_behavior_hint="(default: 20 with --env, all with --data)")
    ] = None
    """Episodes of each task. With --data, only those that the run did not train on count."""
    seed: int = 0
    """Chooses the layouts and the policy's noise."""
    perturb: Perturb = None
    videos: int = 1
    """Episodes filmed for each task. If they all succeed, the first failure is filmed too."""
    execute: Annotated[DisallowNone[int | None], arg(help_behavior_hint="(default: the policy's)")] = None
    """Actions that run from each chunk."""
    robot: Annotated[DisallowNone[str | None], arg(help_behavior_hint="(default: the one that fits)")] = None
    """One of a run's several robots."""
    options: Options = field(default_factory=dict)
    device: Device = None
    json: Json = False
    selection: SelectionFlags = field(default_factory=no_selection)

    def run(self) -> Result:
        from dejavla.cli.scores import describe_error, describe_success

        arguments = {
            name: value
            for name, value in asdict(self).items()
            if name not in ("folder", "json", "selection", *FIELDS)
        }
        result = dejavla.evaluate(self.folder, uaor=self.switches, **arguments, **selected(self.selection))
        if self.json:
            return result
        return describe_error(result) if self.env is None else describe_success(result)
