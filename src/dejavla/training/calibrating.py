"""Calibrating UAOR: how uncertain each layer usually is on a policy's data.

Axes: N observations, B batch, L layers that have an output, R read layers, W the context's width.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import scipy
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dejavla.backbones.base import Spans
from dejavla.console import progress_bar, say
from dejavla.methods.base import Sample
from dejavla.methods.corpus import Corpus, Rows
from dejavla.nn.trunk import Block
from dejavla.policy.calibration import Calibration
from dejavla.policy.model import Model
from dejavla.policy.reinjecting import Reinjector, deepest_reading, roles_in, vocabulary_lens
from dejavla.policy.run import CALIBRATION_FILE
from dejavla.training.features import with_features
from dejavla.training.samples import Sampler
from dejavla.uaor.lenses import BinLens, Lens, action_bins, fit_bin_lens, marginal_lens
from dejavla.uaor.lookup import Lookup
from dejavla.uaor.reinjection import Trace
from dejavla.uaor.settings import UAORSettings
from dejavla.uaor.trigger import thresholds_for

OBSERVATIONS = 512
_FITTED_ROWS = 4096
_TIMELINE_STEPS = 48
_BRIEF_SECONDS, _BRIEF_SHARE = 30, 0.025  # For each pass; the share is of a timed run.
_FEWEST = 16  # Observations in a pass that is short of time.
_STORED_OBSERVATIONS = 4
_PIXELS_AT_ONCE = 1 << 19
_READS, _LENSES = (get_args(UAORSettings.model_fields[name].annotation) for name in ("read", "lens"))


@dataclass(frozen=True)
class _Seen:
    rows: Tensor  # [N, L, reads, W]: each way's read row, after each layer.
    actions: Tensor  # [N, A]: the first of each chunk, scaled.
    observations: Tensor  # [a few, rows, W]
    alignment: list[float]  # [L]: how alike the lookup's results are for different rows.


class _Recorder:
    """A tap that changes nothing."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.rows: list[Tensor] = []
        self.alignments: list[Tensor] = []

    def watch(self, context: Block, spans: Spans) -> "_Recorder":
        self._roles = roles = roles_in(self._model, context, spans)
        tokens = context.tokens[:, 0]
        self._read = torch.cat([roles.read_rows(UAORSettings(read=read)) for read in _READS], dim=1)
        self._lookup = Lookup(UAORSettings(), tokens, roles, None)
        self.observations = [
            row[kept] for row, kept in zip(tokens, roles.pictures | roles.state, strict=True)
        ]
        return self

    def feed_forward(self, depth: int, normed: Tensor, output: Tensor) -> Tensor:
        valid = self._roles.valid
        directions, count = (
            nn.functional.normalize(self._lookup(normed), dim=-1) * valid[..., None],
            valid.sum(1),
        )
        self.alignments.append((directions.sum(dim=1).square().sum(dim=1) - count) / (count * (count - 1)))
        return output

    def after_layer(self, depth: int, hidden: Tensor) -> None:
        self.rows.append(hidden.take_along_dim(self._read[..., None], dim=1).float())


def calibrate_briefly(
    model: Model, folder: Path, trained: Corpus, held_out: Corpus | None, minutes: float | None = None
) -> None:
    """At the end of every training, so that the run's folder is all that UAOR needs.

    A finished run that is resumed keeps the calibration that it has, which may be the user's own.
    """
    if deepest_reading(model) >= 0 and not (folder / CALIBRATION_FILE).exists():
        seconds = min(_BRIEF_SECONDS, _BRIEF_SHARE * 60 * (minutes or math.inf))
        calibrate_on(model, folder, trained, held_out, seconds=seconds)


@torch.no_grad()
def calibrate_on(
    model: Model,
    folder: Path,
    trained: Corpus,
    held_out: Corpus | None,
    observations: int = OBSERVATIONS,
    seconds: float = math.inf,
) -> dict[str, Any]:
    """Save a calibration in `folder` and return its findings. Each of four passes stops after `seconds`.

    The methods must have prepared the held-out corpus or, without one, the other.
    """
    UAORSettings().window(deepest_reading(model))  # One that is too shallow is refused at once.
    shown, findings = held_out or trained, dict[str, Any](surprise=None, surprise_of_frequencies=None)
    rows = _shuffled(shown, observations)
    seen = _look(model, shown, rows, seconds)

    heads: dict[str, BinLens] = {}
    lenses: dict[str, Lens]
    if model.backbone.word_head is not None:
        lenses = dict.fromkeys(_LENSES, vocabulary_lens(model))
    else:
        for method in model.methods if held_out else ():
            method.prepare(trained)
        heads, findings = _fit_heads(_look(model, trained, _shuffled(trained, _FITTED_ROWS), seconds), seen)
        lenses = dict(heads)
    measured = {
        lens: torch.cat([lens(some) for some in seen.rows.split(8)]).cpu() for lens in lenses.values()
    }
    entropies = {
        f"{read}.{name}": measured[lens][..., number].clone()
        for number, read in enumerate(_READS)
        for name, lens in lenses.items()
    }
    calibration = Calibration(entropies, seen.observations.cpu(), heads, {})

    reinjector = Reinjector(model, UAORSettings(), calibration)
    window, surveyed = reinjector.window, calibration.survey(reinjector.settings, reinjector.window).entropies
    trace, errors = _act(model, reinjector, shown, rows[: len(surveyed)], seconds)
    findings |= {
        "observations": len(surveyed),
        "held_out": held_out is not None,
        "layers": list(window),
        "entropy": surveyed.mean(dim=0).tolist(),
        "thresholds": thresholds_for(reinjector.settings, surveyed).tolist(),
        "rates": trace.fired.float().mean(dim=0).tolist(),
        "change": (trace.change.sum(dim=0) / trace.fired.sum(dim=0).clamp(min=1)).tolist(),
        "alignment": [seen.alignment[depth + 1] for depth in window],
        "error_correlation": _rank_correlation(trace.entropy.mean(dim=1), errors),
        "timeline": _timeline(model, reinjector, shown, seconds),
    }
    replace(calibration, findings=findings).save(folder)
    if len(surveyed) < len(rows):
        say(
            f"To save time, UAOR is calibrated on only {len(surveyed)} frames. `dejavla calibrate` does more."
        )
    return findings


