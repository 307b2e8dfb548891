"""UAOR as hooks on a Hugging Face model with Llama's or Gemma's layers.

Axes: B batch, T rows, W width, N read rows. The hooks sit on the parts of a layer, so they also run where a
program calls those parts itself.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dejavla.errors import UserError
from dejavla.uaor.lenses import VocabularyLens
from dejavla.uaor.lookup import Lookup, Roles, last_row
from dejavla.uaor.reinjection import Reinjection, Trace
from dejavla.uaor.settings import UAORSettings
from dejavla.uaor.trigger import Survey, Trigger

Rows = slice | Tensor  # The same rows of each sample; or bool [B, T] to choose, int64 [B, N] to read.


def attach(
    model: Any, *, observation: Rows | None = None, read: Rows | None = None, seed: int = 0, **settings: Any
) -> "Attachment":
    """Switch UAOR on in `model`, until `remove` is called or a `with` block on the result ends.

    `observation` marks the rows to look up: by default the image tokens or, without any, the whole prompt.
    `read` marks those whose entropy counts: by default each sample's last token. `settings` are the fields
    of `UAORSettings`. In training mode it does nothing.
    """
    return Attachment(model, UAORSettings.parse(settings), observation, read, seed)


class _Call(threading.local):
    """The forward call that this thread is in."""

    def __init__(self) -> None:
        self.arguments: list[dict[str, Any]] = []  # The model's, then those of its decoder.
        self.rows: tuple[Rows | None, Rows | None] = (None, None)
        self.reinjection: Reinjection | None = None
        self.lookup: Lookup | None = None
        self.observed: Tensor | None = None
        self.inputs = torch.empty(0)  # Of the feed-forward step under way.


class Attachment:
    trace: Trace | None = None  # Of the latest forward call.

    def __init__(
        self, model: Any, settings: UAORSettings, observation: Rows | None, read: Rows | None, seed: int
    ) -> None:
        self._model, self._decoder, self._head = model, *_parts(model)
        layers = self._decoder.layers
        self.settings, self.layers = settings, settings.window(len(layers) - 2)
        self._rows, self._seed = (observation, read), seed
        self._call = _Call()
        self._prompts: WeakKeyDictionary[Any, Lookup] = WeakKeyDictionary()  # By key-value cache.
        self._survey: Survey | None = None
        self._trigger: Trigger | None = None

        self._hooks = []
        for module in dict.fromkeys((model, self._decoder)):
            self._hooks.append(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._hooks.append(module.register_forward_hook(self._leave, always_call=True))
        for depth, layer in enumerate(layers):
            # From Gemma 2 on, a norm follows the feed-forward step, and is part of what the layer adds.
            last = getattr(layer, "post_feedforward_layernorm", layer.mlp)
            self._hooks += [
                layer.input_layernorm.register_forward_pre_hook(partial(self._read, depth)),
                layer.mlp.register_forward_pre_hook(self._keep_inputs),
                last.register_forward_hook(partial(self._write, depth)),
            ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @contextmanager
    def rows(self, *, observation: Rows | None = None, read: Rows | None = None) -> Iterator[None]:
        """Mark other rows for this thread's calls in the block."""
        before, self._call.rows = self._call.rows, (observation, read)
        try:
            yield
        finally:
            self._call.rows = before

    def calibrate(
        self, batches: Iterable[Mapping[str, Any]], forward: Callable[..., Any] | None = None
    ) -> None:
        """Fix the thresholds from batches of the model's keyword arguments: 500 observations or more."""
        settings, entropies, observed = self.settings, list[Tensor](), None
        self.settings, self._trigger = settings.model_copy(update={"trigger": "off", "content": "none"}), None
        try:
            for batch in batches:
                self.trace = None
                with torch.no_grad():
                    (forward or self._model)(**batch)
                if self.trace is None:
                    raise UserError("UAOR is inactive in training mode. Call model.eval() first.")
                entropies.append(self.trace.entropy.cpu())
                observed = self._call.observed
        finally:
            self.settings, self._trigger = settings, None
        if observed is None:
            raise UserError("Calibration needs at least one batch.")
        self._survey = Survey(torch.cat(entropies), observed[None])

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters
        self._call.arguments.append(dict(zip(names, args, strict=False)) | kwargs)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], outputs: Any) -> None:
        call = self._call
        call.arguments.pop()
        if call.lookup is not None:
            for value in outputs.values() if isinstance(outputs, Mapping) else outputs or ():
                if _is_cache(value):
                    self._prompts[value] = call.lookup
        call.lookup = call.reinjection = None

    def _read(self, depth: int, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        """A layer's input is the output of the one before it."""
        if depth == 0:
            self._call.reinjection = None if self._decoder.training else self._begin(args[0].detach())
        elif self._call.reinjection is not None:
            with torch.no_grad():
                self._call.reinjection.after_layer(depth - 1, args[0])

    def _keep_inputs(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if self._call.reinjection is not None:
            self._call.inputs = args[0]

    def _write(self, depth: int, module: nn.Module, args: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        call = self._call
        if call.reinjection is None:
            return outputs
        outputs = call.reinjection.feed_forward(depth, call.inputs, outputs)
        if depth == self.layers[-1] + 1:
            self.trace = Trace(*(part.detach() for part in call.reinjection.trace))
            call.reinjection, call.inputs = None, torch.empty(0)
            assert self._trigger is not None
            self._trigger.note(self.trace.entropy)
        return outputs

    def _begin(self, tokens: Tensor) -> Reinjection:
        call, settings = self._call, self.settings
        if self._trigger is None:
            self._trigger = Trigger(settings, len(self.layers), tokens.shape[-1], self._survey, self._seed)
        draw = self._trigger.draw(len(tokens), tokens.device)
        caches = [value for given in call.arguments for value in given.values() if _is_cache(value)]
        # The words that `generate` adds look up their prompt's observation.
        earlier = self._prompts.get(caches[0]) if caches and caches[0].get_seq_length() else None
        roles = self._roles(tokens, continuing=earlier is not None)
        call.lookup = earlier or Lookup(settings, tokens, roles, draw.foreign)
        if settings.trigger == "off":
            call.observed = tokens[0, roles.pictures[0]]
        cap = getattr(self._decoder.config, "final_logit_softcapping", None)
        lens = VocabularyLens(self._normalise, self._head.weight.detach(), cap)
        depth = len(self._decoder.layers)
        return Reinjection(settings, lens, call.lookup, roles, draw.thresholds, self.layers, depth)

    def _normalise(self, rows: Tensor) -> Tensor:
        normalised = self._decoder.norm(rows)
        return normalised[0] if isinstance(normalised, tuple) else normalised  # openpi's also gives a gate.

    def _roles(self, tokens: Tensor, continuing: bool) -> Roles:
        (batch, length, _), call = tokens.shape, self._call
        given = call.arguments[0] if call.arguments else {}
        valid = _valid(given.get("attention_mask"), tokens)
        observation, read = (
            None if continuing else fixed if now is None else now
            for fixed, now in zip(self._rows, call.rows, strict=True)
        )
        places = torch.arange(length, device=tokens.device).expand(batch, -1)
        image_token, ids = getattr(self._model.config, "image_token_id", None), given.get("input_ids")
        if isinstance(observation, slice):
            pictures = torch.zeros_like(valid).scatter(1, places[:, observation], True)
        elif observation is not None:
            if observation.dtype != torch.bool or observation.shape != valid.shape:
                raise UserError(f"observation must be a slice, or bool of shape {tuple(valid.shape)}.")
            pictures = observation.to(valid.device)
        elif image_token is not None and ids is not None and ids.shape == valid.shape:
            pictures = ids == image_token
            pictures = pictures | ~pictures.any(dim=1, keepdim=True)
        else:
            pictures = valid
        if isinstance(read, slice):
            read = places[:, read]
        elif read is not None and (read.dtype != torch.int64 or read.ndim != 2 or len(read) != batch):
            raise UserError(f"read must be a slice, or int64 of shape ({batch}, rows).")
        return Roles(
            valid=valid,
            pictures=pictures & valid,
            state=torch.zeros_like(valid),
            text=valid & ~pictures,
            read=last_row(valid) if read is None else read.to(valid.device) % length,
        )


def _parts(model: Any) -> tuple[Any, Any]:
    """The stack of layers and the output head. A bare decoder's embedding stands in for a head."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else None
    layers = getattr(decoder, "layers", ())
    fits = all(hasattr(layer, "input_layernorm") and hasattr(layer, "mlp") for layer in layers)
    if len(layers) < 2 or not fits or not hasattr(decoder, "norm"):
        raise UserError(
            f"UAOR cannot attach to {type(model).__name__}. It needs a Hugging Face model whose decoder is "
            "laid out as Llama's or Gemma's: `norm`, and several `layers` with `input_layernorm` and `mlp`."
        )
    return decoder, model.get_output_embeddings() or model.get_input_embeddings()


def _valid(mask: Any, tokens: Tensor) -> Tensor:
    """bool [B, T], from any form of attention mask that the models take."""
    batch, length, _ = tokens.shape
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor):
        return torch.ones(batch, length, dtype=torch.bool, device=tokens.device)
    if mask.ndim == 2:
        return mask[:, -length:].to(tokens.device, torch.bool)
    # A prompt's padding does not see itself. A cache may make the mask wider than the prompt is long.
    seen = (mask if mask.dtype == torch.bool else mask > -1e4)[:, 0].to(tokens.device)
    return (seen.any(dim=-1) if length == 1 else seen.diagonal(dim1=1, dim2=2)).expand(batch, -1)


def _is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")
