"""Evaluations as tables for the terminal, in the report's words."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType, group

from dejavla.cli.output import plain, table
from dejavla.evaluation.html.wording import (
    counted,
    error_rows,
    failures,
    group_scores,
    interval,
    number,
    percent,
)


@group()
def describe_success(result: Mapping[str, Any]) -> Iterator[RenderableType]:
    figures = ["Success", "95% interval", "Episodes", "Errors"]
    rows = [
        (name, percent(task["success"]), interval(task), task["episodes"], task["errors"], failures(task))
        for name, task in result["tasks"].items()
    ]
    yield table(["Task", *figures, "Failures"], rows, figures=figures)
    yield plain(
        f"\n{result['suite']}: {percent(result['success'])} success over "
        f"{counted(result['episodes'], 'episode')} (95% interval {interval(result)}).",
        "bold",
    )
    if "groups" in result:
        yield plain(group_scores(result), "bold")
    if result["errors"]:
        yield plain(f"Not scored: {counted(result['errors'], 'episode')} in which the simulator crashed.")


@group()
def describe_error(score: Mapping[str, Any]) -> Iterator[RenderableType]:
    figures = ["Mean squared error", "Against best trivial"]
    rows = [(row.label, number(row.mse), row.ratio) for row in error_rows(score)]
    yield table(["Predictor", *figures], rows, figures=figures)
    yield plain(
        f"\nThe next {score['horizon']} actions in the data's own units, "
        f"at {counted(score['moments'], 'moment')} of {counted(score['episodes'], 'unseen episode')}. "
        "Lower is better."
    )
