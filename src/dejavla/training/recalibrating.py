"""Calibrate UAOR for a policy that has been saved, such as another program's checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.evaluation import report
from dejavla.evaluation.offline import fitted_to
from dejavla.evaluation.recordings import open_recordings
from dejavla.methods.corpus import Corpus
from dejavla.policy import Policy, Run, load
from dejavla.policy.opening import open_policy
from dejavla.policy.run import CALIBRATION_FILE
from dejavla.schema import Episode
from dejavla.training.calibrating import OBSERVATIONS, calibrate_on
from dejavla.training.demonstrations import make_corpus
from dejavla.training.sources import Demonstrations, Mixture, Source

_EPISODES = 128  # At most so many are decoded, of those trained on and of the others.
_MOST_OBSERVATIONS = 100_000


def calibrate(
    run: str | Path,
    data: str | Path,
    *,
    observations: int = OBSERVATIONS,
    robot: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Measure the policy's entropies on `data`, keep them in its folder, and return what was found.

    Episodes that it was not trained on are preferred.
    """
    if not 2 <= observations <= _MOST_OBSERVATIONS:
        raise UserError(f"observations must be from 2 to {_MOST_OBSERVATIONS:,}, got {observations}.")
    saved = open_policy(run)
    policy = load(saved.path, device, robot=robot)
    dataset = open_recordings(policy.config, data, {})
    policy = fitted_to(policy, dataset)
    shuffled = [dataset[number] for number in np.random.default_rng(0).permutation(len(dataset)).tolist()]
    trained = set(policy.config.trained)
    seen = [episode for episode in shuffled if episode.fingerprint in trained]
    unseen = [episode for episode in shuffled if episode.fingerprint not in trained]
    if policy.model.backbone.word_head is not None:  # No head is fitted.
        seen = [] if unseen else seen
    elif not seen:
        seen, unseen = unseen[::2], unseen[1::2]
    fitted, held_out = (_corpus(policy, each[:_EPISODES]) if each else None for each in (seen, unseen))
    either = fitted or held_out
    assert either is not None
    with torch.no_grad():
        for method in policy.model.methods:
            method.prepare(held_out or either)
    findings = calibrate_on(policy.model, saved.path, either, held_out, observations)
    say(f"Wrote {saved.path / CALIBRATION_FILE}.")
    if isinstance(saved, Run):
        report(saved.path)
    return findings


def _corpus(policy: Policy, episodes: Sequence[Episode]) -> Corpus:
    robots = [
        Demonstrations(
            name=member.name,
            robot=member.robot,
            sources=[Source(episodes=episodes if member == policy.member else [])],
        )
        for member in policy.config.robots
    ]
    layout = policy.model.layout
    if not layout.instructions:  # A checkpoint records none.
        layout = replace(layout, instructions=tuple(dict.fromkeys(each.instruction for each in episodes)))
    chosen = {episode.fingerprint for episode in episodes}
    corpus = make_corpus(
        Mixture(addresses=(), robots=robots), chosen, layout, policy.scaling, trim_idle=False
    )
    # Only training's targets come from this cache, and their encoder may take seconds for each picture.
    corpus.feature_cache = partial(corpus.feature_cache, enough=1)  # type: ignore[call-arg]
    return corpus
