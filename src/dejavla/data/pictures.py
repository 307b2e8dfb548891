"""The one resizer, shared by the frame cache and the live controller."""

import numpy as np
from PIL import Image

from dejavla.control.pictures import stretch
from dejavla.schema import Floats, Framing, Picture


def resize(picture: Picture, size: int, framing: Framing = "stretch") -> Picture:
    """A picture at [size, size, 3], in whole grey levels."""
    square = make_square(picture, size, framing)
    return (square if square.dtype == np.uint8 else square.round()).astype(np.uint8, copy=False)


def make_square(picture: Picture, size: int, framing: Framing, border: float = 0) -> Picture | Floats:
    """A picture at [size, size, 3], from 0 to 255. One of that size is returned as it is."""
    if picture.shape[:2] == (size, size):
        return picture
    return stretch(picture, size) if framing == "stretch" else _pad(picture, size, framing, border)


def _pad(picture: Picture, size: int, framing: Framing, border: float) -> Floats:
    """As the pretrained policies were trained: bilinear, with neither antialiasing nor rounding."""
    import torch  # Reading data needs no PyTorch otherwise.

    ratio = max(picture.shape[0] / size, picture.shape[1] / size)
    height, width = (max(int(side / ratio), 1) for side in picture.shape[:2])
    planes = torch.from_numpy(picture.astype(np.float32, order="C"))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
    top, left = ((size - side) // (2 if framing == "centre" else 1) for side in (height, width))
    square = np.full((size, size, 3), border, np.float32)
    square[top : top + height, left : left + width] = resized[0].permute(1, 2, 0).numpy()
    return square


def thumbnail(picture: Picture) -> Picture:
    """Small enough to compare quickly, and to average a camera's noise away."""
    return resize(picture, 96) if max(picture.shape) > 96 else picture


def rescale(picture: Picture, height: int, width: int) -> Picture:
    if picture.shape[:2] == (height, width):
        return picture
    return np.array(
        Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    )
