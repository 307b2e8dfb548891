"""`dejavla collect`."""

from dataclasses import asdict, dataclass, field
from typing import Annotated

from tyro.conf import Positional, arg

import dejavla
from dejavla.cli.arguments import SUITE_HELP, Options, Switch


@dataclass(frozen=True, kw_only=True)
class Command:
    suite: Annotated[Positional[str], arg(metavar="SUITE", help=SUITE_HELP)]
    out: Annotated[str, arg(metavar="DIR")]
    """The folder of the new LeRobot dataset."""
    episodes: int = 50
    """Successful demonstrations of each task."""
    seed: int = 0
    """Chooses the layouts."""
    image_size: int = 96
    """Pixels a side of each picture."""
    options: Options = field(default_factory=dict)
    overwrite: Switch = False
    """Replace a dataset in that folder."""

    def run(self) -> None:
        dejavla.collect(**asdict(self))
