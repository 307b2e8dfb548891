"""What the memory methods keep of one moment: a frame, which is one short vector.

It holds frozen autoencoder features of one camera, then the robot's state. Training reads frames from a
column of the corpus, so a sample may hold hundreds without encoding a picture.

Axes: B batch, V cameras, S state width, C feature channels, D a frame's width.
"""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.errors import UserError
from dejavla.files import png_address
from dejavla.methods.base import Figures, Moment, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.nn.images import CELLS, FrameAutoencoder, shrink, to_pictures
from dejavla.schema import Floats, Picture
from dejavla.settings import Count, Settings, Weight

_PAIRS = 16  # Of pictures of one task, in a batch.
_SURVEYED = 512
_VISIBLE_CHANGE = 0.12  # Of the range of a colour: more than a change of light.
_WEIGHT_OF_CHANGE = 10


class FrameSettings(Settings):
    camera: str | None = None
    """The camera that memory watches. By default the first whose name does not place it on the arm."""
    states: bool = True
    """Remember the robot's state with each picture."""
    feature_channels: Count = 16
    """Channels of a remembered picture's 4 x 4 features."""
    pixel_size: Annotated[int, Field(ge=8, multiple_of=8)] = 48
    """Side of the pictures that those features learn to redraw."""
    frame_noise: Weight = 0.1
    """Noise on remembered frames in training, in standard deviations of their features."""
    frames_share: Annotated[float, Field(gt=0, lt=1)] = 0.06
    """Share of the run that trains the frame encoder."""


class FrameEncoder(nn.Module):
    def __init__(self, owner: str, settings: FrameSettings, layout: Layout) -> None:
        super().__init__()
        self.owner, self.settings = owner, settings
        cameras = layout.robot.cameras
        camera = settings.camera or cameras[layout.fleet.main_view]
        if camera not in cameras:
            raise UserError(f"--{owner}.camera is {camera!r}. Choose from {', '.join(cameras)}.")
        self.view = cameras.index(camera)
        self.autoencoder = FrameAutoencoder(1, settings.feature_channels, settings.pixel_size)
        self.picture_width = CELLS * settings.feature_channels
        self.state_width = layout.robot.state_dim if settings.states else 0
        self.width = self.picture_width + self.state_width
        # Enlarged by this, the state's few numbers weigh as much as the picture's many, in every use.
        self.state_gain = (self.picture_width / max(self.state_width, 1)) ** 0.5
        self._column = f"{owner} frames"

    @property
    def device(self) -> torch.device:
        return self.autoencoder.mean.device

    def forward(self, images: Tensor, states: Tensor) -> Tensor:
        """uint8 [B, V, size, size, 3] and scaled states [B, S] to frames [B, D]."""
        features = self.autoencoder.features(images[:, self.view, None]).flatten(1)
        return torch.cat([features, self.state_gain * states[:, : self.state_width]], dim=1)

    def of_moment(self, moment: Moment, scaling: Scaling) -> Tensor:
        """The frame [D] of a live episode."""
        state = torch.from_numpy(scaling.state.apply(moment.state)).to(self.device)
        return self(moment.images[None], state[None])[0]

    def prepare(self, corpus: Corpus) -> None:
        def frames(rows: Rows) -> np.ndarray:
            parts = corpus.frames(rows), corpus.scaling.state.apply(corpus.states[rows])
            return self(*(torch.from_numpy(part).to(self.device) for part in parts)).half().cpu().numpy()

        if self._column not in corpus.columns:
            corpus.compute(self._column, frames, batch=64)

    def read(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None = None) -> Floats:
        """The frames [..., D] at rows [...] of a prepared corpus, with noise if `random` is given."""
        frames = np.asarray(corpus.columns[self._column][rows], np.float32)
        if random is not None:
            # Even noise of unit variance, which is drawn several times faster than normal noise.
            frames += (random.random(frames.shape, np.float32) - 0.5) * (12**0.5 * self.settings.frame_noise)
        return frames

    def draw(self, frames: Tensor) -> Picture:
        """Frames [B, D] as pictures [B, side, side, 3], which show what was kept of them."""
        coder = self.autoencoder
        features = frames[:, : self.picture_width].reshape(len(frames), 1, CELLS, -1)
        return to_pictures(coder.decoder(features * coder.spread + coder.mean))[:, 0].cpu().numpy()

    def strip(self, frames: Tensor) -> str:
        """Frames [B, D] side by side, as a picture for the trace."""
        return png_address(np.hstack(list(self.draw(frames))))

    def stage(self, corpus: Corpus) -> Stage:
        by_task = corpus.tasks[corpus.episode].argsort(kind="stable")
        sizes = np.bincount(corpus.tasks[corpus.episode])

        def pictures(rows: Rows) -> Tensor:
            return torch.from_numpy(corpus.frames(rows)[:, self.view, None])

        def draw(random: np.random.Generator, _: int) -> Tensor:
            tasks = np.tile(random.choice(corpus.tasks, _PAIRS), 2)
            return pictures(by_task[sizes.cumsum()[tasks] - 1 - random.integers(sizes[tasks])])

        def survey() -> Tensor:
            return pictures(corpus.spread_rows(_SURVEYED)).to(self.device)

        def set_backdrop() -> None:
            self.autoencoder.decoder.backdrop.copy_(shrink(survey(), self.settings.pixel_size).mean(dim=0))

        return Stage(
            name=f"{self.owner} frames",
            share=self.settings.frames_share,
            trains=[self],
            draw=draw,
            figures=lambda batch, _: self._figures(batch),
            begin=set_backdrop,
            finish=lambda: self.autoencoder.standardise_on(survey()),
        )

    def _figures(self, pictures: Tensor) -> Figures:
        """The batch's halves pair pictures of one task. Where they differ lies what is worth remembering."""
        target = shrink(pictures, self.settings.pixel_size)
        differs = (target - target.roll(len(target) // 2, 0)).abs().amax(-1, keepdim=True) > _VISIBLE_CHANGE
        error = (self.autoencoder.decoder(self.autoencoder.encode(pictures)) - target).square()
        return {"loss_frames": 100 * (error * torch.where(differs, _WEIGHT_OF_CHANGE, 1)).mean()}
