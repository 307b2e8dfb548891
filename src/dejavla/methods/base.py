"""What a method may contribute. The trainer and the controller know methods only through this file.

Axes: B batch, G noise draws, V cameras, H chunk length, A action width, D a channel's width, T and W a
stream's tokens and width.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.nn.trunk import Block, Cache
from dejavla.schema import Exhibit, Floats
from dejavla.settings import Settings

# Scalars by name. Those whose name starts with "loss" are summed and minimised; all are logged.
Figures = dict[str, Tensor]


class Sample(NamedTuple):
    """Inputs, and what only training may know."""

    inputs: Inputs
    chunk: Tensor  # [B, H, A], scaled.
    valid: Tensor  # bool [B, H]: false past the episode's end.
    targets: dict[str, Any]  # By method.


@dataclass(frozen=True, kw_only=True)
class Contribution:
    """What a method adds to one pass of the policy."""

    prefix: Cache = field(default_factory=dict)  # Blocks that have run. The context and actions read them.
    blocks: Sequence[Block] = ()  # They run beside the context, and the actions read them.
    shift: Tensor | None = None  # [B, H, A], added to the flow's source.
    action_bias: Tensor | None = None  # [B, T or 1, W], added to the action tokens.
    chunk: Tensor | None = None  # [B, H, A], executed in place of a sampled chunk.
    kept: Mapping[str, Tensor] = field(default_factory=dict)  # For the method's own losses.


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run of the training loop."""

    name: str
    share: float  # Of the run's minutes, or of its policy updates.
    trains: Sequence[nn.Module]  # Everything else is frozen meanwhile.
    draw: Callable[[np.random.Generator, int], Any]  # A batch of tensors for an update, on a second thread.
    figures: Callable[[Any, float], Figures]  # From a batch and the stage's progress, 0 to 1.
    begin: Callable[[], None] = lambda: None  # Before the first update, and again after a resume.
    finish: Callable[[], None] = lambda: None
    held_out: Callable[[float], Figures] | None = None
    score: Callable[[Corpus], Figures] | None = None  # For a method's stage, which is not given that corpus.
    needed: Callable[[], bool] = lambda: True  # Asked before it begins. Weights from --from may have done it.
    rate: float = 1.0  # A factor on the run's learning rate.
    is_policy: bool = False  # --steps counts the updates of these stages together.


@dataclass(frozen=True, kw_only=True)
class Moment:
    """The present of a live episode, in the data's own units."""

    step: int
    state: Floats  # [S]
    images: Tensor  # uint8 [V, size, size, 3], on the model's device.


class Recall:
    """A method's state within one episode."""

    def executed(self, actions: Floats) -> None:
        """Told of every executed action [steps, A], in order and in the data's own units."""

    def see(self, moment: Moment) -> None:
        """Shown the present at every multiple of the method's `frame_stride`, from step 0 on."""

    def retask(self, task: int) -> None:
        """The episode goes on under another instruction, which is nearest to this training task."""

    def recall(self, moment: Moment) -> tuple[Any, dict[str, Any]]:
        """What `Method.recall` gives for this step, as a batch of one, and plain values for the trace.

        A picture goes into the trace as `files.png_address` gives it, and holds until the next of its name.
        """
        return None, {}

    def review(self, channel: Floats) -> int | None:
        """Shown its channel [H, D] of the new chunk. To end the chunk early, say how many actions may run.

        The others are replaced by holding still. With 0, the robot holds still until the next chunk is due.
        """
        return None


# Runs the policy's first pass on rows of a corpus: the sample, and each block's output.
Look = Callable[[Corpus, Rows], tuple[Sample, dict[str, Tensor]]]


class Method(nn.Module):
    settings_type: ClassVar[type[Settings]]
    name: ClassVar[str]  # Its folder's name, and its key in `Inputs.recalled` and `Sample.targets`.
    defaults: ClassVar[Mapping[str, Any]] = {}  # Its own values for a run's settings. A backbone's win.
    has_state = False  # Whether its actions depend on the episode so far.
    frame_stride: int | None = None  # Set if it remembers pictures.
    channel_width = 0  # Numbers for each step of a chunk that are denoised together with its action.
    channel_name: ClassVar[str]  # If it has such a channel: what its loss is called.
    uses_video = False  # Whether it draws from `Corpus.footage`.
    needs_all_episodes = False  # Set if it reads episodes outside `Corpus.kept`, which then never shrinks.
    post_share = 0.0  # How much of the policy's training it wants to be post-training.

    def __init__(self, settings: Any, layout: Layout, backbone: Backbone) -> None:
        super().__init__()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        """The stages that come before the policy's."""
        return ()

    def save_files(self, folder: Path) -> None:
        """As `Backbone.save_files`. On loading, the folder is `Layout.files`."""

    def policy_parts(self) -> Sequence[nn.Module]:
        """What trains together with the backbone."""
        return (self,)

    def begin_policy(self, *, post_training: bool) -> None:
        """Told as each of the policy's stages begins or resumes, before `prepare`."""

    def prepare(self, corpus: Corpus) -> None:
        """Fill the corpus's columns, once the method's own stages are done."""

    def choose_rows(self, corpus: Corpus, rows: Rows, random: np.random.Generator) -> Rows:
        """The rows [B] of a policy update, given those that would be drawn otherwise."""
        return rows

    def rewrite(self, corpus: Corpus, rows: Rows, chunk: Floats, valid: Flags) -> tuple[Floats, Flags]:
        """The scaled actions to learn [B, H, A], and which of them count [B, H]."""
        return chunk, valid

    def recall(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None) -> Any:
        """What it would remember at these rows. `random` is given when the sample may be perturbed."""

    def targets(self, corpus: Corpus, rows: Rows) -> Any:
        """What its losses need, the future included."""

    def instruct(self, recalled: Any, instructions: Sequence[str]) -> Sequence[str]:
        """The instructions [B] for a pretrained backbone's prompt, given what it has recalled."""
        return instructions

    def contribute(self, inputs: Inputs, backbone: Backbone) -> Contribution:
        return Contribution()

    def channel_targets(self, sample: Sample) -> Tensor:
        """The clean channel [B, H, D]. Only a method with a `channel_width` is asked, as for the next two."""
        raise NotImplementedError

    def embed_channel(self, contribution: Contribution, noisy: Tensor, time: Tensor) -> Block:
        """The noisy channel [B, G, H, D] at flow times [B, G], as a block. It reads all that the actions do,
        and the two read each other."""
        raise NotImplementedError

    def read_channel(self, hidden: Tensor) -> Tensor:
        """That block's output [B, G, T, W] to its estimate of the clean channel, float32 [B, G, H, D]."""
        raise NotImplementedError

    def training_blocks(self, sample: Sample, contribution: Contribution) -> Sequence[Block]:
        """Blocks that run only for their losses. Nothing reads them, so they may hold the future."""
        return ()

    def figures(
        self, sample: Sample, contribution: Contribution, outputs: Mapping[str, Tensor], progress: float
    ) -> Figures:
        """Its losses, from each block's output."""
        return {}

    def start(self, task: int, scaling: Scaling, generator: torch.Generator) -> Recall:
        """Fresh state for an episode of the training task nearest to its instruction."""
        return Recall()

    def check(self, scaling: Scaling) -> None:
        """Raise a UserError if its loaded weights do not belong together."""

    def exhibits(self, shown: Corpus, trained: Corpus, look: Look) -> Sequence[Exhibit]:
        """Pictures of the method at work on `shown`, for the report."""
        return ()
