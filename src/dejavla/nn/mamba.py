"""Mamba in plain PyTorch, with its state handed in and out so that it can run a step at a time.

Axes: B batch, T steps, W width, C = 2W inner channels, N state size.
"""

import math

import torch
from torch import Tensor, nn

_KERNEL = 4
State = tuple[Tensor, ...]


class _MambaLayer(nn.Module):
    def __init__(self, width: int, state_size: int) -> None:
        super().__init__()
        inner = 2 * width
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.enter = nn.Linear(width, 2 * inner, bias=False)
        self.kernel = nn.Parameter(torch.empty(_KERNEL, inner).uniform_(-0.5, 0.5))
        self.interval = nn.Linear(inner, inner)
        self.write_and_read = nn.Linear(inner, 2 * state_size, bias=False)
        self.log_rate = nn.Parameter(torch.arange(1.0, state_size + 1).log()[:, None].repeat(1, inner))
        self.skip = nn.Parameter(torch.ones(inner))
        self.leave = nn.Linear(inner, width, bias=False)
        with torch.no_grad():
            intervals = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            self.interval.bias.copy_(intervals.expm1().log())  # The inverse of softplus.

    def forward(
        self, inputs: Tensor, valid: Tensor, state: State | None, cut: int | None
    ) -> tuple[Tensor, State]:
        steps = inputs.shape[1]
        x, gate = self.enter(self.norm(inputs)).chunk(2, dim=-1)  # [B, T, C] each
        if state is None:
            state = (x.new_zeros(len(x), *self.log_rate.shape), x.new_zeros(len(x), _KERNEL - 1, x.shape[2]))
        hidden, recent = state  # [B, N, C] and [B, 3, C]

        padded = torch.cat([recent, x * valid[..., None]], dim=1)
        taps = torch.stack([padded[:, tap : tap + steps] * self.kernel[tap] for tap in range(_KERNEL)])
        x = nn.functional.silu(taps.sum(dim=0))
        interval = nn.functional.softplus(self.interval(x)) * valid[..., None]
        write, read = self.write_and_read(x).chunk(2, dim=-1)  # [B, T, N] each
        rate = -self.log_rate.exp()

        # One step at a time, the [B, N, C] terms stay in the processor's cache.
        outputs = []
        by_step = (part.unbind(1) for part in (interval, interval * x, write, read))
        for step, (elapsed, written, where, asked) in enumerate(zip(*by_step, strict=True)):
            if cut and step % cut == 0:
                hidden = hidden.detach()
            decay = (elapsed[:, None] * rate).exp()
            hidden = torch.addcmul(decay * hidden, where[:, :, None], written[:, None])
            outputs.append((hidden * asked[:, :, None]).sum(dim=1))
        y = torch.stack(outputs, dim=1) + self.skip * x
        return inputs + self.leave(y * nn.functional.silu(gate)), (hidden, padded[:, 1 - _KERNEL :])


class Mamba(nn.Module):
    """`cut` stops gradients through the state every so many steps; the state itself carries on."""

    def __init__(self, width: int, layers: int, state_size: int, cut: int | None = None) -> None:
        super().__init__()
        self.cut = cut
        self.layers = nn.ModuleList(_MambaLayer(width, state_size) for _ in range(layers))

    def forward(self, inputs: Tensor, valid: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Encode inputs [B, T, W] after `state`. Steps before the first `valid` [B, T] one leave no trace."""
        after: State = ()
        # Slow decays round to 1 in bf16.
        with torch.autocast(inputs.device.type, enabled=False):
            hidden = inputs.float()
            for depth, layer in enumerate(self.layers):
                hidden, kept = layer(hidden, valid, state and state[2 * depth : 2 * depth + 2], self.cut)
                after += kept
        return hidden, after
