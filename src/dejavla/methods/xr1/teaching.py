"""The frozen tokenizer's codes for every row, worked out once: they are what the queries learn.

Axes: N rows, B batch, V cameras, M codes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.footage import Footage
from dejavla.methods.xr1.motion import Motions
from dejavla.methods.xr1.tokenizer import Tokenizer, motions_at
from dejavla.methods.xr1.vision import Seen
from dejavla.schema import Picture

CODES = "xr1.codes"  # A corpus column: int16 [N, streams, M], the motion's and then each camera's.
_ROWS_AT_ONCE = 128


def add_codes(tokenizer: Tokenizer, corpus: Corpus) -> None:
    def indices(rows: Rows) -> np.ndarray:
        streams = []
        if tokenizer.motion is not None:
            motions = Motions(*(part.to(tokenizer.device) for part in motions_at(corpus, rows)))
            streams.append(tokenizer.book("motion")(tokenizer.motion.encode(motions)).indices[:, None])
        if tokenizer.vision is not None:
            later = corpus.later(rows, corpus.layout.chunk)
            streams.append(_vision_indices(tokenizer, corpus.frames, rows, later))
        return torch.cat(streams, dim=1).short().cpu().numpy()

    if CODES not in corpus.columns:
        corpus.compute(CODES, indices, _ROWS_AT_ONCE)


class Lesson(NamedTuple):
    inputs: Inputs
    indices: Tensor  # int64 [B, M]: the video's codes.
    views: Tensor  # int64 [B]: the camera whose place it takes.


class VideoLessons:
    """Videos of known tasks, whose coming codes the policy can be asked for like a demonstration's."""

    def __init__(self, tokenizer: Tokenizer, footage: Footage, layout: Layout) -> None:
        self._footage, known = footage, set(layout.instructions)
        self._known = np.array([caption in known for caption in footage.captions]) & (footage.weights > 0)
        self._codes = np.zeros((len(footage), tokenizer.count), np.int16)
        rows = np.flatnonzero(self._known[footage.video])
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            found = _vision_indices(
                tokenizer, lambda at: footage.frames(at)[:, None], some, footage.later(some)
            )
            self._codes[some] = found[:, 0].cpu().numpy()

    def __bool__(self) -> bool:
        return bool(self._known.any())

    def draw(self, corpus: Corpus, backbone: Backbone, random: np.random.Generator, count: int) -> Lesson:
        """The video takes one camera's place in unrelated moments of the target robot.

        Were the state and the other cameras blank, the policy could tell video from a robot, and keep what it
        learns from one away from the other.
        """
        fleet, footage = corpus.layout.fleet, self._footage
        filmed, rows = footage.draw(random, count, self._known), corpus.draw(random, count, corpus.is_target)
        images, states = corpus.frames(rows), corpus.folded_states(rows)
        views = footage.views[footage.video[filmed]]
        images[np.arange(count), views] = footage.frames(filmed)
        text = backbone.prompt([footage.captions[video] for video in footage.video[filmed]], states)
        inputs = Inputs(torch.from_numpy(images), torch.from_numpy(states), text, {})
        inputs = inputs.of_robots(fleet, corpus.robots_at(rows))
        if inputs.cameras is not None:
            inputs.cameras.numpy()[np.arange(count), views] = True
        return Lesson(inputs, torch.from_numpy(self._codes[filmed].astype(np.int64)), torch.from_numpy(views))


def _vision_indices(
    tokenizer: Tokenizer, frames: Callable[[Rows], Picture], rows: Rows, later: Rows
) -> Tensor:
    """int64 [N, V, M]. Neighbouring rows share their pictures, so each is encoded once."""
    assert tokenizer.vision is not None
    book = tokenizer.book("vision")
    needed, places = np.unique(np.stack([rows, later]), return_inverse=True)
    pictures = torch.from_numpy(frames(needed)).to(tokenizer.device)
    seen = [part.unflatten(0, pictures.shape[:2]) for part in tokenizer.vision.see(pictures.flatten(0, 1))]
    ends = (
        Seen(*(part[at].flatten(0, 1) for part in seen)) for at in torch.from_numpy(places.reshape(2, -1))
    )
    return book(tokenizer.vision.encode(*ends)).indices.unflatten(0, (len(rows), -1))
