"""What a training starts from, if not from nothing: its settings, its scaling and its weights.

Axes: N rows, T steps, S state width, A action width, H chunk length.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones import BACKBONES, Layout
from dejavla.backbones.fleet import assign_views
from dejavla.backbones.scaling import Scale, Scaling
from dejavla.backbones.words import Vocabulary
from dejavla.console import say
from dejavla.data import statistics
from dejavla.errors import UserError
from dejavla.policy.foreign import Checkpoint
from dejavla.policy.foreign.steps import NORMALISER, UNNORMALISER, NoStatistics, scale_by
from dejavla.policy.model import Model
from dejavla.policy.opening import open_saved
from dejavla.policy.policy import restore
from dejavla.policy.run import Run
from dejavla.policy.settings import GROUPS, PolicySettings
from dejavla.schema import Floats, Robot

_FARTHEST, _SHARE_WITHIN = (
    4.0,
    0.9,
)  # Statistics suit data that they scale to this, so often in each dimension,
_LEAST_DEVIATION = 0.05  # and do not flatten, as those of other units would.
_SURVEYED = 2000


class Origin:
    """A run, a LeRobot checkpoint or a bare vision-language model."""

    def __init__(self, source: str | Path) -> None:
        folder = Path(source).expanduser()
        self.source = str(folder.resolve() if folder.exists() else source)  # As a resumed run needs it.
        self._saved = open_saved(source)
        self.path = self._saved.path
        self._settings: dict[str, Any] = (
            self._saved.config.to_json()["policy"] if isinstance(self._saved, Run) else self._saved.settings
        )

    @classmethod
    def named_by(cls, settings: Mapping[str, Any]) -> Self | None:
        """What a training's settings start from, or what their backbone does by default."""
        backbone = BACKBONES.get(str(settings.get("backbone")))
        source = settings.get("start_from") or (backbone.default_origin if backbone else None)
        if not source and backbone and backbone.pretrained:
            raise UserError(f"{settings['backbone']} needs weights to start from. Give --from a checkpoint.")
        return cls(source) if source else None

    def settings_under(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The given settings, and its own for the rest."""
        own = self._settings
        if given.get("backbone", own["backbone"]) != own["backbone"]:
            raise UserError(f"{self.source} has the backbone {own['backbone']}. Leave --backbone out.")
        name = own["backbone"]
        for part in BACKBONES[name].saved_parts:
            if dict(given.get(name, {})).get(part, own[name][part]) != own[name][part]:
                flag = f"--{name}.{part.replace('_', '-')}"
                raise UserError(
                    f"{self.source} was trained on {own[name][part]}. Leave {flag} or --from out."
                )
        used = {own["backbone"], *map(str.strip, str(given.get("method", own.get("method", ""))).split(","))}
        merged = {name: value for name, value in own.items() if name in used or name not in GROUPS}
        if "execute" in merged and isinstance(given.get("chunk"), int):
            merged["execute"] = max(min(merged["execute"], given["chunk"]), 1)
        if isinstance(side := dict(given.get(own["backbone"], {})).get("resolution"), int):
            merged["image_size"] = side
        for name, value in given.items():
            merged[name] = merged.get(name, {}) | dict(value) if isinstance(value, Mapping) else value
        return merged | {"start_from": self.source}

    def arrange(self, robot: Robot) -> Robot:
        """Put the cameras that it knows by name in the order in which it saw them."""
        saved = self._saved
        known = list(saved.config.robot.cameras if isinstance(saved, Run) else getattr(saved, "cameras", ()))
        if isinstance(saved, Run) and len(robot.cameras) <= len(known):  # A new one takes its like's place.
            known = [
                name
                for _, name in sorted(zip(assign_views(robot.cameras, known), robot.cameras, strict=True))
            ]
        ordered = sorted(robot.cameras, key=lambda name: known.index(name) if name in known else len(known))
        return replace(robot, cameras=tuple(ordered))

    def scaling(
        self,
        robot: Robot,
        states: list[Floats],
        actions: list[Floats],
        chunk: int,
        choice: Literal["auto", "checkpoint", "data"],
    ) -> Scaling:
        """Its own if that suits these episodes' states [T, S] and actions [T, A], or else a fitted one."""
        fitted = Scaling.fit(robot, states, actions, chunk)
        if choice != "data":
            try:
                kept = self._own_scaling(robot, chunk)
                if choice == "auto" and not _suits(kept, states, actions):
                    raise NoStatistics(
                        f"The data lies outside what the statistics of {self.source} describe."
                    )
            except NoStatistics as error:
                if choice == "checkpoint":
                    raise UserError(f"{error.cause} Leave --statistics out.") from None
                say(f"{error.cause} Statistics are taken from the data.")
            else:
                say(f"The statistics of {self.source} are kept.")
                # An outlier in a dimension that was nearly constant must not wreck the training.
                state, past, coming = (
                    replace(scale, limit=fitted.state.limit) for scale in (kept.state, kept.past, kept.chunk)
                )
                action = kept.action if isinstance(self._saved, Run) else fitted.action
                return Scaling(state, action, past, coming, kept.anchors, fitted.low, fitted.high)
        return self._in_its_manner(fitted, np.concatenate(states), np.concatenate(actions))

    def _own_scaling(self, robot: Robot, chunk: int) -> Scaling:
        saved = self._saved
        if not isinstance(saved, Run | Checkpoint):
            raise NoStatistics(f"{self.source} has no statistics.")
        scaling = saved.scaling() if isinstance(saved, Run) else saved.scaling(chunk)
        if isinstance(saved, Run) and saved.config.members:
            fleet = saved.config.layout.fleet
            for known, states, actions in zip(fleet.robots, fleet.states, fleet.actions, strict=True):
                if (known.state_names, known.actions) == (robot.state_names, robot.actions):
                    scaling = scaling.part(states, actions)
                    break
        if (*scaling.state.centre.shape, *scaling.chunk.centre.shape) != (
            robot.state_dim,
            chunk,
            robot.action_dim,
        ):
            raise NoStatistics(f"The statistics of {self.source} are for another robot or chunk.")
        return scaling

    def _in_its_manner(self, fitted: Scaling, states: Floats, actions: Floats) -> Scaling:
        """Weights that were trained on numbers from -1 to 1, or on absolute actions, get such again."""
        saved = self._saved
        for_states, for_actions = BACKBONES[self._settings["backbone"]].normalisation, None
        if isinstance(saved, Checkpoint):
            for_states = saved.steps.mode(NORMALISER, "STATE")
            for_actions = None if saved.steps.is_relative else saved.steps.mode(UNNORMALISER, "ACTION")
        elif isinstance(saved, Run) and (saved.scaling().anchors < 0).all():
            for_actions = for_states
        if for_states is not None:
            fitted = replace(fitted, state=_restyled(fitted.state, states, for_states))
        if for_actions is not None:
            one, steps = _restyled(fitted.action, actions, for_actions), (len(fitted.chunk.centre), 1)
            each = replace(one, centre=np.tile(one.centre, steps), spread=np.tile(one.spread, steps))
            fitted = replace(fitted, past=each, chunk=each, anchors=np.full_like(fitted.anchors, -1))
        return fitted

    def build(self, settings: PolicySettings, layout: Layout) -> tuple[Model, set[str]]:
        """A model that holds all of its weights that have a place there, and the names of the others."""
        saved = self._saved
        if isinstance(saved, Checkpoint) and saved.options.image_pad_value:
            raise UserError("Training pads pictures with black. Remove image_pad_value from dejavla.json.")
        model = Model(settings, replace(layout, files=saved.backbone_files))
        if isinstance(saved, Run):
            return model, self._carry_over(restore(saved), model)
        saved.load_weights(model)
        fresh = {
            name
            for name, weight in model.named_parameters()
            if weight.is_meta or not name.startswith("backbone.")
        }
        _initialise(model.backbone)
        return model, fresh

    def _carry_over(self, old: Model, model: Model) -> set[str]:
        theirs, ours = old.state_dict(), model.state_dict()
        for name, module in old.named_modules():
            if isinstance(getattr(module, "vocabulary", None), Vocabulary) and f"{name}.words.weight" in ours:
                theirs[f"{name}.words.weight"] = _shared_words(module, model.get_submodule(name))
        fitting = {
            name: theirs[name] for name in ours if name in theirs and theirs[name].shape == ours[name].shape
        }
        fresh = {name for name, _ in model.named_parameters()} - fitting.keys()
        # Buffers of another size hold what a stage gathers from the data, and it gathers that again.
        if reshaped := sorted(fresh & theirs.keys()):
            before, now = old.layout, model.layout
            if (before.robot, before.labels, before.instructions) == (
                now.robot,
                now.labels,
                now.instructions,
            ):
                raise UserError(
                    f"The settings change the shape of {', '.join(reshaped[:8])}, which {self.source} has "
                    "trained. Leave them as they were."
                )
            say(f"These weights do not fit the new data, and start fresh: {', '.join(reshaped)}.")
        model.load_state_dict(fitting, strict=False, assign=True)
        if empty := [name for name, weight in model.named_parameters() if weight.is_meta]:
            raise UserError(
                f"{self.source} has no fitting {empty[0]}. Leave the backbone's settings as they were."
            )
        return fresh


def _shared_words(old: Any, new: Any) -> Tensor:
    """The new module's table of words, with the old one's rows for the terms that both know."""
    if old.words.embedding_dim != new.words.embedding_dim:
        return old.words.weight.detach()
    table, places = (
        new.words.weight.detach().clone(),
        {term: n for n, term in enumerate(old.vocabulary, 1)},
    )
    for number, term in enumerate(new.vocabulary, 1):
        if term in places:
            table[number] = old.words.weight.detach()[places[term]]
    return table


def _initialise(backbone: nn.Module) -> None:
    """Draw the weights that are still empty. The flow's velocity and the adaptive norms start at zero."""
    for name, module in backbone.named_modules():
        if any(weight.is_meta for weight in module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
            module.reset_parameters()
            if name.startswith(("action_out", "modulation")):
                with torch.no_grad():
                    for weight in module.parameters():
                        weight.zero_()


def _restyled(own: Scale, rows: Floats, mode: str) -> Scale:
    """The scale of rows [N, D] by LeRobot's `mode`, with the floors and the constants of `own`."""
    scale = scale_by(mode, vars(statistics(rows)), rows.shape[1])
    varies = own.spread > 0
    spread = np.where(varies, np.maximum(scale.spread, own.spread / 2), np.float32(0))
    return Scale(np.where(varies, scale.centre, own.centre), spread, scale.offset)


def _suits(scaling: Scaling, states: Sequence[Floats], actions: Sequence[Floats]) -> bool:
    random, ahead = np.random.default_rng(0), np.arange(len(scaling.chunk.centre))
    moments = [
        (episode, random.integers(len(states[episode])))
        for episode in random.integers(len(states), size=_SURVEYED)
    ]
    now = np.stack([states[episode][step] for episode, step in moments])
    chunks = np.stack([actions[episode].take(step + ahead, axis=0, mode="clip") for episode, step in moments])
    for scale, values in ((scaling.state, now), (scaling.chunk, chunks - scaling.base(now))):
        scaled = scale.apply(values)
        kept = np.isclose(
            scale.undo(scaled), values, rtol=1e-3, atol=1e-5
        )  # A constant's scale loses changes.
        within, scaled, values = (
            part.reshape(-1, part.shape[-1]) for part in (kept & (abs(scaled) <= _FARTHEST), scaled, values)
        )
        varies = np.ptp(values, axis=0) > 0
        if within.mean(axis=0).min() < _SHARE_WITHIN:
            return False
        if varies.any() and np.median(scaled.std(axis=0)[varies]) < _LEAST_DEVIATION:
            return False
    return True
