"""The gradient of one update, however its batch is cut and its weights are spread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from dejavla.methods.base import Figures, Stage
from dejavla.policy.hardware import computing_in
from dejavla.training.pieces import Census, Split
from dejavla.training.placing import Caller, is_sharded, local
from dejavla.training.team import Team


class Gradients:
    """For the weights of one stage. Gradients and figures are to be averaged over the processes.

    A batch that is not `Split` is taken whole by every process, so its samples may depend on each other.
    """

    def __init__(
        self, weights: Sequence[nn.Parameter], team: Team, dtype: torch.dtype, sharded: Caller | None
    ) -> None:
        self._weights, self._team, self._dtype, self._is_sharded = weights, team, dtype, sharded is not None
        self._call: Any = sharded or Caller(nn.Module())
        self._unshared: Callable[[], AbstractContextManager[None]] = nullcontext
        if team.launched and sharded is None:
            # Any batch may leave weights unused. A spare one keeps DDP from advising against the search.
            spare = nn.Parameter(torch.zeros(1, device=team.device))
            self._call = nn.parallel.DistributedDataParallel(
                Caller(nn.ParameterList([*weights, spare])),
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
            self._unshared = self._call.no_sync

    def compute(self, stage: Stage, batch: Any, progress: float, seed: int) -> Figures:
        """Fill the weights' gradients, and return this process's figures."""

        def forward(part: Any, context: AbstractContextManager[Any]) -> Figures:
            torch.manual_seed(seed)
            # A recomputation that stopped within a sharded layer would skip its hooks.
            early_stop = set_checkpoint_early_stop(not self._is_sharded)
            with computing_in(self._dtype, self._team.device), early_stop, context:
                return stage.figures(part, progress)

        totals: Figures = {}

        def learn(part: Any, context: AbstractContextManager[Any], weight: float) -> None:
            def loss() -> Tensor:
                figures = forward(part, context)
                for name, value in figures.items():
                    totals[name] = totals.get(name, 0) + weight * value.detach().float()
                losses: Any = sum(value for name, value in figures.items() if name.startswith("loss"))
                return weight * losses

            if (total := self._call(loss)).requires_grad:  # Frozen parts may leave a batch nothing to teach.
                total.backward()

        if isinstance(batch, Split):
            census, (first, *others) = Census(self._team), batch
            with torch.no_grad():
                for piece in others:
                    forward(batch[piece], census.note(piece))
            for piece in (first, *others):
                with nullcontext() if piece == [*batch][-1] else self._unshared():
                    learn(batch[piece], census.weigh(piece), piece.share * self._team.size)
        else:
            learn(batch, nullcontext(), 1.0)
        if self._is_sharded:
            self._average_unsharded()
        return totals

    @torch.no_grad()
    def clip(self, limit: float) -> Tensor:
        """Returns the norm before clipping."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        norm = self._norm([each for each in gradients if not is_sharded(each)])
        if self._is_sharded:
            shards = self._norm([local(each) for each in gradients if is_sharded(each)])
            norm = (norm.square() + self._team.total(shards.square())).sqrt()
        if gradients:
            torch._foreach_mul_([local(each) for each in gradients], (limit / (norm + 1e-6)).clamp(max=1))
        return norm

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(tensors).to(self._team.device)

    def _average_unsharded(self) -> None:
        """After the backward pass, as a weight that only some processes used would put FSDP out of step."""
        weights = [weight for weight in self._weights if not is_sharded(weight)]
        anywhere = self._team.largest(*(weight.grad is not None for weight in weights))
        if used := [weight for weight, is_used in zip(weights, anywhere, strict=True) if is_used]:
            flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in used])
            parts = self._team.total(flat).div_(self._team.size).split([weight.numel() for weight in used])
            for weight, part in zip(used, parts, strict=True):
                weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape))
