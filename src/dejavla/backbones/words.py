"""Instructions as sets of words, for models that have not been taught a language."""

import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from dejavla.console import say
from dejavla.errors import UserError

_LARGEST_VOCABULARY = 8192
_SIGN = re.compile(r"(?<!\w)-(?=[\w.])|(?<=\w)-(?!\w)")  # As in "-x" and "x-", but not in "pick-up".


def _spaced(character: str) -> str:
    """Marks, such as the vowels of Hindi, belong to their word. A symbol is a word of its own."""
    kind = unicodedata.category(character)
    return character if kind[0] in "LMN" else f" {character} " if kind in ("Sm", "So") else " "


@lru_cache(maxsize=65_536)
def terms(instruction: str) -> list[str]:
    """Its words and its pairs of neighbours, which tell 'red on blue' from 'blue on red'."""
    text = _SIGN.sub("\N{MINUS SIGN}", unicodedata.normalize("NFKC", instruction).casefold())
    words = "".join(map(_spaced, text)).split()
    return words + [f"{first} {second}" for first, second in pairwise(words)]


def _placed_words(instruction: str) -> list[str]:
    """They tell 'from the left to the right' from 'from the right to the left', which pairs cannot."""
    return [f"{place}:{term}" for place, term in enumerate(terms(instruction)) if " " not in term]


def nearest_instruction(instruction: str, known: Sequence[str]) -> int:
    return known.index(instruction) if instruction in known else most_alike(instruction, known, 1)[0]


def most_alike(instruction: str, known: Sequence[str], count: int) -> list[int]:
    """The positions of the known instructions that share the largest part of its terms."""
    asked = set(terms(instruction))
    overlaps = [len(asked & other) / max(1, len(asked | other)) for other in map(set, map(terms, known))]
    return heapq.nlargest(count, range(len(known)), key=overlaps.__getitem__)


class Vocabulary:
    """Numbers the terms of the training instructions from 1; 0 is padding."""

    def __init__(self, instructions: Sequence[str], *, placed: bool = False) -> None:
        """Words count in their places too if `placed`, and always where two instructions would be alike."""
        self._instructions = instructions
        self._known = set(instructions)
        self._say_once = lru_cache(maxsize=256)(say)
        counts = Counter(term for instruction in instructions for term in terms(instruction))
        wordings = {tuple(terms(instruction)): instruction for instruction in instructions}
        alike = Counter(map(frozenset, wordings))
        for wording, instruction in wordings.items():
            if placed or alike[frozenset(wording)] > 1:
                counts.update(_placed_words(instruction))
        common = counts.most_common(_LARGEST_VOCABULARY)
        self._numbers = {term: number for number, (term, _) in enumerate(common, start=1)}

    def __len__(self) -> int:
        return len(self._numbers) + 1

    def __iter__(self) -> Iterator[str]:
        """The terms, in the order of their numbers."""
        return iter(self._numbers)

    def encode(self, instructions: Sequence[str]) -> Tensor:
        """int64 [instructions, L]."""
        rows = [torch.tensor([*self._numbered(text), 0]) for text in instructions]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def _numbered(self, instruction: str) -> list[int]:
        asked = terms(instruction)
        numbers = [
            self._numbers[term] for term in asked + _placed_words(instruction) if term in self._numbers
        ]
        if instruction in self._known:
            return numbers
        nearest = self._instructions[nearest_instruction(instruction, self._instructions)]
        if asked == terms(nearest):
            return numbers
        if len(self._instructions) == 1:
            self._say_once(f"This policy has one task, {nearest!r}, and does it whatever the instruction.")
            return self._numbered(nearest)
        if not numbers:
            examples = ", ".join(map(repr, self._instructions[:10]))
            raise UserError(f"The policy knows no word of {instruction!r}. Use one such as {examples}.")
        self._say_once(
            f"The policy was not trained on {instruction!r}; the nearest that it knows is {nearest!r}."
        )
        return numbers
