"""A run's report: one page that needs no other file and no network."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dejavla.evaluation.html import wording
from dejavla.evaluation.html.curves import lanes, training_curves
from dejavla.evaluation.html.films import choose_films
from dejavla.evaluation.html.records import read_records
from dejavla.files import write_text
from dejavla.policy import Run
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
        lanes,
        wording.counted,
        wording.error_rows,
        wording.failures,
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
    saved = config.to_json()
    page = _TEMPLATES.get_template("page.html").render(
        name=folder.path.resolve().name,
        finished=folder.weights.exists(),
        config=config,
        settings={"Policy": list(_flags(saved["policy"])), "Training": list(_flags(saved["training"]))},
        records=records,
        films=choose_films(records.simulated, folder.evaluations),
        stages=training_curves(records.logs),
        version=version("dejavla"),
    )
    write_text(folder.report, page)
    return folder.report


def _flags(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Settings under the names of their flags, as in `tiny.expert-width`."""
    for name, value in settings.items():
        flag = prefix + name.replace("_", "-")
        if name in GROUPS and not prefix:
            yield from _flags(value, f"{flag}.")
        else:
            yield flag, value
