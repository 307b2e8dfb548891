"""The options that all memory tasks take."""

from dataclasses import dataclass
from numbers import Real

from dejavla.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Options:
    image_size: int = 96
    labels: str = "full"  # "full" labels name the answer; "coarse" ones do not.
    park: str = "always"  # When the expert parks: "always", or only before "decisions" that need memory.
    strict: bool = False  # Demand a return to park between segments, and erase what could serve as a note.
    hide_cards: bool = False  # In `press_count`, show the cards only at the start. Other tasks have none.
    expert_noise: float = 0.0  # Deviation of the noise on executed moves, as a share of the largest move.

    def __post_init__(self) -> None:
        for name, choices in {
            "labels": ("full", "coarse"),
            "park": ("always", "decisions"),
            "strict": (False, True),
            "hide_cards": (False, True),
        }.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} cannot be {value!r}. Choose {choices[0]!r} or {choices[1]!r}.")
        if not isinstance(self.image_size, int) or self.image_size < 1:
            raise UserError(f"image_size cannot be {self.image_size!r}. Give a number of pixels, such as 96.")
        noise = self.expert_noise
        if isinstance(noise, bool) or not isinstance(noise, Real) or not 0 <= noise <= 1:
            raise UserError(
                f"expert_noise cannot be {noise!r}. Give a share of the largest move, such as 0.15."
            )
        if self.strict and self.park == "decisions":
            raise UserError("strict demands a return to park after every segment. Use it with park='always'.")
