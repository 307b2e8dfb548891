"""`dejavla demo`."""

from dataclasses import dataclass
from pathlib import Path

from dejavla.cli.arguments import Switch


@dataclass(frozen=True, kw_only=True)
class Command:
    out: Path = Path("runs/demo")
    """The folder for all that the demo writes."""
    overwrite: Switch = False
    """Replace an earlier demo in that folder."""

    def run(self) -> None:
        from dejavla.demo import demo

        demo(self.out, self.overwrite)
