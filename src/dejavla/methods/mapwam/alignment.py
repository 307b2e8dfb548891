"""Correct the estimated progress by finding the present frame in the plan.

The anchors are the segment's real first frame, at progress 0, and the plan's frames, at 1/8 to 1.

Axes: B batch, D a frame's width.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.methods.base import Figures
from dejavla.methods.mapwam.segments import FRAMES
from dejavla.nn.layers import mlp

_ANCHORS = torch.linspace(0, 1, FRAMES + 1)
_BLEND = 0.5
_REACH = 0.2  # Anchors further than this from the estimate are no candidates.
_TIED = 0.8  # The best distance must be below this share of the worst,
_FAINT = 1e-3  # and by more than a camera's noise.
_TEMPERATURE = 0.1
_TARGET_SPREAD, _ESTIMATE_SPREAD = 0.06, 0.15
_WIDTH = 64


def calibrate_by_distance(estimate: float, frame: Tensor, anchors: Tensor) -> float:
    """Move towards the nearby anchor [9, D] that is most like the frame [D], unless all are much alike."""
    distances = (anchors - frame).square().mean(dim=1).cpu()
    near = (_ANCHORS - estimate).abs() <= _REACH
    distances, places = distances[near], _ANCHORS[near]
    if distances.min() > _TIED * distances.max() - _FAINT:
        return estimate
    # Among anchors that are as good as the best, as in a pause, the estimate itself decides.
    tied = places[distances * _TIED <= distances.min() + _FAINT]
    return estimate + _BLEND * (min(max(estimate, float(tied[0])), float(tied[-1])) - estimate)


def calibrate_by_scores(estimate: float, scores: Tensor) -> float:
    """Move towards the mean of a posterior over the anchors, as far as their scores [9] are decisive."""
    scores = scores.float().cpu()
    posterior = (scores + _log_bell(torch.tensor(estimate), _ESTIMATE_SPREAD)).softmax(dim=0)
    confidence = 1 - float(torch.special.entr(scores.softmax(dim=0)).sum()) / math.log(len(scores))
    return estimate + _BLEND * confidence * (float(posterior @ _ANCHORS) - estimate)


def _log_bell(progress: Tensor, spread: float) -> Tensor:
    """[..., 9]: a bell over the anchors around each progress [...]."""
    return -((_ANCHORS.to(progress.device) - progress[..., None]) / spread).square() / 2


class Matches(NamedTuple):
    frames: Tensor  # [B, D]
    anchors: Tensor  # [B, 9, D]
    progress: Tensor  # [B]


class Alignment(nn.Module):
    """A metric in which frames are alike when they show the same stage of a segment."""

    def __init__(self, frame_width: int) -> None:
        super().__init__()
        self.embed = mlp(frame_width, 2 * _WIDTH, _WIDTH)

    def forward(self, frames: Tensor, anchors: Tensor) -> Tensor:
        """Scores [..., 9] of frames [..., D] against their anchors [..., 9, D]."""
        asked, offered = (
            nn.functional.normalize(self.embed(each).float(), dim=-1) for each in (frames, anchors)
        )
        return (asked[..., None, :] * offered).sum(dim=-1) / _TEMPERATURE

    def figures(self, matches: Matches) -> Figures:
        target = _log_bell(matches.progress, _TARGET_SPREAD).softmax(dim=-1)
        return {"loss_alignment": nn.functional.cross_entropy(self(matches.frames, matches.anchors), target)}
