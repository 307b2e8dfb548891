"""Writing one camera's episodes into shared video files."""

from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dejavla.errors import UserError
from dejavla.schema import Picture

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
MAX_FILE_MB = 200
MAX_FILE_SECONDS = 500  # LeRobot compares frame times in float32, which is too coarse in longer files.

# Pictures at a policy's own size are kept exactly, as RGB: a target two pixels wide must look as it does
# live. Larger ones are shrunk before a policy sees them, which hides a small loss.
MAX_LOSSLESS_PIXELS = 256 * 256
LOSSY_CRF = 12
KEYFRAME_INTERVAL = 16


class CameraEncoder:
    def __init__(self, root: Path, camera: str, fps: float, first_file: int = 0) -> None:
        self.key = f"observation.images.{camera}"
        self._root = root
        self._camera = camera
        self._rate = Fraction(fps).limit_denominator(1001)
        self._open_file = ExitStack()
        self._file_number = first_file - 1
        self._frames = self._bytes = 0  # In the open file.
        self._shape: tuple[int, ...] = ()
        self.levels = np.zeros((3, 256), np.int64)  # How often each channel took each value.

    def add(self, episode: int, pictures: Iterable[Picture], length: int) -> dict[str, int | float]:
        """Append an episode's pictures. Returns its columns of the episode table."""
        if self._bytes > MAX_FILE_MB << 20 or self._frames > MAX_FILE_SECONDS * self._rate:
            self.close()
        first = self._frames
        for step, picture in enumerate(map(np.asarray, pictures)):
            self.write(episode, picture, step)
        if self._frames - first != length:
            raise UserError(
                f"Episode {episode} has {self._frames - first} pictures from {self._camera!r} for "
                f"{length} steps. Give one for each step."
            )
        return self.columns(first, self._frames)

    def write(self, episode: int, picture: Picture, step: int) -> None:
        self._check(episode, picture)
        if self._frames == 0:
            self._start_file()
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
        frame.pts, frame.time_base = self._frames, 1 / self._rate
        self._encode(frame)
        self._frames += 1
        if step % 16 == 0:
            self.levels += [np.bincount(picture[..., c].ravel(), minlength=256) for c in range(3)]

    def columns(self, start: int, stop: int) -> dict[str, int | float]:
        """The episode table's columns for these frames of the latest file."""
        chunk, file = divmod(self._file_number, FILES_PER_CHUNK)
        return {
            f"videos/{self.key}/chunk_index": chunk,
            f"videos/{self.key}/file_index": file,
            f"videos/{self.key}/from_timestamp": float(start / self._rate),
            f"videos/{self.key}/to_timestamp": float(stop / self._rate),
        }

    def close(self) -> None:
        self._frames = self._bytes = 0
        self._open_file.close()

    def feature(self) -> dict[str, Any]:
        """This camera's entry in `info.json`."""
        details = {
            "video.height": self._shape[0],
            "video.width": self._shape[1],
            "video.channels": 3,
            "video.codec": "h264",
            "video.pix_fmt": "gbrp",
            "video.fps": plain_number(float(self._rate)),
            "video.g": KEYFRAME_INTERVAL,
            "video.crf": self._crf,
            "has_audio": False,
            "is_depth_map": False,
        }
        names = ["height", "width", "channels"]
        return {"dtype": "video", "shape": list(self._shape), "names": names, "info": details}

    def pixel_sample(self) -> NDArray[np.float64]:
        """Values [10000, 3] from 0 to 1, distributed in each channel as the pictures' are."""
        ranks = np.linspace(1, self.levels[0].sum(), 10_000)
        return np.stack([np.searchsorted(counts.cumsum(), ranks) for counts in self.levels], axis=1) / 255

    @property
    def _crf(self) -> int:
        return 0 if self._shape[0] * self._shape[1] <= MAX_LOSSLESS_PIXELS else LOSSY_CRF

    def _check(self, episode: int, picture: Picture) -> None:
        self._shape = self._shape or picture.shape
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or picture.shape != self._shape:
            raise UserError(
                f"Episode {episode} has a {picture.dtype} picture of shape {picture.shape} from "
                f"{self._camera!r}. Give uint8 [height, width, 3], in one size for each camera; "
                "dejavla convert resizes with --image-size."
            )

    def _start_file(self) -> None:
        self._file_number += 1
        chunk, file = divmod(self._file_number, FILES_PER_CHUNK)
        path = self._root / VIDEO_PATH.format(video_key=self.key, chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = self._open_file.enter_context(av.open(path, "w"))
        options = {"crf": str(self._crf), "g": str(KEYFRAME_INTERVAL), "bf": "0", "preset": "ultrafast"}
        self._stream = self._container.add_stream("libx264rgb", self._rate, options)
        self._stream.height, self._stream.width = self._shape[:2]
        self._stream.pix_fmt = "rgb24"
        self._stream.thread_count = 1  # The same episodes then give the same bytes on any number of cores.
        self._open_file.callback(self._encode, None)  # Drains the encoder before the file closes.

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            self._bytes += packet.size
            self._container.mux(packet)


def plain_number(value: float) -> int | float:
    """LeRobot declares rates as integers."""
    return int(value) if value == int(value) else value
