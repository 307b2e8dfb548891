"""Finding what would spoil training, before training does."""

from dejavla.data.doctor.examining import Diagnosis, examine, require_sound

__all__ = ["Diagnosis", "examine", "require_sound"]
