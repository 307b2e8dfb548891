"""The processes that train one run together. A process that no launcher started is a team of one."""

import atexit
import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
from accelerate import PartialState
from torch import Tensor, distributed

from dejavla.console import console
from dejavla.errors import UserError
from dejavla.policy.hardware import pick_device

_PATIENCE = timedelta(hours=12)  # The others wait while one decodes the frames or writes a checkpoint.
_MISTAKE = 2


class Team:
    """Every process must make the same calls in the same order. Only the leader writes and talks."""

    def __init__(self, device: str | None) -> None:
        self.launched = "LOCAL_RANK" in os.environ
        self.device, self.rank, self.size = pick_device(device), 0, 1
        if self.launched:
            state = _join(on_cpu=self.device.type != "cuda")
            self.device, self.rank, self.size = state.device, state.process_index, state.num_processes
        self.leads = self.rank == 0
        if not self.leads:
            console.quiet = True

    def largest(self, *values: float) -> list[float]:
        """The largest of each value that any process holds. It does not wait for a GPU."""
        if not self.launched:
            return list(values)
        agreed = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(agreed, distributed.ReduceOp.MAX, _host_group())
        return agreed.tolist()

    def total(self, tensor: Tensor) -> Tensor:
        """Add up a tensor on the team's device, in place."""
        if self.launched:
            distributed.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def copy_leaders(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.launched else ():
            sent = tensor.contiguous()
            distributed.broadcast(sent, 0)
            tensor.copy_(sent)

    @contextmanager
    def together(self) -> Iterator[None]:
        """End the block in step. If any process meets a user's mistake all stop, and the first tells why."""
        mistake = None
        try:
            yield
        except (UserError, OSError) as error:
            mistake = error
        mine = self.size - self.rank if mistake else 0
        (first,) = self.largest(mine)
        if mistake and mine == first:
            raise mistake
        if first:
            raise SystemExit(_MISTAKE)


@cache
def _join(*, on_cpu: bool) -> PartialState:
    state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
    _host_group()
    atexit.register(_leave, state)
    return state


@cache
def _host_group() -> distributed.ProcessGroup:
    return distributed.new_group(backend="gloo", timeout=_PATIENCE)


def _leave(state: PartialState) -> None:
    """A group's threads end only with its last reference, and abort the process if they outlive Python."""
    _host_group.cache_clear()
    gc.collect()
    state.destroy_process_group()
