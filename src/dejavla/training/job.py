"""A whole training job."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.evaluation import report
from dejavla.evaluation.exhibits import save_exhibits
from dejavla.evaluation.offline import describe_score, score_episodes
from dejavla.evaluation.saving import HELD_OUT, save_evaluation
from dejavla.methods.base import Sample, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.policy import Policy, Run, load
from dejavla.policy.hardware import fastest_dtype, pick_dtype
from dejavla.policy.model import Model
from dejavla.policy.origin import Origin
from dejavla.policy.policy import restore
from dejavla.policy.run import RunConfig
from dejavla.training import folder
from dejavla.training.calibrating import calibrate_briefly
from dejavla.training.corpora import announce, configure, make_corpora, same_data
from dejavla.training.demonstrations import make_footage
from dejavla.training.features import limit_feature_caches, limit_passes
from dejavla.training.loop import Trainer
from dejavla.training.memory import explaining_memory
from dejavla.training.parts import choose_weights
from dejavla.training.pieces import Piece, pieces_of
from dejavla.training.samples import Sampler
from dejavla.training.settings import TrainSettings
from dejavla.training.sources import Mixture, open_mixture, suited
from dejavla.training.stages import default_steps, make_stages, seconds_per_update
from dejavla.training.team import Team
from dejavla.training.tracking import require_trackers


def train(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    **settings: Any,
) -> Path:
    """Train a policy, score it on the held-out episodes, write its report, and return the run's folder.

    `settings` are the fields of `TrainSettings`, with a mapping for a group: `unimpa={"gate": "always"}`.
    `start_from` is what the command line calls `--from`.
    `resume` goes on with the run in `out` if there is one, under its saved settings.
    Under `torchrun` or `accelerate launch`, every process makes the same call.
    """
    team, run = Team(device), Run(out)
    with team.together():
        chosen, origin, resuming = _choose_settings(run, settings, resume, overwrite)
        require_trackers(chosen.track)
        mixture = open_mixture([data] if isinstance(data, str | Path) else data, chosen)
        chosen = suited(chosen, mixture)
        if origin is not None:
            arranged = [replace(shown, robot=origin.arrange(shown.robot)) for shown in mixture.robots]
            mixture = replace(mixture, robots=arranged)
        config = same_data(run.config, mixture) if resuming else configure(mixture, chosen)
        config = config.model_copy(update={"training": chosen.split()[1]})
        scaling = run.scaling() if resuming and run.statistics.exists() else None
        trained, held_out = make_corpora(config, mixture, scaling, chosen, origin)
    announce(trained, held_out)

    # Training seeds PyTorch at every update; the caller's random state is put back afterwards.
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), ExitStack() as held:
        with explaining_memory(chosen, team):
            with team.together():
                pieces = pieces_of(chosen.batch_size, chosen.accumulate, team)
                model = _build(config, chosen, origin)
                _add_footage(mixture, model, trained, chosen)
                stages = make_stages(model, trained, held_out, chosen, pieces)
            with team.together():
                if team.leads:
                    held.enter_context(folder.holding(run))
                    if not resuming:
                        folder.check_free(run, overwrite)
                        folder.clear(run)
                    if not run.weights.exists():
                        run.create(config, trained.scaling)
                        model.save_files(run.backbone_files)
            run.config = config
            folder.check_shared(run, team)
            if run.weights.exists():
                say(f"{run.path} has finished training.")
            else:
                _fit(run, model, stages, trained, held_out, chosen, pieces[0], team)
        del model, stages  # The policy is about to be loaded afresh.
        gc.collect()
        if team.leads:
            _present(run, trained, held_out, team.device)
    return run.path


def _choose_settings(
    run: Run, given: Mapping[str, Any], resume: bool, overwrite: bool
) -> tuple[TrainSettings, Origin | None, bool]:
    """The settings, what the run starts from, and whether there is a run to go on with."""
    if resume and overwrite:
        raise UserError("Give either --resume or --overwrite, not both.")
    if resume and run.config_file.exists():
        saved = TrainSettings.of_run(run.config)
        origin = Origin.named_by({"start_from": saved.start_from, **given})
        return saved.resumed({**given, "start_from": origin.source} if origin else given), origin, True
    folder.check_free(run, overwrite)
    origin = Origin.named_by(given)
    if origin is not None and origin.path.resolve() == run.path.resolve():
        raise UserError(
            f"{run.path} is what the training starts from, and would be lost. Choose another --out."
        )
    return TrainSettings.parse(origin.settings_under(given) if origin else given), origin, False


def _build(config: RunConfig, settings: TrainSettings, origin: Origin | None) -> Model:
    """On the CPU, and alike in every process."""
    torch.manual_seed(settings.seed)
    shape = config.policy, config.layout
    model, fresh = origin.build(*shape) if origin else (Model(*shape), set())
    choose_weights(model, settings, fresh)
    return model


def _fit(
    run: Run,
    model: Model,
    stages: Sequence[Stage],
    corpus: Corpus,
    held_out: Corpus | None,
    settings: TrainSettings,
    piece: Piece,
    team: Team,
) -> None:
    dtype = fastest_dtype(team.device) if settings.dtype == "auto" else pick_dtype(settings.dtype)
    trainer = Trainer(run, model, settings, dtype, team)
    limit_feature_caches(corpus, held_out, settings, trainer.clock)
    # Several processes would each stop at another episode, and fill banks of different sizes.
    if settings.minutes and team.size == 1 and not any(it.needs_all_episodes for it in model.methods):
        limit_passes(corpus, held_out, settings.minutes, trainer.clock)
    where = team.device if team.size == 1 else f"{team.size} {team.device.type} processes"
    work = f"Training {settings.method} on {where} in {str(dtype).removeprefix('torch.')}"
    steps = settings.steps
    if settings.minutes or steps:
        length = f"{settings.minutes:g} minutes" if settings.minutes else f"{steps:,} updates"
        say(f"{work} for {length}.")
    else:
        steps = default_steps(corpus, settings)
        length = f"{steps:,} updates"
        if settings.train_policy:
            minutes = max(steps * seconds_per_update(model, corpus, settings, piece, dtype) / 60, 1)
            length += f", roughly {minutes:.0f} minutes"
        say(f"{work} for {length}. --minutes sets another length.")
    trainer.train(stages, steps)
    if len(corpus.kept) < len(corpus.episodes):
        say(
            f"There was time to prepare {len(corpus.kept):,} of {len(corpus.episodes):,} episodes, "
            "spread over the tasks, and the policy trained on those. More --minutes reach more."
        )


def _add_footage(mixture: Mixture, model: Model, trained: Corpus, settings: TrainSettings) -> None:
    """Video is decoded only if a method can use it."""
    if any(method.uses_video for method in model.methods):
        if mixture.videos:
            trained.footage = make_footage(mixture, trained.layout)
            say(f"{len(trained.footage.lengths)} videos of {len(trained.footage):,} frames, without actions.")
    elif not trained.layout.robot.actions:
        raise UserError(f"The data is video without actions, and {settings.method} cannot learn from that.")
    elif mixture.videos:
        say(f"The video is left out: {settings.method}, with these settings, learns only from actions.")


def _present(run: Run, trained: Corpus, held_out: Corpus | None, device: torch.device) -> None:
    """Score and illustrate the policy as users will load it."""
    policy = load(run.path, device) if run.config.has_policy else None
    model = policy.model if policy else restore(run).to(device).eval()
    sampler = Sampler(model)

    def look(corpus: Corpus, rows: Rows) -> tuple[Sample, dict[str, Tensor]]:
        sample = send_to_device(sampler.sample(corpus, rows), device)
        return sample, model.encode(sample.inputs).outputs

    shown = held_out or trained
    with torch.no_grad():
        for method in model.methods:
            method.prepare(shown)
        exhibits = [item for method in model.methods for item in method.exhibits(shown, trained, look)]
    origin = "Held-out data." if held_out else "Training data: nothing was held out."
    save_exhibits(run, [replace(exhibit, caption=f"{exhibit.caption} {origin}") for exhibit in exhibits])
    if policy:
        calibrate_briefly(model, run.path, trained, held_out, run.config.training.get("minutes"))
    if policy and held_out and model.backbone.pretrained and device.type == "cpu":
        say("Scoring the held-out episodes could take hours on a CPU. `dejavla eval --data` does it.")
    elif policy and held_out:
        _score(run, policy, held_out)
    say(f"Report: {report(run.path)}")


def _score(run: Run, policy: Policy, held_out: Corpus) -> None:
    for number in np.unique(held_out.robots).tolist():
        episodes = [held_out.episodes[each] for each in np.flatnonzero(held_out.robots == number).tolist()]
        robot = policy.robots[number] if run.config.members else None
        whose = f"{robot}: " if robot else ""
        try:
            score = score_episodes(policy.for_robot(robot), episodes, seed=0)
        except UserError as error:  # Such as an instruction in words that no training episode had.
            say(f"{whose}The held-out episodes could not be scored: {error}")
            continue
        record = {"kind": "data", "data": robot or ", ".join(run.config.data), **score}
        save_evaluation(run.evaluations, f"{HELD_OUT}-{number}" if robot else HELD_OUT, record, None)
        say(whose + describe_score(score))
