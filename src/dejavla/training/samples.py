"""Batches for the policy's stage."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from dejavla.backbones import Inputs
from dejavla.methods.base import Sample
from dejavla.methods.corpus import Corpus, Rows
from dejavla.policy.model import Model
from dejavla.training.pieces import Piece, Split, take


class Sampler:
    def __init__(self, model: Model) -> None:
        self._methods = model.methods
        self._model = model

    def sample(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None = None) -> Sample:
        """The samples at these rows: as a controller would see them or, given `random`, perturbed."""
        return self._sample(corpus, rows, self._recall(corpus, rows, random))

    def split(
        self, corpus: Corpus, rows: Rows, random: np.random.Generator, pieces: Sequence[Piece]
    ) -> Sample | Split:
        """Some pieces of that batch. Only what is perturbed is drawn whole, and it holds no pictures."""
        if pieces[0].count == 1:
            return self.sample(corpus, rows, random)
        recalled = self._recall(corpus, rows, random)
        return Split({p: self._sample(corpus, rows[p.rows], take(recalled, p.rows)) for p in pieces})

    def _recall(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None) -> dict[str, Any]:
        return {method.name: method.recall(corpus, rows, random) for method in self._methods}

    def _sample(self, corpus: Corpus, rows: Rows, recalled: dict[str, Any]) -> Sample:
        states = corpus.folded_states(rows)
        instructions = [corpus.layout.instructions[task] for task in corpus.tasks[corpus.episode[rows]]]
        text = self._model.prompt(instructions, states, recalled)
        inputs = Inputs(torch.from_numpy(corpus.frames(rows)), torch.from_numpy(states), text, recalled)
        inputs = inputs.of_robots(corpus.layout.fleet, corpus.robots_at(rows))
        if corpus.features is not None and corpus.features.holds(rows):
            inputs = inputs._replace(features=corpus.features[rows])
        chunk, valid = corpus.chunk(rows)
        for method in self._methods:
            chunk, valid = method.rewrite(corpus, rows, chunk, valid)
        targets = {method.name: method.targets(corpus, rows) for method in self._methods}
        return Sample(inputs, torch.from_numpy(chunk), torch.from_numpy(valid), targets)


def rows_of_update(corpus: Corpus, update: int, size: int, seed: int) -> Rows:
    """Each epoch visits every row once. The update's number alone decides, so a resumed run goes on alike."""
    if corpus.parts[0] != corpus.parts[-1]:  # A mixture has no epochs.
        return corpus.draw(np.random.default_rng([seed, update]), size)
    count = len(corpus.drawable)
    epochs, places = np.divmod(update * size + np.arange(size), count)
    orders = [_order(count, seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
    return corpus.drawable[np.concatenate(orders)]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> Rows:
    return np.random.default_rng([seed, epoch]).permutation(count)
