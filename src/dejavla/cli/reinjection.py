"""UAOR's flags, for the commands that run a policy."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import arg

from dejavla.cli.arguments import Switch
from dejavla.cli.flags import flags_for, given
from dejavla.uaor.settings import UAORSettings

if TYPE_CHECKING:
    Flags = Any
else:
    Flags = flags_for(UAORSettings)

FIELDS = ("uaor", "uaor_flags")


@dataclass(frozen=True, kw_only=True)
class WithUAOR:
    uaor: Switch = False
    """Reinject the observation where a layer is uncertain."""
    uaor_flags: Annotated[Flags, arg(name="uaor")] = field(default_factory=lambda: Flags())

    @property
    def switches(self) -> bool | dict[str, Any]:
        """As `load` takes them."""
        return given(self.uaor_flags, UAORSettings) or self.uaor
