"""All that MaP-WAM learns before its executor: frames, segments, the two planners and the alignment.

Axes: B batch, K records, M segments, N = 8 frames, D a frame's width, L labels.
"""

from collections.abc import Sequence

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.console import say
from dejavla.methods.base import Figures, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.glimpses import Sight
from dejavla.methods.mapwam.alignment import Alignment, Matches
from dejavla.methods.mapwam.planners import LanguagePlanner, VisualPlanner
from dejavla.methods.mapwam.segmenter import Segmenter
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.methods.mapwam.stories import Stories, cut_stories, language_figures, visual_figures
from dejavla.methods.mapwam.writer import USUAL_WRITER, Page, Writer
from dejavla.schema import Floats

_MATCHES = 32  # In a batch.
_SCORED = 64  # Draws of held-out episodes.


class Planning(nn.Module):
    def __init__(
        self, owner: str, settings: MaPWAMSettings, layout: Layout, *, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.settings = settings
        self.frames = FrameEncoder(owner, settings, layout)
        self.segmenter = Segmenter(settings, layout)
        self.done = len(self.segmenter.labels)  # The blank label.
        parts = settings, self.frames, self.segmenter.labels, layout.instructions
        self.sight = Sight()
        self.language = LanguagePlanner(*parts)
        self.visual = VisualPlanner(*parts) if settings.visual_plan else None
        # Trained whatever the calibration, so that all three can be compared on one set of weights.
        self.alignment = Alignment(self.frames.width) if settings.visual_plan else None
        source = settings.writer
        if source == "auto":
            source = USUAL_WRITER if pretrained and self.segmenter.given else "none"
        self.writer = None if source == "none" else Writer(source, settings, layout, self.segmenter.labels)

    def prepare(self, corpus: Corpus, *, learn: bool = False) -> None:
        self.frames.prepare(corpus)
        self.segmenter.prepare(corpus, self.frames, learn=learn)

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        self.segmenter.check(corpus)

        def begin() -> None:
            self.prepare(corpus, learn=True)
            segments = self.segmenter.segments(corpus)
            say(
                f"{len(segments):,} segments of {len(np.unique(segments.label))} kinds, "
                f"{np.median(segments.stop - segments.start):.0f} steps long at the median."
            )
            if segments.counts.max() == 1:
                say(
                    "No episode was cut, so MaP-WAM will plan once, from the first frame. Label the "
                    "segments, lower --mapwam.longest, or use --method history."
                )

        planners = Stage(
            name="planners",
            share=self.settings.planners_share,
            trains=list(filter(None, (self.sight, self.language, self.visual, self.alignment))),
            draw=lambda random, _: self._draw(corpus, self.settings.planner_batch, random, random),
            figures=lambda batch, _: self._figures(*batch),
            begin=begin,
            score=self._score,
        )
        return [self.frames.stage(corpus), planners, *self._writing(corpus)]

    def _writing(self, corpus: Corpus) -> list[Stage]:
        if (writer := self.writer) is None:
            return []
        writer.add_adapters()

        def page(corpus: Corpus, random: np.random.Generator, noise: np.random.Generator | None) -> Page:
            segments = self.segmenter.segments(corpus)
            chosen = segments.draw(random, self.settings.writer_batch)
            return writer.page(corpus, segments, self.frames.view, chosen, noise)

        def score(corpus: Corpus) -> Figures:
            self.prepare(corpus)
            return writer.figures(page(corpus, np.random.default_rng(0), None))

        stage = Stage(
            name="writer",
            share=self.settings.writer_share,
            trains=[writer],
            draw=lambda random, _: page(corpus, random, random),
            figures=lambda batch, _: writer.figures(batch),
            begin=lambda: self.prepare(corpus),
            score=score,
        )
        return [stage]

    def choose_labels(self, logits: Tensor, tasks: Tensor, may_end: bool) -> Tensor:
        """The best of logits [B, L + 1] among the labels that each task [B] was shown with."""
        allowed = nn.functional.pad(self.segmenter.allowed[tasks], (0, 1), value=may_end)
        return logits.masked_fill(~allowed, -torch.inf).argmax(dim=1)

    def stories(
        self, corpus: Corpus, episodes: Rows, finished: Rows, random: np.random.Generator | None = None
    ) -> Stories:
        segments = self.segmenter.segments(corpus)
        return cut_stories(
            corpus, segments, self.frames, self.settings, self.done, (episodes, finished), random
        )

    def foretell(self, corpus: Corpus, chosen: Rows, *, own_labels: bool) -> tuple[Rows, Floats | None]:
        """What is planned for the `chosen` segments [B] from their true past: labels [B], plans [B, N, D]."""
        segments, device = self.segmenter.segments(corpus), self.frames.device
        stories = send_to_device(
            self.stories(corpus, segments.episode[chosen], segments.place[chosen]), device
        ).with_sights(self.sight)
        records, asked = stories.records, (torch.arange(len(chosen), device=device), stories.slot)
        labels = stories.labels.clone()
        if own_labels:
            labels[asked] = self.choose_labels(self.language(records)[0][asked], records.task, may_end=False)
        if self.visual is None:
            return labels[asked].cpu().numpy(), None
        noise = torch.randn(stories.plans.shape, generator=torch.Generator().manual_seed(int(chosen[0])))
        plans = self.visual.plan_all(records, labels, noise.to(device))
        return labels[asked].cpu().numpy(), plans[asked].cpu().numpy()

    def true_plans(self, corpus: Corpus, chosen: Rows, random: np.random.Generator | None) -> Floats:
        """[B, N, D], spoilt a little if `random` is given.

        A generated plan is smooth but imprecise. White noise would not teach that, and would mark the plans
        not to trust, so the error is the difference between two true plans of the same kind.
        """
        segments = self.segmenter.segments(corpus)
        plans = self.frames.read(corpus, segments.plan_rows(chosen), random)
        if random is not None and self.settings.plan_noise:
            peers = segments.plan_rows(segments.draw_peers(random, np.stack([chosen, chosen])))
            one, other = self.frames.read(corpus, peers)
            plans += self.settings.plan_noise * random.random((len(chosen), 1, 1), np.float32) * (one - other)
        return plans

    def _score(self, corpus: Corpus) -> Figures:
        self.prepare(corpus)
        batch = self._draw(corpus, _SCORED, np.random.default_rng(0), None)
        return self._figures(*send_to_device(batch, self.frames.device))

    def _draw(
        self, corpus: Corpus, count: int, random: np.random.Generator, noise: np.random.Generator | None
    ) -> tuple[Stories, Matches]:
        segments = self.segmenter.segments(corpus)
        chosen = segments.draw(random, count)
        finished = segments.place[chosen] + random.integers(2, size=len(chosen))  # Before it, or after.
        rows = segments.draw_rows(random, _MATCHES)
        within = segments.at(rows)
        first = self.frames.read(corpus, (segments.origin + segments.start)[within, None])
        matches = (
            self.frames.read(corpus, rows, noise),
            np.concatenate([first, self.true_plans(corpus, within, noise)], axis=1),
            segments.progress(rows, np.array([0]))[:, 0],
        )
        stories = self.stories(corpus, segments.episode[chosen], finished, noise)
        return stories, Matches(*map(torch.from_numpy, matches))

    def _figures(self, stories: Stories, matches: Matches) -> Figures:
        stories = stories.with_sights(self.sight)
        figures = language_figures(self.language, stories)
        if self.visual is not None and self.alignment is not None:
            figures |= visual_figures(self.visual, stories) | self.alignment.figures(matches)
        return figures
