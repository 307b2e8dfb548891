"""`dejavla report`."""

from dataclasses import dataclass

import dejavla
from dejavla.cli.arguments import RunFolder


@dataclass(frozen=True, kw_only=True)
class Command:
    folder: RunFolder

    def run(self) -> str:
        return str(dejavla.report(self.folder))
