"""What a check reports."""

from collections.abc import Sequence
from typing import NamedTuple

from dejavla.data.dataset import numbered
from dejavla.data.selection import skipping, spans


class Finding(NamedTuple):
    text: str
    episodes: Sequence[int] = ()  # Those worth a look.


def in_episodes(clause: str, episodes: Sequence[int], other_remedy: str = "") -> Finding:
    """With the flag that leaves them out, if it is short enough to read."""
    flag = skipping(episodes) if len(spans(episodes)) <= 30 else "--skip-episodes"
    remedies = " or ".join(filter(None, [flag, other_remedy]))
    return Finding(f"{clause} ({numbered('episode', episodes)}). Remedy: {remedies}", episodes)
