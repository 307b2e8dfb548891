"""The one resizer, shared by the frame cache and the live controller."""

import numpy as np
from PIL import Image

from dejavla.schema import Picture


def resize(picture: Picture, size: int) -> Picture:
    """Stretch a picture to [size, size, 3] with antialiasing. One of that size is returned as it is."""
    if picture.shape[:2] == (size, size):
        return picture
    # Whole blocks are averaged first, which is several times faster on camera-sized pictures.
    return np.array(Image.fromarray(picture).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2))
