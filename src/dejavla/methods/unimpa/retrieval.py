"""Coarse-to-fine search: the best episode first, then a soft choice among its steps.

Axes: M entries, Q queries, W memory width, L the longest retrieved episode.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NO_EPISODE = -1


class Index(NamedTuple):
    """Where each entry comes from, int64 [M] each. Entries are sorted by task, then by episode and step."""

    task: Tensor
    episode: Tensor  # Its identity in the run's data.
    place: Tensor  # Entries of its episode that come before it.
    length: Tensor  # Entries of its episode.


class Retrieved(NamedTuple):
    value: Tensor  # [Q, W]; zero where nothing was found.
    found: Tensor  # bool [Q]
    entry: Tensor  # int64 [Q]: the nearest entry.
    similarity: Tensor  # [Q]: its cosine.
    weights: Tensor  # [Q, L], over the steps of its episode.


def retrieve(
    keys: Tensor,
    values: Tensor,
    index: Index,
    queries: Tensor,
    tasks: Tensor,
    own: Tensor,
    temperature: float,
) -> Retrieved:
    """Search unit keys [M, W] with unit queries [Q, W], never in a query's `own` episode [Q].

    A query searches its task [Q], or all tasks if that leaves no episode.
    """
    # In bf16 the cosines of neighbouring steps would be equal.
    with torch.autocast(keys.device.type, enabled=False):
        entry = torch.full_like(tasks, -1)
        for task in tasks.unique():
            first, stop = torch.searchsorted(index.task, torch.stack([task, task + 1])).tolist()
            if stop > first:
                asking = tasks == task
                entry[asking] = _nearest(keys, index, queries[asking], own[asking], first, stop)
        if (lonely := entry < 0).any():
            entry[lonely] = _nearest(keys, index, queries[lonely], own[lonely], 0, len(keys))
        found, entry = entry >= 0, entry.clamp(min=0)

        length = index.length[entry, None]
        places = torch.arange(int(length.max()), device=keys.device)
        entries = (entry - index.place[entry])[:, None] + places.minimum(length - 1)  # [Q, L]
        cosines = (keys[entries] @ queries[:, :, None])[..., 0].masked_fill(places >= length, -torch.inf)
        weights = (cosines / temperature).softmax(dim=1) * found[:, None]
        value = (weights[:, None] @ values[entries].float())[:, 0]
    return Retrieved(value, found, entry, cosines.amax(dim=1).detach(), weights)


@torch.no_grad()
def _nearest(keys: Tensor, index: Index, queries: Tensor, own: Tensor, first: int, stop: int) -> Tensor:
    """The best entry from `first` up to `stop` for each query, or -1."""
    cosines = (queries @ keys[first:stop].T).masked_fill_(
        index.episode[first:stop] == own[:, None], -torch.inf
    )
    best, entry = cosines.max(dim=1)
    return torch.where(best.isfinite(), first + entry, -1)
