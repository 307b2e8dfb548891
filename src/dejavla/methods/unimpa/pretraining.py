"""The stages before the policy's: a frame encoder, then the banks' encoders.

Axes: B episodes, T steps, M = real steps among them, R reconstructed entries, V cameras, W memory width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.unimpa.banks import FEATURES, STEPS_AT_ONCE, previous_actions
from dejavla.methods.unimpa.encoders import MemoryEncoder, unit
from dejavla.methods.unimpa.retrieval import Index, retrieve
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.nn.images import CELLS, FrameAutoencoder, FrameDecoder, shrink
from dejavla.nn.layers import masked_mean, mlp

FRAMES_PER_BATCH = 32
_PAIRS = 4  # Of episodes of one task, in a batch.
_DRAWN_PICTURES = 16
_LONGEST_LEAD_IN = 512  # Steps. Without a limit, long episodes would leave time for few updates.
_NEIGHBOURS = 2  # Steps this close are no negatives for each other.


def frame_figures(frames: FrameAutoencoder, pictures: Tensor) -> Figures:
    """A squared error, because the absolute one would ignore small objects."""
    drawn = frames.decoder(frames.encode(pictures))
    return {"loss_frames": 100 * (drawn - shrink(pictures, drawn.shape[2])).square().mean()}


class Steps(NamedTuple):
    features: Tensor  # [B, T, V, 16, C]
    previous: Tensor  # [B, T, A]
    valid: Tensor  # bool [B, T]


class BankBatch(NamedTuple):
    lead_in: list[Steps]  # The steps before, padded in front. They only set the encoders' state.
    steps: Steps
    origins: Index  # [M]
    end_features: Tensor  # [M, V, 16, C]
    chunks: Tensor  # [M, H, A]
    chunk_valid: Tensor  # bool [M, H]
    pictured: Tensor  # int64 [R]: the entries whose pictures are reconstructed.
    pictures: Tensor  # uint8 [R, V, size, size, 3]


def draw_bank_batch(corpus: Corpus, settings: UniMPASettings, random: np.random.Generator) -> BankBatch:
    """Stretches of episodes, in pairs of one task at one phase, so that retrieval has something to find."""
    phases: dict[int, float] = {}
    for first in random.choice(corpus.kept, _PAIRS).tolist():
        others = np.setdiff1d(corpus.kept[corpus.tasks[corpus.kept] == corpus.tasks[first]], [first])
        pair = [first, *random.permutation(others)[:1].tolist()]
        phases |= dict.fromkeys(pair, float(np.clip(random.uniform(-0.1, 1.1), 0, 1)))
    episodes = np.array(sorted(phases, key=lambda episode: corpus.tasks[episode]))
    slack = np.maximum(corpus.lengths[episodes] - STEPS_AT_ONCE, 0)
    begins = np.round(slack * [phases[episode] for episode in episodes.tolist()]).astype(np.int64)

    def steps(offsets: range) -> tuple[Rows, Steps]:
        rows, valid = corpus.window(corpus.starts[episodes] + begins, offsets)
        parts = corpus.columns[FEATURES][rows], previous_actions(corpus, rows), valid
        return rows[valid], Steps(*map(torch.from_numpy, parts))

    before = range(-min(begins.max(), _LONGEST_LEAD_IN), 0)
    lead_in = [steps(before[at : at + STEPS_AT_ONCE])[1] for at in range(0, len(before), STEPS_AT_ONCE)]
    rows, stretch = steps(range(STEPS_AT_ONCE))
    counts = stretch.valid.numpy().sum(axis=1)
    owner = corpus.episode[rows]
    places = corpus.step[rows] - begins.repeat(counts)
    index = corpus.tasks[owner], corpus.identities[owner], places, counts.repeat(counts)

    if settings.bank_target == "future":
        ends = corpus.later(rows, corpus.layout.chunk)
        chunks, chunk_valid = corpus.chunk(rows)
    else:
        ends = rows
        chunks, chunk_valid = corpus.past(rows), corpus.window(rows, range(-corpus.layout.chunk, 0))[1]
    pictured = random.permutation(len(rows))[:_DRAWN_PICTURES]
    rest = corpus.columns[FEATURES][ends], chunks, chunk_valid, pictured, corpus.frames(ends[pictured])
    return BankBatch(lead_in, stretch, Index(*map(torch.from_numpy, index)), *map(torch.from_numpy, rest))


class Reconstruction(nn.Module):
    """Decoders that make bank entries hold their transition."""

    def __init__(self, settings: UniMPASettings, layout: Layout) -> None:
        super().__init__()
        self.settings = settings
        views, width = len(layout.robot.cameras), settings.memory_width
        self.cells = nn.Linear(width, views * CELLS * settings.feature_channels)
        self.pictures = FrameDecoder(views, settings.feature_channels, settings.pixel_size)
        self.actions = mlp(width, 4 * width, layout.chunk * layout.robot.action_dim)
        self.chunk_shape = (layout.chunk, layout.robot.action_dim)

    def chunk(self, action_values: Tensor) -> Tensor:
        """[M, W] to scaled chunks [M, H, A]."""
        return self.actions(action_values).float().unflatten(1, self.chunk_shape)

    def figures(self, encoder: MemoryEncoder, batch: BankBatch) -> Figures:
        settings, carried = self.settings, None
        with torch.no_grad():
            for piece in batch.lead_in:
                _, carried = encoder(*piece, carried)
        # Autocast would reuse the casts made above, which carry no gradient.
        torch.clear_autocast_cache()
        encoding, _ = encoder(*batch.steps, carried)
        visual, action, action_keys = (part[batch.steps.valid] for part in encoding)  # [M, W] each
        visual_keys = encoder.visual_keys(batch.end_features)

        index, shown = batch.origins, batch.pictured
        asked = visual_keys[shown], index.task[shown], index.episode[shown]
        seen = retrieve(visual_keys, visual, index, *asked, settings.temperature)
        moved = retrieve(
            action_keys, action, index, action_keys, index.task, index.episode, settings.temperature
        )
        target = shrink(batch.pictures, settings.pixel_size)

        def error(visual: Tensor, action: Tensor, found: Tensor) -> Tensor:
            cells = self.cells(visual).view(len(visual), -1, CELLS, settings.feature_channels)
            pixels = (self.pictures(cells) - target).abs().mean(dim=(1, 2, 3, 4))
            motion = (self.chunk(action) - batch.chunks).square()
            valid = batch.chunk_valid & found[:, None]
            return masked_mean(pixels, found[shown]) + masked_mean(motion, valid[..., None])

        return {
            "loss_reconstruction": error(visual[shown], action, torch.ones_like(moved.found)),
            "loss_retrieval": settings.retrieval_weight * error(seen.value, moved.value, moved.found),
            "loss_pair": settings.pair_weight * pair_loss(visual, action, index, settings.temperature),
        }


def pair_loss(visual: Tensor, action: Tensor, index: Index, temperature: float) -> Tensor:
    """Symmetric InfoNCE between the two values [M, W] of each step."""
    logits = (unit(visual) @ unit(action).T).float() / temperature
    apart = (index.place[:, None] - index.place).abs()
    neighbours = (index.episode[:, None] == index.episode) & (apart > 0) & (apart <= _NEIGHBOURS)
    logits = logits.masked_fill(neighbours, -torch.inf)
    return -(logits.log_softmax(dim=0).diagonal() + logits.log_softmax(dim=1).diagonal()).mean() / 2
