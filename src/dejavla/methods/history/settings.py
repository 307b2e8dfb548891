"""The switches and sizes of sampled history."""

from typing import Annotated

from pydantic import Field

from dejavla.methods.frames import FrameSettings
from dejavla.settings import Count, Fraction, Weight


class HistorySettings(FrameSettings):
    stride: Count = 8
    """Steps between remembered frames."""
    capacity: Annotated[int, Field(ge=2)] = 128
    """Most frames kept. When they are reached, every second one is dropped and the spacing doubles."""
    label_weight: Weight = 0.5
    """Weight of the loss that names the segment of each frame. It needs data with segment labels."""
    dropout: Fraction = 0.15
    """Share of samples trained without their history, so that the policy still learns to look."""
    outlines: bool = True
    """Also tell the actions the place and stretch of each colour's patch in the present picture."""
    samples_per_episode: Count = 4
    """Samples of a batch that come from one episode, and share the cost of encoding it."""
    width: Count = 96
    """Width of the stream that reads the frames."""
