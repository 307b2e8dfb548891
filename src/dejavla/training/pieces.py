"""Taking a batch in pieces, on several processes or one after another, with the result of taking it whole.

Networks and losses are written for a whole batch. Two things in them depend on more than their own piece,
and both are caught here: random draws, and the counts that masked means divide by.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dejavla.errors import UserError
from dejavla.nn.layers import masked_mean
from dejavla.nn.trunk import Block, Cache, KeyValues, run_trunk
from dejavla.training.team import Team


@dataclass(frozen=True)
class Piece:
    """One of `count` nearly equal pieces of a batch of `total` samples."""

    number: int
    count: int
    total: int

    @property
    def start(self) -> int:
        return self.total * self.number // self.count

    @property
    def stop(self) -> int:
        return self.total * (self.number + 1) // self.count

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def share(self) -> float:
        return len(self) / self.total


class Split(dict[Piece, Any]):
    """The pieces of a batch that fall to this process."""


def pieces_of(batch_size: int, accumulate: int, team: Team) -> list[Piece]:
    count = accumulate * team.size
    if count > batch_size:
        raise UserError(
            f"A batch of {batch_size} cannot be cut into {count} pieces, {accumulate} for each process. "
            "Lower --accumulate, or raise --batch-size, which counts the samples of all processes."
        )
    return [Piece(number, count, batch_size) for number in range(team.rank, count, team.size)]


def take(value: Any, rows: slice) -> Any:
    """Cut every tensor in `value` along its first axis, unless a part has a `take` of its own."""
    if isinstance(value, Tensor):
        return value[rows]
    if isinstance(value, Mapping):
        return {name: take(part, rows) for name, part in value.items()}
    if not isinstance(value, tuple | list):
        return value
    if hasattr(value, "take"):
        return value.take(rows)
    return getattr(value, "_make", type(value))(take(part, rows) for part in value)


class _InBatch(TorchFunctionMode):
    """Within it, a piece gets the random numbers and the masked means that it would get in its batch.

    `batch_count` turns the number of entries in each masked mean, in turn, into that of the whole batch.
    """

    def __init__(self, piece: Piece, batch_count: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._piece, self._batch_count = piece, batch_count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is masked_mean:
            return self._masked_mean(*args, **kwargs)
        if func in (torch.rand_like, torch.randn_like):
            return self._draw(args[0].shape, lambda shape: func(args[0].new_empty(shape), **kwargs))
        if func in (torch.rand, torch.randn) and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            return self._draw(shape, lambda shape: func(shape, **kwargs))
        if func is torch.randint and "size" not in kwargs:
            draw = partial(func, *args[:-1], **kwargs)
            return self._draw(args[-1], draw)
        return func(*args, **kwargs)

    def _masked_mean(self, values: Tensor, valid: Tensor) -> Tensor:
        """Such that the pieces' results, weighed by their shares, add up to the batch's."""
        count = valid.expand_as(values).sum()
        counted = count / self._batch_count(count).clamp(min=1)
        return masked_mean(values, valid) * counted / self._piece.share

    def _draw(self, shape: Sequence[int], draw: Callable[[Sequence[int]], Tensor]) -> Tensor:
        """Draw for the whole batch, if the first axis runs over samples, and keep this piece's part."""
        piece = self._piece
        if not shape or shape[0] % len(piece):
            return draw(shape)
        each = shape[0] // len(piece)
        return draw((each * piece.total, *shape[1:]))[each * piece.start : each * piece.stop]


class _WithoutTrunk(_InBatch):
    """Masks follow from the data alone, so a pass that only counts them can leave out most of the work."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_function__(_skip_trunk if func is run_trunk else func, types, args, kwargs)


def _skip_trunk(blocks: Sequence[Block], cache: Cache | None = None) -> tuple[dict[str, Tensor], Cache]:
    added = {each.name: KeyValues(each.tokens.shape[1], each.tokens.shape[2], each.valid) for each in blocks}
    return {each.name: each.tokens for each in blocks if each.stream.output}, {**(cache or {}), **added}


class Census:
    """The entries in each masked mean of one batch.

    A piece's gradient needs the counts of all, so all but one of a process's pieces are first skimmed with
    `note`. The remaining one then completes each count as it comes to it.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._noted: list[list[Tensor]] = []
        self._totals: list[Tensor] = []

    def note(self, piece: Piece) -> _InBatch:
        counts: list[Tensor] = []
        self._noted.append(counts)

        def keep(count: Tensor) -> Tensor:
            counts.append(count)
            return count

        return _WithoutTrunk(piece, keep)

    def weigh(self, piece: Piece) -> _InBatch:
        places = itertools.count()

        def total(count: Tensor) -> Tensor:
            place = next(places)
            if place == len(self._totals):
                self._totals.append(self._team.total(count + sum(noted[place] for noted in self._noted)))
            return self._totals[place]

        return _InBatch(piece, total)
