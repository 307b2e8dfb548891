"""`dejavla inspect`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import RenderableType, group
from tyro.conf import Positional, arg

import dejavla
from dejavla.cli.arguments import DATA_HELP, Json
from dejavla.cli.output import Result, plain, table

_INSTRUCTIONS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Command:
    data: Annotated[Positional[str], arg(metavar="DATA", help=DATA_HELP)]
    json: Json = False

    def run(self) -> Result:
        summary = dejavla.inspect(self.data)
        return summary if self.json else _describe(summary)


@group()
def _describe(summary: Mapping[str, Any]) -> Iterator[RenderableType]:
    size = f"{summary['episodes']:,} episodes, {summary['frames']:,} frames at {summary['fps']:g} Hz"
    yield plain(f"{summary['format']}: {size}", "bold")
    yield plain(f"Cameras: {', '.join(summary['cameras']) or 'none'}")
    yield plain(f"State: {summary['state_dim']} numbers\n")
    yield table(
        ["Action", "Name", "Inferred kind", "Followed by state"],
        (
            (number, action["name"], action["kind"], "" if action["anchor"] is None else action["anchor"])
            for number, action in enumerate(summary["actions"])
        ),
        figures=["Action"],
    )

    instructions = summary["instructions"]
    yield plain(f"\nInstructions: {len(instructions):,}", "bold")
    yield from (plain(f"  {instruction}") for instruction in instructions[:_INSTRUCTIONS_SHOWN])
    if (hidden := len(instructions) - _INSTRUCTIONS_SHOWN) > 0:
        yield plain(f"  and {hidden:,} more, which --json lists", "dim")

    yield plain(f"\nProblems: {len(summary['problems']) or 'none'}", "bold")
    yield from (plain(f"  {problem}", "yellow") for problem in summary["problems"])
