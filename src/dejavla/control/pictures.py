"""Stretching, which the frame cache and every controller share."""

import numpy as np
from PIL import Image

from ..schema import Picture


def stretch(picture: Picture, size: int) -> Picture:
    """A new picture of [size, size, 3], with antialiasing."""
    if picture.shape[:2] == (size, size):
        return picture.copy()
    # Whole blocks are averaged first, which is several times faster on camera-sized pictures.
    return np.array(Image.fromarray(picture).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2))
