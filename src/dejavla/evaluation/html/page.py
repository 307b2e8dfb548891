"""A run's report: one page that needs no other file and no network."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dejavla.evaluation.html import wording
from dejavla.evaluation.html.curves import lanes, training_curves
from dejavla.evaluation.html.entropy import entropy_map
from dejavla.evaluation.html.films import choose_films
from dejavla.evaluation.html.records import read_records
from dejavla.evaluation.html.trials import summarise_trials
from dejavla.files import write_text
from dejavla.policy.run import Run, RunConfig
from dejavla.policy.settings import GROUPS

_TEMPLATES = Environment(
    loader=PackageLoader("dejavla.evaluation.html"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    function.__name__: function
    for function in (
        entropy_map,
        lanes,
        wording.counted,
        wording.error_rows,
        wording.failures,
        wording.group_scores,
        wording.interval,
        wording.number,
        wording.percent,
        wording.value_text,
        wording.words,
    )
}


def report(run: str | Path) -> Path:
    """Write the run's `report.html` from the files in its folder, and return its path."""
    folder = Run(run)
    config = folder.config
    records = read_records(folder)
    trials = [summarise_trials(name, outcomes) for name, outcomes in records.trials.items()]
    films = choose_films([*trials, *records.simulated], folder.evaluations)
    page = _TEMPLATES.get_template("page.html").render(
        name=folder.path.resolve().name,
        finished=folder.weights.exists(),
        config=config,
        settings=_flags(config),
        records=records,
        trials=trials,
        trial_films=films[: len(trials)],
        films=films[len(trials) :],
        stages=training_curves(records.logs),
        version=version("dejavla"),
    )
    write_text(folder.report, page)
    return folder.report


def _flags(config: RunConfig) -> dict[str, dict[str, Any]]:
    """The run's settings by heading, each under the name of its flag."""

    def named(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return {f"--{prefix}{name}".replace("_", "-"): value for name, value in settings.items()}

    policy = config.to_json()["policy"]
    groups = {name: named(policy.pop(name), f"{name}.") for name in GROUPS if name in policy}
    return {"Policy": named(policy), "Training": named(config.training), **groups}
