"""Batches for the policy's stage."""

from functools import lru_cache

import numpy as np
import torch

from dejavla.backbones import Inputs
from dejavla.methods.base import Sample
from dejavla.methods.corpus import Corpus, Rows
from dejavla.policy.model import Model
from dejavla.schema import Picture


class Sampler:
    def __init__(self, model: Model, shift: float = 0.0) -> None:
        self._methods = model.methods
        self._text = model.backbone.tokenize(model.layout.instructions).numpy()
        self._reach = round(shift * model.layout.image_size)

    def sample(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None = None) -> Sample:
        """The samples at these rows: as a controller would see them or, given `random`, perturbed."""
        images = corpus.frames(rows)
        if random is not None and self._reach:
            _shift_in_place(images, self._reach, random)
        inputs = Inputs(
            torch.from_numpy(images),
            torch.from_numpy(corpus.scaling.state.apply(corpus.states[rows])),
            torch.from_numpy(self._text[corpus.tasks[corpus.episode[rows]]]),
            {method.name: method.recall(corpus, rows, random) for method in self._methods},
        )
        chunk, valid = corpus.chunk(rows)
        targets = {method.name: method.targets(corpus, rows) for method in self._methods}
        return Sample(inputs, torch.from_numpy(chunk), torch.from_numpy(valid), targets)


def rows_of_update(corpus: Corpus, update: int, size: int, seed: int) -> Rows:
    """Each epoch visits every row once. The update's number alone decides, so a resumed run goes on alike."""
    count = len(corpus.drawable)
    epochs, places = np.divmod(update * size + np.arange(size), count)
    orders = [_order(count, seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
    return corpus.drawable[np.concatenate(orders)]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> Rows:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _shift_in_place(images: Picture, reach: int, random: np.random.Generator) -> None:
    """Move each picture of [..., size, size, 3]. The uncovered border keeps what it showed."""
    size = images.shape[-2]
    pictures = images.reshape(-1, size, size, 3)

    def overlap(offset: int) -> slice:
        return slice(max(offset, 0), size + min(offset, 0))

    moves = random.integers(-reach, reach + 1, (len(pictures), 2)).tolist()
    for picture, (down, right) in zip(pictures, moves, strict=True):
        picture[overlap(down), overlap(right)] = picture[overlap(-down), overlap(-right)]
