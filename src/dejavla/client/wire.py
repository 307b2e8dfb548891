"""Messages: msgpack maps with NumPy arrays in them. Whatever arrives is checked, and nothing is unpickled.

openpi and vla-eval write an array as the same four fields, the first with byte keys and the second with text.
"""

import logging
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack
import numpy as np

from ..errors import UserError

MESSAGE_BYTES = 64 << 20
NATIVE_PATH = "/dejavla"
NATIVE_VERSION = 1
KEY_VARIABLE = "DEJAVLA_API_KEY"
# For websockets, which logs a traceback for every port scan, and at its debug level every API key.
SILENT = logging.Logger(__name__, logging.CRITICAL)

# A byte of msgpack can become a Python object of 64, so the values of a message are counted too.
_VALUES, _LIST_LENGTH, _MAP_LENGTH, _DEPTH, _RANK = 200_000, 8192, 1024, 16, 8
_SKIMMED_BYTES = 128
_NUMBERS = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_TEXT = re.compile(r"<U\d{1,6}")


def read_key(given: str | None) -> str | None:
    """The API key that is given, or else the variable's. A line break from a file is no part of it."""
    key = given or os.environ.get(KEY_VARIABLE)
    if not key:
        return None
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key.strip()):
        raise UserError("The API key travels in a header. Use one of ASCII characters, without spaces.")
    return key.strip()


def pack(message: dict[str, Any], *, text_keys: bool = False) -> bytes:
    return msgpack.packb(message, default=partial(_flatten, key=str if text_keys else str.encode))


def _flatten(value: Any, key: Callable[[str], Any]) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or not _NUMBERS.fullmatch(value.dtype.str):
        raise UserError(f"A value of type {type(value).__name__} cannot be sent. Pass numbers or text.")
    fields = {"__ndarray__": True, "data": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    return {key(name): field for name, field in fields.items()}


def unpack(frame: bytes | str) -> dict[Any, Any]:
    """The message's plain values. `revive` makes its arrays."""
    if isinstance(frame, str):
        raise UserError("The message is a text frame. Send a binary frame that holds a msgpack map.")
    values = 0

    def counted(container: Any) -> Any:
        nonlocal values
        values += 1 + len(container)
        if values > _VALUES:
            raise ValueError(f"it holds more than {_VALUES:,} values")
        return container

    try:
        message = msgpack.unpackb(
            frame,
            list_hook=counted,
            object_hook=counted,
            ext_hook=_refuse_extension,
            max_array_len=_LIST_LENGTH,
            max_map_len=_MAP_LENGTH,
            max_ext_len=0,
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise UserError(
            f"The message is malformed ({str(error) or type(error).__name__}). "
            "Send one msgpack map, with pictures and other long lists as arrays."
        ) from None
    if not isinstance(message, dict):
        raise UserError(f"The message is of type {type(message).__name__}. Send a msgpack map.")
    return message


def skim(frame: bytes | str) -> dict[Any, int | float | str]:
    """The numbers and short texts at the top of a refused message, as far as they can be read."""
    found: dict[Any, Any] = {}
    if isinstance(frame, str):
        return found
    with suppress(ValueError, msgpack.UnpackException):
        reader = msgpack.Unpacker(max_buffer_size=MESSAGE_BYTES)
        reader.feed(frame)
        for _ in range(min(reader.read_map_header(), _MAP_LENGTH)):
            start = reader.tell()
            reader.skip()
            reader.skip()
            if reader.tell() - start <= _SKIMMED_BYTES:
                with suppress(UserError):
                    entry = unpack(b"\x81" + frame[start : reader.tell()])  # As a map of one.
                    found |= {key: revive(value) for key, value in entry.items()}
    return {key: value for key, value in found.items() if isinstance(value, int | float | str)}


def _refuse_extension(code: int, data: bytes) -> Any:
    raise ValueError("it holds a msgpack extension")


def revive(value: Any, name: str = "the message", depth: int = 0) -> Any:
    """`value` with its arrays as read-only NumPy arrays, and those of no dimensions as plain values."""
    if not isinstance(value, dict | list):
        return value
    if depth > _DEPTH:
        raise UserError(f"The message is nested more than {_DEPTH} deep. Send a flatter one.")
    if isinstance(value, list):
        return [revive(item, name, depth + 1) for item in value]
    if b"__ndarray__" in value:
        return read_array(value.get(b"data"), value.get(b"dtype"), value.get(b"shape"), name)
    if "__ndarray__" in value:
        return read_array(value.get("data"), value.get("dtype"), value.get("shape"), name)
    if b"__npgeneric__" in value:
        return revive(value.get(b"data"), name, depth + 1)
    return {key: revive(item, repr(key), depth + 1) for key, item in value.items()}


def read_array(data: Any, dtype: Any, shape: Any, name: str) -> Any:
    if isinstance(dtype, str) and _TEXT.fullmatch(dtype) and shape == [] and isinstance(data, bytes):
        return data.decode("utf-32-le", "replace").rstrip("\0")
    if not isinstance(dtype, str) or not _NUMBERS.fullmatch(dtype):
        raise UserError(
            f"The array under {name} has the dtype {dtype!r}. Only booleans, integers and floats are "
            "accepted, and never an object array."
        )
    is_shape = (
        isinstance(shape, list)
        and len(shape) <= _RANK
        and all(type(side) is int and side >= 0 for side in shape)
        and math.prod(max(side, 1) for side in shape) <= MESSAGE_BYTES
    )
    if (
        not is_shape
        or not isinstance(data, bytes)
        or len(data) != math.prod(shape) * np.dtype(dtype).itemsize
    ):
        raise UserError(f"The data of the array under {name} does not fit its shape, {shape!r}, and {dtype}.")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if shape else array.item()
