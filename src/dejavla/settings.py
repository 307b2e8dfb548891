"""The base of all settings: frozen, checked on entry, and turned into flags by the command line."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dejavla.errors import UserError

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """One sentence for each setting that was refused."""
    sentences = []
    for fault in error.errors():
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            sentences.append(f"There is no setting {name!r}; `dejavla train --help` lists them.")
        elif fault["type"] == "value_error":
            sentences.append(str(fault["ctx"]["error"]))
        elif fault["type"] == "missing":
            sentences.append(f"{name} is missing.")
        else:
            sentences.append(f"{name} is {fault['input']!r}: {fault['msg'].lower()}.")
    return " ".join(sentences)
