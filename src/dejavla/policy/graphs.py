"""Compilation, and CUDA graphs. Both wrap the one model.

A chunk is thousands of small kernels, and launching them one by one from Python takes longer than they run.
On a GPU the sampler is therefore recorded once for each shape of input, and then replayed.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from dejavla.backbones.pretrained import VisionLanguage
from dejavla.nn.streams import Layer
from dejavla.policy.model import Model

_MOST_GRAPHS = 16  # Each holds its activations' memory. Further shapes run without one.
_MOST_COMPILED = 64  # Variants of one function: each kind of layer, with and without gradients.
_WARM_UP_CALLS = 2
_recording = threading.Lock()


def speed_up(model: Model, *, compile: bool) -> None:
    """Wrap the methods of a model that is ready for inference. It stays the same model."""
    if compile:  # Apart, since the whole sampler would be compiled once for each Euler step.
        for name in ("encode", "denoise"):
            setattr(model, name, torch.compile(getattr(model, name), dynamic=False))
        if isinstance(model.backbone, VisionLanguage):
            model.backbone.keeps_shapes = True
    if model.device.type == "cuda" and model.backbone.pretrained:
        model.sample = Replayed(model.sample)  # type: ignore[method-assign]


def compile_layers(model: Model) -> None:
    """For training. Layers of one kind share what is compiled, so this takes seconds, not minutes."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILED)
    for layer in model.backbone.modules():
        if isinstance(layer, Layer):
            for name in ("heads", "update"):
                setattr(layer, name, torch.compile(getattr(layer, name)))


@dataclass(frozen=True)
class _Recorded:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    output: Any


class Replayed:
    """Calls a function of tensors, which may lie in tuples and dicts. Threads may share it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[Hashable, _Recorded] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        leaves, tree = tree_flatten((arguments, named))
        # Anything else, such as a memory that grows, could change without a graph's knowing.
        is_plain = all(leaf is None or (isinstance(leaf, Tensor) and leaf.is_cuda) for leaf in leaves)
        if not (is_plain and torch.is_inference_mode_enabled()):
            return self._function(*arguments, **named)
        shapes = [None if leaf is None else (leaf.shape, leaf.dtype) for leaf in leaves]
        key = (str(tree), torch.is_autocast_enabled("cuda"), *shapes)
        device = next(leaf.device for leaf in leaves if leaf is not None)
        with self._lock, torch.cuda.device(device):
            if key not in self._graphs:
                if len(self._graphs) == _MOST_GRAPHS:
                    return self._function(*arguments, **named)
                inputs = [None if leaf is None else leaf.clone() for leaf in leaves]
                self._graphs[key] = self._record(inputs, *tree_unflatten(inputs, tree))
            recorded = self._graphs[key]
            for kept, leaf in zip(recorded.inputs, leaves, strict=True):
                if leaf is not None:
                    kept.copy_(leaf)
            recorded.graph.replay()
            return tree_map_only(Tensor, Tensor.clone, recorded.output)

    def _record(self, inputs: list[Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> _Recorded:
        graph, aside = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with _recording:
            # Libraries choose their kernels, and compilation happens, in calls that are not recorded.
            aside.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(aside):
                for _ in range(_WARM_UP_CALLS):
                    self._function(*arguments, **named)
            torch.cuda.current_stream().wait_stream(aside)
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                output = self._function(*arguments, **named)
        return _Recorded(graph, inputs, output)
