"""Query tokens: a stream that reads the observation, is taught to foresee, and is read by the actions.

Axes: B batch, Q queries, W the stream's width.
"""

import torch
from torch import Tensor, nn

from dejavla.backbones.base import CONTEXT
from dejavla.nn.layers import sinusoids
from dejavla.nn.trunk import Block, Geometry, Stream


class Queries(nn.Module):
    queries: Tensor

    def __init__(self, name: str, count: int, width: int, geometry: Geometry) -> None:
        super().__init__()
        self.name = name
        self.stream = Stream(geometry, width, 3 * width)
        # Blank but for their positions. All-zero queries would stay equal, and their norm has a huge gain.
        places = sinusoids(torch.arange(float(count)), width + width % 2, 2.5, max(40.0, 2.5 * count))
        self.register_buffer("queries", places[:, :width].contiguous(), persistent=False)

    def block(self, batch: int, bias: Tensor | None = None) -> Block:
        """`bias` [B or 1, Q, W] is added to the tokens."""
        tokens = self.queries if bias is None else self.queries + bias[:, None]
        return Block(self.name, self.stream, tokens.expand(batch, 1, -1, -1), reads=(CONTEXT,))
