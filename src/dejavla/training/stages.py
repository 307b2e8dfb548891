"""A run's stages: the methods' own, then the policy's."""

import time
from dataclasses import replace

import numpy as np
import torch
from accelerate.utils import send_to_device

from dejavla.errors import UserError
from dejavla.methods import BASELINE
from dejavla.methods.base import Figures, Sample, Stage
from dejavla.methods.corpus import Corpus
from dejavla.policy.hardware import computing_in
from dejavla.policy.model import Model
from dejavla.policy.settings import PolicySettings
from dejavla.training.samples import Sampler, rows_of_update
from dejavla.training.settings import TrainSettings

_SCORED_ROWS = 256
_EPOCHS = 20
_FEWEST_STEPS, _MOST_STEPS = 2_000, 200_000
_LARGEST_EARLY_SHARE = 0.9


def make_stages(
    model: Model, trained: Corpus, held_out: Corpus | None, settings: TrainSettings
) -> list[Stage]:
    early = [_scored(stage, held_out) for method in model.methods for stage in method.stages(trained)]
    early_share = sum(stage.share for stage in early)
    if early_share > _LARGEST_EARLY_SHARE:
        raise UserError(
            f"The stages before the policy's take {early_share:.0%} of the run. Lower their shares."
        )
    sampler = Sampler(model)

    def begin() -> None:
        for method in model.methods:
            for corpus in filter(None, (trained, held_out)):
                method.prepare(corpus)

    def draw(random: np.random.Generator, update: int) -> Sample:
        rows = rows_of_update(trained, update, settings.batch_size, settings.seed)
        for method in model.methods:
            rows = method.choose_rows(trained, rows, random)
        return sampler.sample(trained, rows, random)

    def figures(sample: Sample, progress: float) -> Figures:
        return model.figures(sample, settings.draws, progress)

    def score(progress: float) -> Figures:
        assert held_out is not None
        sample = sampler.sample(held_out, held_out.spread_rows(_SCORED_ROWS))
        return figures(send_to_device(sample, model.device), progress)

    policy = Stage(
        name="policy",
        share=1 - early_share,
        trains=model.policy_parts(),
        draw=draw,
        figures=figures,
        begin=begin,
        held_out=score if held_out else None,
    )
    return [*early, policy]


def _scored(stage: Stage, held_out: Corpus | None) -> Stage:
    score = stage.score
    return stage if score is None or held_out is None else replace(stage, held_out=lambda _: score(held_out))


def default_steps(corpus: Corpus, settings: TrainSettings) -> int:
    steps = _EPOCHS * len(corpus.drawable) // settings.batch_size
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)


def seconds_per_update(
    corpus: Corpus, settings: TrainSettings, device: torch.device, dtype: torch.dtype
) -> float:
    """A rough figure, from timing a throwaway backbone. Methods cannot run before their own stages."""
    shape = set(PolicySettings.model_fields) - {"method", *settings.methods}
    model = Model(
        PolicySettings.parse(settings.model_dump(include=shape) | {"method": BASELINE}), corpus.layout
    )
    sample = Sampler(model).sample(corpus, rows_of_update(corpus, 0, settings.batch_size, 0))
    model, sample = model.to(device), send_to_device(sample, device)
    for _ in range(3):
        began = time.monotonic()
        with computing_in(dtype, device):
            loss = model.figures(sample, settings.draws, 0.0)["loss_action"]
        loss.backward()
        loss.item()
    return (time.monotonic() - began) * (1.4 + 0.6 * len(settings.methods))
