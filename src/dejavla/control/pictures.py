"""Pictures on their way to a controller. The frame cache stretches them with the same function."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from ..schema import Picture


class OnDemand(Mapping[str, Picture]):
    """Pictures that are made only when they are read, which a controller does on few steps."""

    def __init__(self, cameras: Sequence[str], read: Callable[[str], Picture]) -> None:
        self._cameras, self._read = cameras, read

    def __getitem__(self, camera: str) -> Picture:
        return self._read(camera)

    def __contains__(self, camera: object) -> bool:
        return camera in self._cameras

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)


def stretch(picture: Picture, size: int) -> Picture:
    """A new picture of [size, size, 3], with antialiasing."""
    if picture.shape[:2] == (size, size):
        return picture.copy()
    # Whole blocks are averaged first, which is several times faster on camera-sized pictures.
    return np.array(Image.fromarray(picture).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2))
