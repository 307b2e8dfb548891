"""The two-branch VQ-VAE, and the batches that it learns from.

Axes: B pairs of pictures, of which the first R have actions; M codes, D a code's width.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Layout
from dejavla.backbones.fleet import is_on_the_arm
from dejavla.control.holding import hold_still
from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.methods.xr1.borrowing import action_side, duplicate, overwrite, weights_of
from dejavla.methods.xr1.codebook import Codebook, Codes, alignment, posterior_logits, redundancy, usage
from dejavla.methods.xr1.motion import MotionBranch, Motions
from dejavla.methods.xr1.settings import XR1Settings, codes_in
from dejavla.methods.xr1.vision import Seen, VisionBranch, moving, picture_error, shift_together
from dejavla.nn.images import shrink

_RAMP = 0.2  # Of the stage. Until the decoders pull on the codes, the other losses could only erase them.
_RESEEDING = 0.7  # Of the stage.
_PICTURE_WEIGHT = 4.0


class Transitions(NamedTuple):
    pairs: Tensor  # uint8 [B, 2, size, size, 3]: one camera, now and a chunk later.
    fixed: Tensor  # bool [B]: that camera does not ride on the arm.
    motions: Motions | None  # Of the first R. Video has none, and so nothing to mask.


def motions_at(corpus: Corpus, rows: Rows) -> Motions:
    coming, valid = corpus.window(rows, range(corpus.layout.chunk))
    actions = corpus.actions[coming]
    actions = np.where(valid[..., None], actions, hold_still(corpus.layout.robot, actions))
    chunk, state = corpus.scaling.scale_chunk(actions, corpus.states[rows]), corpus.folded_states(rows)
    return Motions(*map(torch.from_numpy, (chunk, valid, state, corpus.robots_at(rows))))


def transitions_at(corpus: Corpus, rows: Rows, picks: np.ndarray) -> Transitions:
    """`picks` [B], from 0 to 1, choose among each robot's own cameras."""
    fleet = corpus.layout.fleet
    pairs = np.zeros((len(rows), 2, corpus.layout.image_size, corpus.layout.image_size, 3), np.uint8)
    fixed = np.ones(len(rows), bool)
    pictures = corpus.frames(np.stack([rows, corpus.later(rows, corpus.layout.chunk)], axis=1))
    for place, robot in enumerate(corpus.robots_at(rows).tolist()):
        if cameras := fleet.robots[robot].cameras:
            camera = int(picks[place] * len(cameras))
            pairs[place] = pictures[place, :, fleet.views[robot][camera]]
            fixed[place] = not is_on_the_arm(cameras[camera])
    motions = motions_at(corpus, rows) if corpus.layout.robot.actions else None
    return Transitions(torch.from_numpy(pairs), torch.from_numpy(fixed), motions)


def draw_transitions(corpus: Corpus, settings: XR1Settings, random: np.random.Generator) -> Transitions:
    """Demonstrations by their weights, each through one of its cameras, and then video."""
    footage = (
        corpus.footage if settings.action_free_video != "none" and settings.branches != "motion" else None
    )
    count = settings.tokenizer_batch
    filmed = 0 if footage is None else min(math.ceil(count * footage.share), count - 2)
    rows = corpus.draw(random, count - filmed, _some(corpus.parts, settings.stage1_fraction))
    batch = transitions_at(corpus, rows, random.random(len(rows)))
    if footage is None:
        return batch
    rows = footage.draw(random, filmed, _some(np.zeros_like(footage.lengths), settings.stage1_fraction))
    pairs = torch.from_numpy(footage.frames(np.stack([rows, footage.later(rows)], axis=1)))
    fixed = np.concatenate([batch.fixed, footage.fixed[footage.video[rows]]])
    return Transitions(
        torch.from_numpy(np.concatenate([batch.pairs, pairs])), torch.from_numpy(fixed), batch.motions
    )


def _some(parts: Rows, fraction: float) -> Flags:
    """Flags for that share of each part's episodes, evenly spread, and for its first."""
    places = np.arange(len(parts)) - parts.searchsorted(parts)
    return np.floor(places * fraction) > np.floor((places - 1) * fraction)


