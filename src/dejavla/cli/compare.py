"""`dejavla compare`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from rich.console import RenderableType, group
from tyro.conf import DisallowNone, Positional, arg

import dejavla
from dejavla.cli.arguments import SUITE_HELP, Device, Json, Options, Perturb, Switch
from dejavla.cli.output import Result, plain, table
from dejavla.cli.reinjection import WithUAOR


@dataclass(frozen=True, kw_only=True)
class Command(WithUAOR):
    runs: Annotated[Positional[list[str]], arg(metavar="RUN RUN...")]
    """Runs' folders or LeRobot checkpoints."""
    env: Annotated[str, arg(metavar="SUITE", help=SUITE_HELP)]
    episodes: int = 20
    """Episodes of each task, for each run."""
    seed: int = 0
    """Chooses the layouts and the policies' noise."""
    perturb: Perturb = None
    execute: Annotated[DisallowNone[int | None], arg(help_behavior_hint="(default: each policy's)")] = None
    """Actions that run from each chunk."""
    uaor: Switch = False
    """Compare one run with itself under UAOR, and under UAOR's three controls."""
    options: Options = field(default_factory=dict)
    device: Device = None
    json: Json = False

    def run(self) -> Result:
        names = ("env", "episodes", "seed", "perturb", "execute", "options", "device")
        result = dejavla.compare(
            self.runs, uaor=self.switches, **{name: getattr(self, name) for name in names}
        )
        return result if self.json else _describe(result)


@group()
def _describe(result: Mapping[str, Any]) -> Iterator[RenderableType]:
    from dejavla.evaluation.html.wording import interval, percent

    def points(share: float | None) -> str:
        return "n/a" if share is None else f"{100 * share + 0.0:+.1f}"

    figures = ["Success", "95% interval", "Episodes"]
    rates = [
        (name, percent(run["success"]), interval(run), run["episodes"])
        for name, run in result["runs"].items()
    ]
    yield table(["Run", *figures], rates, figures=figures)
    yield plain("")
    figures = ["Points", "95% interval", "Won", "Lost", "p"]
    rows = [
        (
            each["run"],
            each["against"],
            points(each["difference"]),
            " to ".join(map(points, each["interval"] or [None])),
            each["won"],
            each["lost"],
            f"{each['adjusted_p_value']:.2g}",
        )
        for each in result["differences"]
    ]
    yield table(["Run", "Against", *figures], rows, figures=figures)
    adjusted = ", adjusted for the number of comparisons" * (len(rows) > 1)
    yield plain(
        f"\nWon and lost count the episodes that only one of the two solved. p is McNemar's{adjusted}."
    )
    clear = [each for each in result["differences"] if not each["within_noise"]]
    for each in clear:
        better, worse = (each["run"], each["against"])[:: 1 if each["difference"] > 0 else -1]
        yield plain(
            f"{better} is better than {worse}, by {100 * abs(each['difference']):.1f} points.", "bold"
        )
    if len(clear) < len(rows):
        which = (
            "Every other difference" if clear else "Every difference" if len(rows) > 1 else "The difference"
        )
        yield plain(f"{which} is within noise.", "bold")
