"""`dejavla inspect`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from rich.console import RenderableType, group
from tyro.conf import DisallowNone, Positional, arg

import dejavla
from dejavla.cli.arguments import DATA_HELP, Json, Switch
from dejavla.cli.output import Result, plain, table
from dejavla.cli.selecting import SelectionFlags, no_selection, selected
from dejavla.console import say
from dejavla.errors import UserError

_INSTRUCTIONS_SHOWN = 20
_PAGE = "inspection.html"


@dataclass(frozen=True, kw_only=True)
class Command:
    data: Annotated[Positional[str], arg(metavar="DATA", help=DATA_HELP)]
    html: Annotated[DisallowNone[tuple[str, ...] | None], arg(metavar="[FILE]", help_behavior_hint="")] = None
    """Also write a page that plays episodes beside their actions, by default inspection.html."""
    thorough: Switch = False
    """Decode every picture, and not just a sample."""
    json: Json = False
    selection: SelectionFlags = field(default_factory=no_selection)

    def run(self) -> Result:
        if self.html and len(self.html) > 1:
            raise UserError("--html takes one file. Put DATA before the flags.")
        page = None if self.html is None else (*self.html, _PAGE)[0]
        summary = dejavla.inspect(self.data, html=page, thorough=self.thorough, **selected(self.selection))
        if page:
            say(f"Page: {page}")
        return summary if self.json else _describe(summary)


@group()
def _describe(summary: Mapping[str, Any]) -> Iterator[RenderableType]:
    rate = f"at {summary['fps']:g} Hz" if summary["fps"] else "at an unknown rate"
    yield plain(
        f"{summary['format']}: {summary['episodes']:,} episodes, {summary['frames']:,} frames {rate}", "bold"
    )
    sizes = {name: ", ".join(f"{w}x{h}" for h, w in it) for name, it in summary["picture_sizes"].items()}
    cameras = [f"{name} ({sizes[name]})" if name in sizes else name for name in summary["cameras"]]
    yield plain(f"Cameras: {', '.join(cameras) or 'none'}")
    yield plain(f"State: {summary['state_dim']} numbers\n")
    if summary["actions"]:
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
    for problem in summary["problems"]:
        stops = problem in summary["faults"]
        yield plain(f"{'!' if stops else '-'} {problem}", "red" if stops else "yellow")
    if summary["faults"]:
        yield plain("Those marked ! stop training.", "bold")
    if summary["cameras"]:
        yield plain(f"Episodes whose pictures were viewed: {summary['episodes_viewed']:,}.", "dim")