class Tokenizer(nn.Module):
    def __init__(self, settings: XR1Settings, layout: Layout, backbone: Backbone) -> None:
        super().__init__()
        self.settings, self.count = settings, codes_in(layout.chunk)
        self.vision: VisionBranch | None = None
        self.motion: MotionBranch | None = None
        if settings.branches != "motion" and layout.robot.cameras:
            tower = backbone.picture_encoder()
            self.vision = VisionBranch(settings, self.count, None if tower is None else duplicate(tower))
        if settings.branches != "vision" and layout.robot.actions:
            self.motion = MotionBranch(settings, self.count, layout, backbone)
        books = 1 if settings.shared_codebook else 2
        self.books = nn.ModuleList(Codebook(settings.codebook_size, settings.code_dim) for _ in range(books))

    @property
    def device(self) -> torch.device:
        return self.book("vision").seeds.device

    def book(self, branch: str) -> Codebook:
        book = self.books[0 if branch == "vision" else -1]
        assert isinstance(book, Codebook)
        return book

    def start_from(self, backbone: Backbone) -> None:
        """Take the backbone's weights, which are loaded by now. A branch that has trained keeps its own."""
        if self.motion is not None and not self.motion.started:
            overwrite(weights_of(self.motion.decoder), weights_of(action_side(backbone)))
            self.motion.started.fill_(True)
        if self.vision is not None and not self.vision.started:
            if (tower := backbone.picture_encoder()) is not None:
                overwrite(weights_of(self.vision.tower), weights_of(tower))
            self.vision.started.fill_(True)

    def see(self, pairs: Tensor) -> tuple[Seen, Seen]:
        assert self.vision is not None
        seen = self.vision.see(pairs.flatten(0, 1))
        return Seen(*(part[::2] for part in seen)), Seen(*(part[1::2] for part in seen))

    def encode(self, batch: Transitions) -> tuple[dict[str, Tensor], Seen | None]:
        """Latents [B or R, M, D] by branch, and the features of the first pictures."""
        latents, now = {}, None
        if self.vision is not None:
            now, later = self.see(batch.pairs)
            latents["vision"] = self.vision.encode(now, later)
        if self.motion is not None and batch.motions is not None:
            latents["motion"] = self.motion.encode(batch.motions)
        return latents, now

    def figures(self, batch: Transitions, progress: float) -> Figures:
        pairs = shift_together(batch.pairs, self.settings.shift) if self.training else batch.pairs
        latents, now = self.encode(batch._replace(pairs=pairs))
        if self.training and progress < _RESEEDING:
            for book in dict.fromkeys(map(self.book, ("vision", "motion"))):
                if own := [each.flatten(0, 1) for name, each in latents.items() if self.book(name) is book]:
                    book.reseed(torch.cat(own))
        codes: dict[str, Codes] = {name: self.book(name)(each) for name, each in latents.items()}

        figures, ramp = {}, min(progress / _RAMP, 1.0)
        for name, each in codes.items():
            figures[f"loss_{name}_quantising"] = ramp * each.loss
            figures[f"loss_{name}_redundancy"] = self.settings.redundancy_weight * redundancy(latents[name])
            used = usage(each.indices, self.settings.codebook_size)
            figures[f"{name}_codes"], figures[f"{name}_perplexity"] = used
        if self.vision is not None and now is not None:
            drawn = self.vision.decode(pairs[:, 0], now, codes["vision"].vectors)
            first, last = shrink(pairs, self.settings.pixel_size).unbind(1)
            error = picture_error(drawn, last, moving(first, last), batch.fixed)
            figures["loss_picture"] = _PICTURE_WEIGHT * error.mean()
        if self.motion is not None and batch.motions is not None:
            figures["loss_motion"] = self.motion.loss(batch.motions, codes["motion"].vectors)
        if len(codes) == 2:
            figures["alignment"] = self.alignment(latents, codes)
            figures["loss_alignment"] = ramp * self.settings.align_weight * figures["alignment"]
        return figures

    def alignment(self, latents: dict[str, Tensor], codes: dict[str, Codes]) -> Tensor:
        if self.settings.align == "posterior":
            logits = {name: posterior_logits(self.book(name), each) for name, each in latents.items()}
        else:
            logits = {name: each.vectors for name, each in codes.items()}
        return alignment(logits["motion"], logits["vision"][: len(logits["motion"])])
