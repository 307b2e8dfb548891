"""Pictures as they arrive: arrays with channels first or last, PNG or JPEG."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from dejavla.client.wire import read_array
from dejavla.errors import UserError
from dejavla.schema import Picture

LARGEST_SIDE = 4096


def read_picture(sent: Any, name: str) -> Picture:
    """With its channels last. The controller checks the rest."""
    if isinstance(sent, dict) and "__image__" in sent:
        if isinstance(sent.get("format"), str) and sent["format"] == "raw":
            sent = read_array(sent.get("data"), sent.get("dtype"), sent.get("shape"), repr(name))
        else:
            sent = _decode(sent.get("data"), name)
    if not isinstance(sent, np.ndarray):
        raise UserError(f"The picture from {name!r} is of type {type(sent).__name__}. Send a uint8 array.")
    _check_size(sent.shape, name)
    return sent.transpose(1, 2, 0) if sent.ndim == 3 and sent.shape[0] == 3 != sent.shape[2] else sent


def without_padding(picture: Picture, recorded: tuple[int, int]) -> Picture:
    """Undo openpi's `resize_with_pad`, if black bars lie just where it puts them on a `recorded` shape."""
    if picture.ndim != 3 or picture.shape[0] != picture.shape[1] or not picture.size:
        return picture
    side = len(picture)
    height, width = (int(length / (max(recorded) / side)) for length in recorded)
    top, left = (side - height) // 2, (side - width) // 2
    bars = picture[:top], picture[top + height :], picture[:, :left], picture[:, left + width :]
    return picture if any(bar.any() for bar in bars) else picture[top : top + height, left : left + width]


def _decode(data: Any, name: str) -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
            _check_size(image.size[::-1], name)  # Before it is unpacked.
            return np.asarray(image)
    except UserError:
        raise
    except Exception as error:  # Pillow reports a damaged file through many types.
        raise UserError(
            f"The picture from {name!r} cannot be decoded ({type(error).__name__}). Send a whole PNG or JPEG "
            f"of at most {LARGEST_SIDE} pixels a side, or a raw array."
        ) from None


def _check_size(shape: Sequence[int], name: str) -> None:
    if max(shape) > LARGEST_SIDE:
        raise UserError(
            f"The picture from {name!r} has shape {tuple(shape)}, and the limit is {LARGEST_SIDE} pixels a "
            "side. Send a smaller one."
        )
