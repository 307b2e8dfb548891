"""What a script that calls `dejavla` can rely on: its standard output and its exit status."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from dejavla.errors import UserError, visible

_STDOUT, _STDERR = 1, 2
_MISTAKE = 2
_INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Leave `sys.stdout` as the only way to standard output, out of reach of C libraries and workers.

    The descriptor is never put back, since C's buffers are flushed as late as the process's exit.
    """
    with os.fdopen(os.dup(_STDOUT), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as reserved:
        os.dup2(_STDERR, _STDOUT)
        with redirect_stdout(reserved):
            yield


@contextmanager
def explained_exits() -> Iterator[None]:
    """Only a fault of dejavla's own ends in a traceback. `kill` acts as Ctrl-C, so that workers end too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (UserError, OSError) as error:
        print(f"error: {visible(_message(error))}", file=sys.stderr)
        sys.exit(_MISTAKE)


def _message(error: UserError | OSError) -> str:
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error)
    where = f": {error.filename}" if error.filename else ""
    return f"{error.strerror}{where}. Check the path, its permissions and the free space, and try again."
