"""Videos for web pages."""

import io
from collections.abc import Sequence
from fractions import Fraction

import av

from dejavla.schema import Picture


def browser_video(frames: Sequence[Picture], fps: float) -> bytes:
    """An mp4 of pictures with even sides."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        # H.264 in yuv420p is the one format that every browser plays.
        options = {"crf": "26", "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(10**4), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
