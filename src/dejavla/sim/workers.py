"""One process per core, for collection and rollouts."""

import gc
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING, Any, Self, TypeVar

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from dejavla.sim.catalog import Task

if TYPE_CHECKING:
    from dejavla.sim.suite import RobotEnv

Job = TypeVar("Job")
Result = TypeVar("Result")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Workers:
    """Processes that end with the `with` block, so nothing that they cache can go stale.

    Unlike multiprocessing, loky does not run the user's script again, which therefore needs no main guard.
    """

    def __init__(self, at_most: int) -> None:
        self._count = min(at_most, cpu_count())  # joblib counts within CPU affinity and container quotas.
        self._executor = ProcessPoolExecutor(self._count, initializer=_ignore_interrupts, env=_ONE_THREAD)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(kill_workers=True)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job], *, ahead: int) -> Iterator[Result]:
        """Results in the order of `jobs`. Each goes to whichever worker is free.

        At most `ahead` jobs per worker are under way or unread, which bounds memory if the reader is slow.
        """
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            # Jobs beyond loky's own small queue make its manager thread fail noisily when workers are killed.
            if len(unfinished := [future for future in pending if not future.done()]) >= 2 * self._count:
                wait(unfinished, return_when=FIRST_COMPLETED)
            pending.append(self._executor.submit(work, job))
            if len(pending) >= ahead * self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _ignore_interrupts() -> None:
    """Ctrl-C reaches the whole process group. The parent ends the workers, without a traceback from each."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


_latest_env: dict[str, "RobotEnv"] = {}


def reused_env(task: Task, options: Mapping[str, Any]) -> "RobotEnv":
    """This process's environment for `task`. Jobs come task by task, so only the latest is kept."""
    key = f"{task} {options}"
    if key not in _latest_env:
        forget_env()
        _latest_env[key] = task.make(options)
        _latest_env[key].render_on_demand = True
    return _latest_env[key]


def forget_env() -> None:
    while _latest_env:
        _latest_env.popitem()[1].close()
        gc.collect()  # Environments hold cycles, and loky restarts a worker whose memory keeps growing.
