"""Latent targets from a pretrained encoder. Only training needs it, so a run does not hold its weights.

Axes: B batch, V cameras, E the encoder's width, C feature channels.
"""

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.features import Features
from dejavla.nn.images import CELLS, GRID
from dejavla.nn.pretrained import PictureEncoder

_WIDEST = 4096  # Its width is not known without it, so the projection has room for any.
_SURVEYED_ROWS = 512
V_JEPA_2 = "facebook/vjepa2-vitg-fpc64-256"
_REMEDY = "Give --unimpa.target-encoder another hub id or a folder, or `own` to train one within the run."


class PretrainedTargets(nn.Module):
    """The encoder's features on a 4 x 4 grid, along the directions in which the data varies most."""

    axes: Tensor  # [_WIDEST, C]
    mean: Tensor  # [V, 16, C]
    spread: Tensor  # [V, 1, C]

    def __init__(self, source: str, views: int, channels: int) -> None:
        super().__init__()
        self.source = source
        self.register_buffer("axes", torch.zeros(_WIDEST, channels))
        self.register_buffer("mean", torch.zeros(views, CELLS, channels))
        self.register_buffer("spread", torch.ones(views, 1, channels))
        self._fetched: list[PictureEncoder] = []  # In a list, which keeps it out of the saved weights.

    def fetch(self) -> None:
        """Load the encoder for the next `fill`."""
        if not self._fetched:
            if self.source == V_JEPA_2 and not self.axes.any():
                say(
                    f"UniMPA's targets come from {V_JEPA_2}, which needs a download of 4 GB and is very slow "
                    "without a GPU. `--unimpa.target-encoder own` needs neither."
                )
            self._fetched.append(PictureEncoder.pretrained(self.source, _REMEDY))
        if self._fetched[0].width > _WIDEST:
            raise UserError(f"{self.source} is wider than {_WIDEST}. {_REMEDY}")

    def fill(self, corpus: Corpus, column: str) -> None:
        """Compute float16 [N, V, 16, C]. The first corpus decides the directions."""
        self.fetch()
        encoder = self._fetched.pop().to(self.axes.device)

        def encode(pictures: Tensor) -> Tensor:
            return encoder(pictures.flatten(0, 1), GRID).half().unflatten(0, pictures.shape[:2])

        features = Features(corpus.feature_cache, encode, self.axes.device)
        if not len(features.rows):
            raise UserError(
                f"There is too little time or disk for {self.source} to encode even every 16th of "
                f"{len(corpus):,} frames. Give more --minutes, or free some space. Or: {_REMEDY}"
            )
        with torch.autocast("cpu", enabled=False):
            if not self.axes.any():
                surveyed = np.random.default_rng(0).permutation(features.rows)[:_SURVEYED_ROWS]
                self._fit(features[surveyed].float())
                if len(features.rows) < len(corpus):
                    say(
                        f"For so short a run, {self.source} encoded {len(features.rows):,} of "
                        f"{len(corpus):,} frames. The targets between them are interpolated."
                    )
            axes, mean, spread = self.axes[: encoder.width].cpu(), self.mean.cpu(), self.spread.cpu()

            def targets(rows: Rows) -> np.ndarray:
                before, after = features.around(rows)
                after = np.where(corpus.episode[after] == corpus.episode[rows], after, before)
                share = torch.from_numpy((rows - before) / np.maximum(after - before, 1)).float()
                ends = [features[each].float() @ axes for each in (before, after)]
                blended = ends[0].lerp(ends[1], share.clamp(max=1)[:, None, None, None])
                return ((blended - mean) / spread).half().numpy()

            corpus.compute(column, targets)

    def _fit(self, features: Tensor) -> None:
        """From features [B, V, 16, E]: their principal components, each with unit variance in every view."""
        changes = (features - features.mean(dim=0)).flatten(0, 2)
        axes = torch.linalg.eigh(changes.T @ changes).eigenvectors.flip(1)[:, : self.axes.shape[1]]
        axes = nn.functional.pad(axes, (0, self.axes.shape[1] - axes.shape[1]))
        projected = features @ axes
        self.axes[: len(axes)] = axes
        self.mean.copy_(projected.mean(dim=0))
        self.spread.copy_(projected.var(dim=0, correction=0).mean(dim=1, keepdim=True).sqrt().clamp(min=1e-3))
