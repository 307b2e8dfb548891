"""Results on standard output. Users' text reaches it through `plain`, so it is never read as markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from dejavla.errors import visible

Result = RenderableType | Mapping[str, Any]


def show(result: Result) -> None:
    """A mapping is printed as JSON, and a string as one unbroken line."""
    console = Console(markup=False, highlight=False, emoji=False)
    if isinstance(result, Mapping):
        console.out(json.dumps(result, allow_nan=False))
    elif isinstance(result, str):
        console.out(visible(result))
    else:
        console.print(result)


def plain(value: object, style: str = "") -> Text:
    return Text(visible(str(value)), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, figures: Sequence[str] = ()) -> Table:
    """The columns named in `figures` are aligned to the right. Long text is folded, never cut."""
    columns = [
        Column(heading, justify="right" if heading in figures else "left", overflow="fold")
        for heading in headings
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        result.add_row(*map(plain, row))
    return result
