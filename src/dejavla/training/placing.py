"""Putting a model on the team's devices. Sharding comes from outside, so models know nothing of it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dejavla.nn.trunk import Stream
from dejavla.policy.graphs import compile_layers
from dejavla.policy.model import Model
from dejavla.training.parts import is_adapter
from dejavla.training.settings import TrainSettings
from dejavla.training.team import Team

_SMALLEST_SHARDED = 32  # Rows. Less is not worth a message.


class Caller(nn.Module):
    """Makes any computation a forward pass of these parts, which is what DDP and FSDP hook into."""

    def __init__(self, parts: nn.Module) -> None:
        super().__init__()
        self.parts = parts

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


def place(model: Model, settings: TrainSettings, team: Team, dtype: torch.dtype) -> Caller | None:
    """Returns what passes with gradients must go through, if the weights are sharded."""
    for stream in model.modules():
        if isinstance(stream, Stream):
            stream.recompute = settings.gradient_checkpointing
    if settings.compile:
        compile_layers(model)
    root = _shard(model, team, dtype) if settings.fsdp and team.launched else None
    model.to(team.device)
    team.copy_leaders(each for each in (*model.parameters(), *model.buffers()) if not is_sharded(each))
    if root is not None:
        root(lambda: None)  # FSDP finds its parts in its first pass.
    return root


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # Importing DTensor to ask would slow every start.


def local(tensor: Any) -> Tensor:
    """The part that this process holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Every process must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, weight: Any) -> Tensor:
    """A whole tensor of the weight's shape, on its device and sharded as it is."""
    if not is_sharded(weight):
        return tensor.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def _shardable(model: Model) -> list[nn.Linear | nn.Embedding]:
    """The matrices of the deep networks that every sample passes through, and tables of words.

    A picture encoder whose features are cached stays whole, as one process may run it alone.
    """
    backbone = model.backbone
    streams = [part for part in model.modules() if isinstance(part, Stream)]
    stacks = [part for part in backbone.modules() if isinstance(part, nn.ModuleList)]
    inner = nn.ModuleList([*streams, *stacks]).named_modules()
    linear = [part for name, part in inner if isinstance(part, nn.Linear) and not is_adapter(name)]
    tables = [part for part in backbone.modules() if isinstance(part, nn.Embedding)]
    encoder = backbone.picture_encoder() if backbone.sees_frozen else None
    kept_whole = set(encoder.modules()) if encoder else set()
    owners = Counter(id(weight) for part in model.modules() for weight in part.parameters(recurse=False))
    parts: list[nn.Linear | nn.Embedding] = [*linear, *tables]
    return [
        part
        for part in parts
        if len(part.weight) >= _SMALLEST_SHARDED and owners[id(part.weight)] == 1 and part not in kept_whole
    ]


def _shard(model: Model, team: Team, dtype: torch.dtype) -> Caller:
    """Each matrix is gathered only while it is used, and goes to the device as a shard."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(team.device.type, (team.size,))
    parts = _shardable(model)
    for part in parts:
        # A change in place to a view would drop the hook that gathers the matrix for the backward pass.
        part.register_forward_hook(lambda _, __, output: output if output._base is None else output.clone())
        # Autocast would keep a cast copy of every matrix for the backward pass.
        precision = MixedPrecisionPolicy(dtype if isinstance(part, nn.Linear) else None, torch.float32)
        fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    root = Caller(nn.ModuleList(parts))
    fully_shard(root, mesh=mesh)
    return root
