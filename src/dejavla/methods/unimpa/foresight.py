"""Predicting the future from the transition tokens. It exists only to train them.

Axes: B batch, Q transition tokens, W their width, V cameras, C feature channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.unimpa.banks import FEATURES, Banks
from dejavla.methods.unimpa.gate import EVENTS, Gate, change_ratio
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.methods.unimpa.world import LatentHead, PixelHead
from dejavla.nn.images import shrink
from dejavla.schema import Robot

_EVENTS = "unimpa.events"  # A corpus column: bool [N, 3].
_WARM_UP = 0.1  # Until then the predicted features are too far off to judge change by.


class Future(NamedTuple):
    present_features: Tensor  # [B, V, 16, C]
    features: Tensor  # [B, V, 16, C], one chunk later.
    pictures: Tensor  # uint8 [B, V, size, size, 3], one chunk later.
    events: Tensor  # bool [B, 3]
    task: Tensor  # int64 [B]
    episode: Tensor  # int64 [B]


class Foresight(nn.Module):
    def __init__(self, settings: UniMPASettings, robot: Robot) -> None:
        super().__init__()
        self.settings = settings
        self.gate = Gate(settings, robot)
        self.latent = LatentHead(settings, len(robot.cameras))
        if settings.predict != "latent":
            self.pixels = PixelHead(settings, len(robot.cameras))

    def prepare(self, corpus: Corpus) -> None:
        if _EVENTS not in corpus.columns:
            corpus.compute(_EVENTS, lambda rows: self.gate.events(corpus, rows), batch=4096)

    def future(self, corpus: Corpus, rows: Rows) -> Future:
        ends, episode, features = (
            corpus.later(rows, corpus.layout.chunk),
            corpus.episode[rows],
            corpus.columns[FEATURES],
        )
        parts = features[rows], features[ends], corpus.frames(ends), corpus.columns[_EVENTS][rows]
        return Future(*map(torch.from_numpy, (*parts, corpus.tasks[episode], corpus.identities[episode])))

    def change(self, predicted: Tensor, future: Future, progress: float) -> Tensor:
        """[B]: the change that the gate judges."""
        trusted = progress >= _WARM_UP and self.settings.predict != "pixel"
        return change_ratio(predicted.detach() if trusted else future.features, future.present_features)

    def draw(self, transition: Tensor, predicted: Tensor, future: Future, banks: Banks | None) -> Tensor:
        """Future pictures [B, V, size, size, 3], helped by the stored transition that ends most alike."""
        retrieved = None
        if banks is not None and self.settings.has_visual_bank:
            retrieved = banks.search(
                "visual", banks.encoder.visual_keys(predicted), future.task, future.episode
            ).value
        return self.pixels(transition, retrieved)

    def figures(self, transition: Tensor, future: Future, banks: Banks | None, progress: float) -> Figures:
        """The losses of transition tokens [B, Q, W], and how often each indicator fires."""
        settings, predicted = self.settings, self.latent(transition)
        figures = {}
        if settings.predict != "pixel":
            figures["latent_error"] = _summed_over_views((predicted - future.features).square()).mean()
            copied = (future.present_features.float() - future.features).square()
            figures["latent_error_of_copying"] = _summed_over_views(copied).mean()
            figures["loss_latent"] = settings.latent_weight * figures["latent_error"]
        if settings.predict != "latent":
            fired, latent = self.gate(future.events, self.change(predicted, future, progress))
            total = predicted.new_zeros(())
            if len(chosen := fired.nonzero()[:, 0]):
                gated = Future(*(part[chosen] for part in future))
                drawn = self.draw(transition[chosen], predicted[chosen], gated, banks)
                total = _summed_over_views((drawn - shrink(gated.pictures, settings.pixel_size)).abs()).sum()
            figures["loss_pixel"] = settings.pixel_weight * total / len(fired)
            rates = {"any": fired, "latent": latent, **dict(zip(EVENTS, future.events.T, strict=True))}
            figures |= {f"gate_{name}": flags.float().mean() for name, flags in rates.items()}
        return figures


def _summed_over_views(errors: Tensor) -> Tensor:
    """[B, V, ...] to [B]: each view's mean, added up."""
    return errors.flatten(2).mean(dim=2).sum(dim=1)
