"""The flags that choose what to take from a dataset, which every command that reads one shares."""

from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import arg

from dejavla.cli.flags import flags_for, given
from dejavla.data.selection import Selection

no_selection = flags_for(Selection)
if TYPE_CHECKING:
    SelectionFlags = Any
else:
    SelectionFlags = Annotated[no_selection, arg(name="")]


def selected(flags: Any) -> dict[str, Any]:
    return given(flags, Selection)
