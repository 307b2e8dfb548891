"""UniMPA's parts, as contributions to a policy.

Axes: B batch, V cameras, C feature channels, Q transition tokens, H chunk length, A action width.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.errors import UserError
from dejavla.methods.base import Contribution, Figures, Look, Method, Recall, Sample, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.unimpa import exhibits
from dejavla.methods.unimpa.banks import FEATURES, RETRIEVED_ENTRY, RETRIEVED_VALUE, Banks
from dejavla.methods.unimpa.foresight import Foresight, Future
from dejavla.methods.unimpa.pretraining import (
    FRAMES_PER_BATCH,
    Reconstruction,
    draw_bank_batch,
    frame_figures,
)
from dejavla.methods.unimpa.prior import ActionRecall, Experience, Proposer
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.methods.unimpa.targets import V_JEPA_2, PretrainedTargets
from dejavla.methods.unimpa.world import WORLD, WorldExpert
from dejavla.nn.images import FrameAutoencoder, FrameDecoder, shrink
from dejavla.nn.layers import masked_mean
from dejavla.schema import Exhibit

_SURVEYED_FRAMES = 512
_OWN = "own"


class UniMPA(Method):
    settings_type = UniMPASettings
    name = "unimpa"

    def __init__(self, settings: UniMPASettings, layout: Layout, backbone: Backbone) -> None:
        super().__init__(settings, layout, backbone)
        self.settings = settings
        self.has_state = settings.has_action_bank
        source = settings.target_encoder or (V_JEPA_2 if backbone.pretrained else _OWN)
        sizes = len(layout.robot.cameras), settings.feature_channels
        self.frames = (
            FrameAutoencoder(*sizes, settings.pixel_size)
            if source == _OWN
            else PretrainedTargets(source, *sizes)
        )
        self.world = WorldExpert(settings, backbone.expert.geometry)
        self.foresight = Foresight(settings, layout.robot)
        has_banks = settings.has_action_bank or settings.has_visual_bank
        self.banks = Banks(settings, layout) if has_banks else None
        self.reconstruction = Reconstruction(settings, layout) if has_banks else None
        self.proposer = Proposer(settings, layout, backbone) if settings.has_action_bank else None

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        def pictures(rows: Rows) -> Tensor:
            return torch.from_numpy(corpus.frames(rows)).to(self.device)

        def set_backdrops() -> None:
            mean = shrink(pictures(corpus.spread_rows(_SURVEYED_FRAMES)), self.settings.pixel_size).mean(
                dim=0
            )
            for module in self.modules():
                if isinstance(module, FrameDecoder):
                    module.backdrop.copy_(mean)

        def freeze_frames() -> None:
            if isinstance(self.frames, FrameAutoencoder):
                self.frames.standardise_on(pictures(corpus.spread_rows(_SURVEYED_FRAMES)))
            self._add_features(corpus)
            self.foresight.gate.calibrate(corpus)

        encoder: Any = self.frames
        if is_pretrained := isinstance(encoder, PretrainedTargets):
            encoder.fetch()  # Now, so that one which cannot be had stops the run before it begins.
        frames = Stage(
            name="frame encoder",
            share=0.0 if is_pretrained else self.settings.frames_share,
            trains=[self.frames],
            draw=lambda random, _: pictures(random.choice(corpus.drawable, FRAMES_PER_BATCH)),
            figures=lambda batch, _: frame_figures(encoder, batch),
            begin=set_backdrops,
            finish=freeze_frames,
        )
        banks, reconstruction = self.banks, self.reconstruction
        if banks is None or reconstruction is None:
            return [frames]
        memory = Stage(
            name="banks",
            share=self.settings.banks_share,
            trains=[banks.encoder, reconstruction],
            draw=lambda random, _: draw_bank_batch(corpus, self.settings, random),
            figures=lambda batch, _: reconstruction.figures(banks.encoder, batch),
            begin=lambda: self._add_features(corpus),
            finish=lambda: banks.fill(corpus, self.frames),
        )
        return [frames, memory]

    def policy_parts(self) -> Sequence[nn.Module]:
        return [part for part in (self.world, self.foresight, self.proposer) if part is not None]

    def prepare(self, corpus: Corpus) -> None:
        self._add_features(corpus)
        self.foresight.prepare(corpus)
        if self.banks is not None and self.proposer is not None and RETRIEVED_ENTRY not in corpus.columns:
            self.banks.add_retrieved(corpus)

    def _add_features(self, corpus: Corpus) -> None:
        frames = self.frames
        if FEATURES in corpus.columns:
            return
        if isinstance(frames, PretrainedTargets):
            frames.fill(corpus, FEATURES)
            return

        def features(rows: Rows) -> np.ndarray:
            return frames.features(torch.from_numpy(corpus.frames(rows)).to(self.device)).half().cpu().numpy()

        corpus.compute(FEATURES, features, batch=64)

    def recall(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None) -> Experience | None:
        if self.proposer is None:
            return None
        past, entry = corpus.past(rows), corpus.columns[RETRIEVED_ENTRY][rows]
        given = usable = (entry >= 0) & (corpus.step[rows] > 0)
        if random is not None:
            past = past + self.settings.history_noise * random.standard_normal(past.shape, np.float32)
            given = usable & (random.random(len(rows)) >= self.settings.prior_dropout)
        value = corpus.columns[RETRIEVED_VALUE][rows]
        return Experience(*map(torch.from_numpy, (past, value, entry.clip(min=0), usable, given)))

    def targets(self, corpus: Corpus, rows: Rows) -> Future:
        return self.foresight.future(corpus, rows)

    def contribute(self, inputs: Inputs, backbone: Backbone) -> Contribution:
        settings, blocks = self.settings, [self.world.block(len(inputs.state))]
        if self.proposer is None or self.banks is None or self.reconstruction is None:
            return Contribution(blocks=blocks)
        experience: Experience = inputs.recalled[self.name]
        if settings.prior == "copy":
            return Contribution(blocks=blocks, chunk=self.banks.chunks[experience.entry])
        decoded = settings.prior == "no_proposer"
        proposal = self.reconstruction.chunk(experience.value) if decoded else self.proposer(experience)
        given = experience.given[:, None, None]
        prior = (proposal.detach() if settings.prior_detach else proposal) * given
        return Contribution(
            blocks=blocks,
            shift=None if settings.prior == "condition" else settings.prior_scale * prior,
            action_bias=self.proposer.embed(backbone.pack(prior)) * given if self.proposer.is_input else None,
            kept={} if decoded else {"proposal": proposal},
        )

    def figures(
        self, sample: Sample, contribution: Contribution, outputs: Mapping[str, Tensor], progress: float
    ) -> Figures:
        figures = self.foresight.figures(
            outputs[WORLD][:, 0], sample.targets[self.name], self.banks, progress
        )
        if "proposal" in contribution.kept:
            valid = sample.valid & sample.inputs.recalled[self.name].usable[:, None]
            error = (contribution.kept["proposal"] - sample.chunk).square()
            figures["loss_prior"] = self.settings.prior_loss * masked_mean(error, valid[..., None])
        return figures

    def start(self, task: int, scaling: Scaling, generator: torch.Generator) -> Recall:
        if self.banks is None or self.proposer is None:
            return Recall()
        return ActionRecall(self.banks, task, scaling, generator)

    def check(self, scaling: Scaling) -> None:
        if self.banks is not None and not self.banks.digest.equal(
            self.banks.expected_digest(self.frames, scaling)
        ):
            raise UserError(
                "The run's banks were made with other encoder weights or statistics than it now holds. "
                "Restore model.safetensors and statistics.json from one run, or train again."
            )

    def exhibits(self, shown: Corpus, trained: Corpus, look: Look) -> Sequence[Exhibit]:
        found: list[Exhibit] = [*exhibits.foresight(self.foresight, self.banks, shown, look, self.name)]
        if self.banks is not None and self.proposer is not None:
            found += exhibits.retrieval(self.banks, shown, trained)
        return found