def _shuffled(corpus: Corpus, count: int) -> Rows:
    """In an order whose every beginning is a fair sample."""
    rows = np.unique(with_features(corpus, corpus.drawable))
    return np.random.default_rng(0).permutation(rows)[:count]


def _samples(model: Model, corpus: Corpus, rows: Rows, seconds: float) -> Iterator[Sample]:
    sampler, deadline = Sampler(model), time.monotonic() + seconds
    size = min(max(_PIXELS_AT_ONCE // model.layout.image_size**2, 1), 8 if model.backbone.pretrained else 64)
    with progress_bar() as bar:
        for start in bar.track(range(0, len(rows), size), description="Calibrating UAOR"):
            if start >= _FEWEST and time.monotonic() > deadline:
                return
            yield send_to_device(sampler.sample(corpus, rows[start : start + size]), model.device)


def _look(model: Model, corpus: Corpus, rows: Rows, seconds: float) -> _Seen:
    """What the layers hold, with reinjection off."""
    read, actions, alignments, stored = [], [], [], list[Tensor]()
    for sample in _samples(model, corpus, rows, seconds):
        recorder = _Recorder(model)
        model.encode(sample.inputs, recorder.watch)
        read.append(torch.stack(recorder.rows, dim=1))
        actions.append(model.folding.actions(sample.chunk, sample.inputs.robots)[:, 0])
        alignments.append(torch.stack(recorder.alignments, dim=1))
        stored = [*stored, *recorder.observations][:_STORED_OBSERVATIONS]
    fewest = min(map(len, stored))  # Robots may differ in their number of cameras.
    observations = torch.stack([each[:fewest].float() for each in stored])
    return _Seen(
        torch.cat(read), torch.cat(actions), observations, torch.cat(alignments).mean(dim=0).tolist()
    )


def _fit_heads(fitted: _Seen, scored: _Seen) -> tuple[dict[str, BinLens], dict[str, float]]:
    """The action-bin heads, and how well the shared one tells the actions of `scored`."""
    low, high = fitted.actions.aminmax(dim=0)
    moving = high > low if (high > low).any() else high == low  # A padded or constant action tells nothing.
    bins, later = (action_bins(each.actions, low, high)[:, moving] for each in (fitted, scored))
    rows = fitted.rows[:, :, 0]
    heads = {"shared": fit_bin_lens(rows, bins), "final": fit_bin_lens(rows[:, -1:], bins)}
    rivals = {"surprise": heads["shared"], "surprise_of_frequencies": marginal_lens(bins, rows.shape[-1])}
    return heads, {name: head.surprise(scored.rows[:, :, 0], later).item() for name, head in rivals.items()}


def _act(
    model: Model, reinjector: Reinjector, corpus: Corpus, rows: Rows, seconds: float
) -> tuple[Trace, Tensor]:
    """With reinjection on: the trace [N, R], and each chunk's squared error [N]."""
    trigger, generator, traces, errors = reinjector.start(0), torch.Generator().manual_seed(0), [], []
    for sample in _samples(model, corpus, rows, seconds):
        truth = model.folding.actions(sample.chunk, sample.inputs.robots)
        batch, steps, width = truth.shape
        noise = torch.randn(batch, 1, steps, sum(model.widths), generator=generator).to(model.device)
        chunks, trace = reinjector.sample(sample.inputs, noise, trigger.draw(batch, model.device), None)
        squares = (chunks[:, 0, :, :width] - truth).square().mean(dim=-1) * sample.valid
        errors.append(squares.sum(dim=1) / sample.valid.sum(dim=1).clamp(min=1))
        traces.append(trace)
    return Trace(*(torch.cat(parts).cpu() for parts in zip(*traces, strict=True))), torch.cat(errors).cpu()


def _timeline(model: Model, reinjector: Reinjector, corpus: Corpus, seconds: float) -> dict[str, Any]:
    """Along the longest episode."""
    number = int(corpus.kept[corpus.lengths[corpus.kept].argmax()])
    rows = corpus.episode_rows(number)
    count = _FEWEST if model.backbone.pretrained and model.device.type == "cpu" else _TIMELINE_STEPS
    rows = np.unique(with_features(corpus, rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)]))
    trace, _ = _act(model, reinjector, corpus, rows, seconds)
    moments = zip(corpus.step[rows].tolist(), reinjector.notes(trace), strict=False)
    episode = corpus.episodes[number]
    return {
        "episode": episode.index,
        "instruction": episode.instruction,
        "steps": len(episode),
        "trace": [{"step": step, **note} for step, note in moments],
    }


def _rank_correlation(first: Sequence[float] | Tensor, second: Sequence[float] | Tensor) -> float | None:
    pair = np.asarray(first), np.asarray(second)
    return None if min(map(np.ptp, pair)) == 0 else float(scipy.stats.spearmanr(*pair).statistic)
