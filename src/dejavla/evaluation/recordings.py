"""Open recordings to score a run on, in the way in which it read those that it trained on."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dejavla.console import say
from dejavla.data import Dataset, Selection, open_selected
from dejavla.errors import UserError
from dejavla.policy.run import RunConfig

_CAMERAS = ("cameras", "rename_cameras", "swap_colours")
_COLUMNS = ("state", "action")


def open_recordings(config: RunConfig, source: str | Path, given: Mapping[str, Any]) -> Dataset:
    """`given` flags outrank the run's. Its cameras and columns are passed over if the data has others."""
    Selection.parse(given)
    trained_on = Path(source).resolve() in (Path(it).resolve() for it in config.data)
    names = [*_CAMERAS, *_COLUMNS, "action_lead", "instruction", *["fps"] * trained_on]
    saved = {name: config.training[name] for name in names if config.training.get(name) and name not in given}

    def attempt(without: tuple[str, ...]) -> Dataset:
        repeated = {name: value for name, value in saved.items() if name not in without}
        dataset = open_selected(source, Selection.parse({**repeated, **given}), [source, *config.data])
        if repeated:
            say(f"As in training: {', '.join('--' + name.replace('_', '-') for name in repeated)}.")
        return dataset

    for without in ((), _CAMERAS, _COLUMNS) if saved.keys() & {*_CAMERAS, *_COLUMNS} else ():
        with suppress(UserError):
            return attempt(without)
    return attempt((*_CAMERAS, *_COLUMNS))
