"""Writes that a kill cannot leave half done, and pictures as text that JSON can hold."""

import base64
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PNG_ADDRESS = "data:image/png;base64,"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    draft = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_draft(path: Path) -> bool:
    """Whether it is what `replacing` leaves behind when its process is killed."""
    return re.match(r"\.\d+\.partial\.", path.name) is not None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def png_text(picture: NDArray[np.uint8]) -> str:
    """A picture [height, width, 3] as a PNG file in base64."""
    encoded = io.BytesIO()
    Image.fromarray(picture).save(encoded, "PNG")
    return base64.b64encode(encoded.getvalue()).decode()


def png_address(picture: NDArray[np.uint8]) -> str:
    """The same as an address that a browser shows, and that can be told from other text."""
    return PNG_ADDRESS + png_text(picture)
