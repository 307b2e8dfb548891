"""Settings as flags that tell whether they were given, since a resumed run must tell that from a default."""

from dataclasses import field, make_dataclass
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from tyro.conf import DisallowNone, arg

from dejavla.settings import Settings

_SPELLINGS = {"start_from": "from"}  # Python keeps these words for itself.


def flags_for(settings: type[Settings]) -> type:
    """A dataclass with the fields and groups of `settings`, each None unless it is given."""
    fields = [(name, *_flag(info, _SPELLINGS.get(name))) for name, info in settings.model_fields.items()]
    return make_dataclass(
        settings.__name__, fields, frozen=True, namespace={"__doc__": settings.__doc__ or " "}
    )


def given(flags: Any, settings: type[Settings]) -> dict[str, Any]:
    """The values that were given, with a mapping for each group that has any."""
    values = {}
    for name, info in settings.model_fields.items():
        value = getattr(flags, name)
        if isinstance(info.default, Settings):
            value = given(value, type(info.default)) or None
        if value is not None:
            values[name] = value
    return values


def _flag(info: FieldInfo, name: str | None) -> tuple[Any, Any]:
    default = info.get_default(call_default_factory=True)
    if isinstance(default, Settings):
        group = flags_for(type(default))
        return group, field(default=group())
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
    hint = "" if default in (None, {}, ()) else f"(default: {shown})"
    kind: Any = info.annotation
    described = arg(name=name, help=info.description, help_behavior_hint=hint)
    return Annotated[kind | None, DisallowNone, described], field(default=None)
