"""The methods' exhibits as a file of the run, so that the report can be drawn again without the data."""

from collections.abc import Sequence
from typing import Any

from dejavla.files import png_text, write_json
from dejavla.policy import Run
from dejavla.schema import Exhibit, Gallery


def save_exhibits(run: Run, exhibits: Sequence[Exhibit]) -> None:
    write_json(run.exhibits, [_plain(exhibit) for exhibit in exhibits])


def _plain(exhibit: Exhibit) -> dict[str, Any]:
    text = {"title": exhibit.title, "caption": exhibit.caption}
    if isinstance(exhibit, Gallery):
        rows = {
            label: [png_text(picture) for picture in pictures] for label, pictures in exhibit.rows.items()
        }
        return {"kind": "gallery", **text, "columns": list(exhibit.columns), "rows": rows}
    curves = {name: [round(float(value), 4) for value in values] for name, values in exhibit.curves.items()}
    events = {name: [bool(flag) for flag in flags] for name, flags in exhibit.events.items()}
    return {"kind": "timeline", **text, "curves": curves, "events": events}
