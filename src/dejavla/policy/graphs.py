"""Compilation, and CUDA graphs. Both wrap the one model.

A chunk is thousands of small kernels, and launching them one by one from Python takes longer than they run.
On a GPU the sampler is therefore recorded once for each shape of input, and then replayed.
"""

import gc
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from dejavla.backbones.pretrained import VisionLanguage
from dejavla.console import say
from dejavla.nn.streams import Layer
from dejavla.policy.model import Model

_MOST_GRAPHS = 16  # Each holds its activations' memory. Further shapes run without one.
_MOST_COMPILED = 64  # Variants of one function: each kind of layer, with and without gradients.
_WARM_UP_CALLS = 2
_TOLERANCE, _TOLERANCE_IN_BF16 = (
    1e-3,
    3e-2,
)  # Of a graph's scaled actions. Its kernels may sum in another order.
_recording = threading.Lock()


def speed_up(model: Model, *, compile: bool) -> None:
    """Wrap the methods of a model that is ready for inference. It stays the same model."""
    if compile:  # Apart, since the whole sampler would be compiled once for each Euler step.
        for name in ("encode", "denoise"):
            setattr(model, name, torch.compile(getattr(model, name), dynamic=False))
        if isinstance(model.backbone, VisionLanguage):
            model.backbone.keeps_shapes = True
    if model.device.type == "cuda" and model.backbone.pretrained:
        model.sample = Replayed(model.sample, model.device)  # type: ignore[method-assign]


def compile_layers(model: Model) -> None:
    """For training. Layers of one kind share what is compiled, so this takes seconds, not minutes."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILED)
    for layer in model.backbone.modules():
        if isinstance(layer, Layer):
            for name in ("heads", "update"):
                setattr(layer, name, torch.compile(getattr(layer, name)))


Call = Callable[[], Any]


def _capture(call: Call, device: torch.device) -> Call:
    """Gives a call that runs the same kernels on the same memory, and returns copies of their results."""
    with _recording, torch.cuda.device(device):
        graph, aside = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):  # It also restores the thread's stream, as a failed capture does not.
            # Libraries choose their kernels, and compilation happens, in calls that are not recorded.
            for _ in range(_WARM_UP_CALLS):
                call()
            gc.collect()  # A dropped policy's graphs must not be freed during the capture.
            # PyTorch's own stream is on the first GPU that it recorded, and would miss another's kernels.
            with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
                output = call()

    def replay() -> Any:
        graph.replay()
        copies = tree_map_only(Tensor, Tensor.clone, output)
        torch.cuda.current_stream(device).synchronize()  # The next caller may be on another stream.
        return copies

    return replay


@dataclass(frozen=True)
class _Recorded:
    inputs: list[Tensor | None]
    replay: Call

    def __call__(self, leaves: list[Any]) -> Any:
        for kept, leaf in zip(self.inputs, leaves, strict=True):
            if kept is not None:
                kept.copy_(leaf)
        return self.replay()


class Replayed:
    """Calls a function of tensors, which may lie in tuples and dicts. Threads may share it.

    A graph is used only once it has given the function's own result. After one that fails, none is.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        capture: Callable[[Call, torch.device], Call] = _capture,
    ) -> None:
        self._function, self._device, self._capture = function, device, capture
        self._graphs: dict[Hashable, _Recorded] = {}
        self._room = _MOST_GRAPHS
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        leaves, tree = tree_flatten((arguments, named))
        # Anything else, such as a memory that grows, could change without a graph's knowing.
        is_plain = all(it is None or (isinstance(it, Tensor) and it.device == self._device) for it in leaves)
        if is_plain and torch.is_inference_mode_enabled():
            shapes = [None if leaf is None else (leaf.shape, leaf.dtype) for leaf in leaves]
            key = (str(tree), torch.is_autocast_enabled(self._device.type), *shapes)
            with self._lock:
                if key in self._graphs:
                    return self._graphs[key](leaves)
                if len(self._graphs) < self._room:
                    result = self._function(*arguments, **named)
                    self._record(key, leaves, tree, result)
                    return result
        return self._function(*arguments, **named)

    def _record(self, key: Hashable, leaves: list[Any], tree: TreeSpec, expected: Any) -> None:
        tolerance = _TOLERANCE_IN_BF16 if torch.is_autocast_enabled(self._device.type) else _TOLERANCE
        try:
            # On zeros, so that a graph which holds on to any value of its recording gives another result.
            inputs = [None if leaf is None else torch.zeros_like(leaf) for leaf in leaves]
            arguments, named = tree_unflatten(inputs, tree)
            graph = _Recorded(
                inputs, self._capture(partial(self._function, *arguments, **named), self._device)
            )
            torch.testing.assert_close(graph(leaves), expected, atol=tolerance, rtol=tolerance)
        except (RuntimeError, AssertionError) as error:
            self._graphs, self._room = {}, 0
            cause = str(error).strip().partition("\n")[0]
            say(f"A CUDA graph failed ({cause}). Chunks run without one from now on, which is slower.")
        else:
            self._graphs[key] = graph
