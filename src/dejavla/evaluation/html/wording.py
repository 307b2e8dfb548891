"""Scores in words and figures, the same in the report and on the terminal."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

_NO_FIGURE = "n/a"


@dataclass(frozen=True)
class ErrorRow:
    role: Literal["policy", "control", "trivial"]
    label: str
    mse: float
    ratio: str  # To the best trivial predictor's error.


def error_rows(score: Mapping[str, Any]) -> list[ErrorRow]:
    """The policy, its controls, and the trivial predictors from best to worst."""

    def row(role: Literal["policy", "control", "trivial"], label: str, mse: float) -> ErrorRow:
        ratio = f"{mse / score['baseline_mse']:,.2f}x" if score["baseline_mse"] else _NO_FIGURE
        return ErrorRow(role, label, mse, ratio)

    baselines = sorted(score["baselines"].items(), key=lambda item: item[1])
    return [
        row("policy", "Policy", score["mse"]),
        *(row("control", f"Policy, {words(name)}", mse) for name, mse in score["controls"].items()),
        *(row("trivial", f"Trivial: {words(name)}", mse) for name, mse in baselines),
    ]


def percent(share: float | None) -> str:
    return _NO_FIGURE if share is None else f"{share:.1%}"


def interval(rate: Mapping[str, Any]) -> str:
    return " to ".join(map(percent, rate["interval"] or [None]))


def failures(task: Mapping[str, Any]) -> str:
    return ", ".join(f"{words(reason)} {count}" for reason, count in Counter(task["failures"]).most_common())


def number(value: float) -> str:
    """Four significant digits, and no exponent for values that a robot is likely to have."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def group_scores(result: Mapping[str, Any]) -> str:
    groups = ", ".join(f"{words(name)} {percent(rate['success'])}" for name, rate in result["groups"].items())
    return f"Mean of the groups: {percent(result['group_mean'])} ({groups})."


def words(name: str) -> str:
    return name.replace("_", " ")


def value_text(value: Any) -> str:
    """Any value that JSON can hold."""
    match value:
        case None | [] | "":
            return "none"
        case bool():
            return "yes" if value else "no"
        case float():
            return number(value)
        case list() | tuple():
            return ", ".join(map(value_text, value))
        case dict():
            return value_text([f"{key} {value_text(each)}" for key, each in value.items()])
    return str(value)
