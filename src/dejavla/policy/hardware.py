"""Which device and precision to compute in, and how to keep a CPU busy with the work itself."""

import ctypes
import platform

import torch

from dejavla.errors import UserError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Options of glibc's mallopt.


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a CUDA or Apple GPU when there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        return torch.device(name)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The device {name!r} cannot be used ({cause}). Leave it out, or use cpu.") from None


def pick_dtype(name: str | torch.dtype) -> torch.dtype:
    key = str(name).removeprefix("torch.")
    if key not in _DTYPES:
        raise UserError(f"The dtype {name!r} is not supported. Choose from {', '.join(_DTYPES)}.")
    return _DTYPES[key]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Matrix products run in `dtype`; weights stay in fp32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def keep_freed_memory() -> None:
    """Stop glibc handing each update's activations back to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
