"""What a robot can commit to, and judges of those commitments. There is no physics here."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Failure = Literal["wrong_choice", "wrong_count", "repeat", "dropped", "timeout", "not_parked"]
Option = TypeVar("Option", bound=Hashable)


@dataclass(frozen=True)
class Pick:
    part: str


@dataclass(frozen=True)
class Place:
    """A picked part has come to rest, released."""

    part: str
    spot: str | None  # None if it lies on no spot.


@dataclass(frozen=True)
class Press:
    button: str


@dataclass(frozen=True)
class Try:
    """A guess at a combination."""

    option: Hashable


Event = Pick | Place | Press | Try


class Rules(ABC):
    """The judge of one episode. Its first verdict is final."""

    def __init__(self) -> None:
        self.progress = 0  # Steps of the task completed.
        self.outcome: Failure | Literal["success"] | None = None

    def judge(self, event: Event) -> None:
        if self.outcome is None:
            self._judge(event)

    def fail(self, reason: Failure) -> None:
        self.outcome = self.outcome or reason

    @abstractmethod
    def _judge(self, event: Event) -> None: ...


class Procedure(Rules):
    """A fixed sequence of placements and presses.

    `origins` lets the part of the present step be set down again where it was taken from, as after a
    slipped grasp. So may it be between spots, unless `loose` gives that a failure reason.
    """

    def __init__(
        self, steps: Sequence[Place | Press], origins: Iterable[Place] = (), loose: Failure | None = None
    ) -> None:
        super().__init__()
        self.steps = tuple(steps)
        self._lies_on = {origin.part: origin.spot for origin in origins}
        self._loose = loose

    @property
    def due(self) -> Place | Press:
        return self.steps[self.progress]

    def _judge(self, event: Event) -> None:
        due = self.due
        if event == due:
            if isinstance(due, Place) and due.part in self._lies_on:
                self._lies_on[due.part] = due.spot
            self.progress += 1
            if self.progress == len(self.steps):
                self.outcome = "success"
        elif isinstance(due, Press) or not isinstance(event, Pick | Place):
            self.fail("wrong_count")
        elif event.part != due.part:
            self.fail("wrong_choice")
        elif isinstance(event, Place):
            if event.spot is None:
                self.outcome = self._loose
            elif event.spot != self._lies_on.get(event.part):
                self.fail("wrong_choice")


class Trials(Rules, Generic[Option]):
    """Find the one option that works, and try none twice. Other events are steps in setting up a try."""

    def __init__(self, options: Iterable[Option], working: Option, ruled_out: Iterable[Option] = ()) -> None:
        super().__init__()
        self.tries = 0
        self._options = tuple(options)
        self._working = working
        self._failed: set[Hashable] = set(ruled_out)

    @property
    def untried(self) -> list[Option]:
        return [option for option in self._options if option not in self._failed]

    def works(self, option: Hashable) -> bool:
        return option == self._working

    def _judge(self, event: Event) -> None:
        self.progress += 1
        if not isinstance(event, Try):
            return
        self.tries += 1
        if self.works(event.option):
            self.outcome = "success"
        elif event.option in self._failed:
            self.fail("repeat")
        elif event.option not in self._options:
            self.fail("wrong_choice")
        self._failed.add(event.option)
