"""What SmolVLA and pi0.5 share.

They are built without weights, on the meta device, so neither can ever run on random ones by mistake.

Axes: B batch, V cameras, P tokens of a picture, L tokens of text, T tokens, W a stream's width.
"""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dejavla import files
from dejavla.backbones.base import ACTIONS, CONTEXT, Backbone, Inputs, Layout
from dejavla.backbones.pretrained.architecture import ARCHITECTURE_FILE, TOKENIZER_FILE, Architecture
from dejavla.errors import UserError, reading
from dejavla.nn.layers import sinusoids
from dejavla.nn.siglip import Tower
from dejavla.nn.trunk import Block, KeyValues, Stream, Style
from dejavla.schema import Floats

PADDING = -1  # In `Inputs.text`.
_TEXT_MULTIPLE = 16

TRAINING: dict[str, Any] = {
    "chunk": 50,
    "execute": 50,
    "optimizer": "adamw",
    "method_rate": 5e-4,
}


def in_float32(like: Tensor) -> torch.autocast:
    """For the small layers at the flow's two ends, whose rounding would go straight into the actions."""
    return torch.autocast(like.device.type, enabled=False)


class WordHead(nn.Module):
    """The language model's last norm and its logits over the vocabulary."""

    def __init__(self, architecture: Architecture, words: nn.Embedding) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(architecture.width, architecture.epsilon)
        self.scores = (
            nn.Linear(architecture.width, architecture.vocabulary, bias=False)
            if architecture.own_head
            else None
        )
        self._words = (words,)  # In a tuple, so that the table is saved only once.

    @property
    def table(self) -> Tensor:
        """[words, W]."""
        return (self.scores or self._words[0]).weight

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden.float())
        if self.scores is None:
            return nn.functional.linear(normed, self._words[0].weight)
        return self.scores(normed)


class VisionLanguage(Backbone):
    pretrained = True
    predicts = "velocity"
    actions_per_token = 1
    style: ClassVar[dict[str, Any]]  # Of both streams.
    keeps_shapes = False  # Pad prompts to one length on a CPU too, as compiled code needs.

    def __init__(self, settings: Any, layout: Layout) -> None:
        super().__init__(settings, layout)
        if layout.files is None:
            raise UserError("A pretrained backbone needs weights to start from. Give --from a checkpoint.")
        self.settings = settings
        with reading(layout.files / ARCHITECTURE_FILE) as path:
            sizes = Architecture.model_validate_json(path.read_bytes())
        self.architecture = sizes = self._adjust(sizes)
        self._tokenizer = read_tokenizer(layout.files / TOKENIZER_FILE, sizes.vocabulary)
        self.action_width, self._state_dim = sizes.action_width, layout.robot.state_dim
        for what, given, most in (
            ("actions", layout.robot.action_dim, sizes.action_width),
            ("states", layout.robot.state_dim, sizes.state_width),
        ):
            if given > most:
                raise UserError(
                    f"The robot's {what} have {given} numbers, and these weights take at most {most}. "
                    "Record fewer, or use --backbone small."
                )

        with torch.device("meta"):
            self.tower = Tower(sizes.tower)
            # Given its table, an embedding draws nothing, which on this device would take a second.
            self.words = nn.Embedding.from_pretrained(
                torch.empty(sizes.vocabulary, sizes.width), freeze=False
            )
            style = Style(norm="rms", epsilon=sizes.epsilon, gated=True, biases="none", **self.style)
            self.reader = Stream(sizes.geometry, sizes.width, sizes.hidden, output=False, style=style)
            self.word_head = WordHead(sizes, self.words)
            self.action_in = nn.Linear(sizes.action_width, sizes.expert_width)
            self.action_out = nn.Linear(sizes.expert_width, sizes.action_width)
            self._build(sizes, style)
        for part in self.frozen_parts():
            part.requires_grad_(False)
        self.tokenize(layout.instructions)

    connector: nn.Linear  # From the tower's features to the language model's tokens.

    def _adjust(self, sizes: Architecture) -> Architecture:
        return sizes

    @abstractmethod
    def _build(self, sizes: Architecture, style: Style) -> None:
        """Make `connector`, `expert` and the backbone's own small layers."""

    @abstractmethod
    def _prompt_tokens(self, instruction: str, state: Floats) -> list[int]: ...

    def save_files(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        files.write_json(folder / ARCHITECTURE_FILE, self.architecture.model_dump(mode="json"))
        files.write_text(folder / TOKENIZER_FILE, self._tokenizer.to_str())

    def frozen_parts(self) -> Sequence[nn.Module]:
        assert self.word_head is not None
        language = [self.connector, self.words, self.reader] if self.settings.train == "expert" else []
        return [self.word_head, *language, *([] if self.settings.train == "all" else [self.tower])]

    def hold_in(self, dtype: torch.dtype) -> None:
        # Norms and the layers at the flow's ends are small, and stay exact.
        for part in (self.tower.stream, self.connector, self.words, self.reader, self.expert, self.word_head):
            for module in part.modules() if part else ():
                if isinstance(module, nn.Linear | nn.Embedding):
                    module.to(dtype)

    @property
    def sees_frozen(self) -> bool:
        return not any(weight.requires_grad for part in self._eyes for weight in part.parameters())

    @property
    def _eyes(self) -> list[nn.Module]:
        """What `frozen_features` runs."""
        return [self.tower] if self.settings.train != "expert" else [self.tower, self.connector]

    def frozen_features(self, images: Tensor) -> Tensor:
        """[B, V, P, C]: as far towards the language model's tokens as the frozen parts go."""
        features = self.tower(images.flatten(0, 1))
        pooling, side = self.architecture.pooling, self.tower.side
        blocks = features.reshape(len(features), side // pooling, pooling, side // pooling, -1).transpose(
            2, 3
        )
        features = blocks.reshape(*images.shape[:2], (side // pooling) ** 2, -1)
        return self.connector(features) if self.settings.train == "expert" else features

    def picture_encoder(self) -> nn.Module:
        return self.tower

    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        return self.prompt(instructions, np.zeros((len(instructions), self._state_dim), np.float32))

    def prompt(self, instructions: Sequence[str], states: Floats) -> Tensor:
        rows = [self._prompt_tokens(*pair) for pair in zip(instructions, states, strict=True)]
        length = max(map(len, rows), default=0)
        if self.keeps_shapes or self.action_in.weight.is_cuda:
            # One aligned shape for a whole episode. No state takes more digits than the one in the middle.
            middle = np.zeros_like(states[0])
            length = max(length, *(len(self._prompt_tokens(text, middle)) for text in set(instructions)))
            length += -length % _TEXT_MULTIPLE
        return torch.tensor([row + [PADDING] * (length - len(row)) for row in rows], dtype=torch.int64)

    def _encode(self, text: str) -> list[int]:
        # A lone surrogate, as from a badly decoded command line, is no text to the tokenizer.
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode()).ids
        if max(tokens, default=0) >= self.architecture.vocabulary:
            raise UserError(
                f"{text[:200]!r} holds a special token that the weights lack. Reword the instruction."
            )
        first = self.architecture.first_token
        return tokens if first is None or tokens[:1] == [first] else [first, *tokens]

    def _picture_tokens(self, inputs: Inputs) -> Tensor:
        """float32 [B, V, P, W]."""
        features = inputs.features
        if features is None:
            features = self.frozen_features(inputs.images if inputs.unrounded is None else inputs.unrounded)
        return (
            features.float() if self.settings.train == "expert" else self.connector(features.float()).float()
        )

    def _context(
        self, inputs: Inputs, pictures: Tensor, before: Sequence[Tensor] = (), after: Sequence[Tensor] = ()
    ) -> Block:
        """Pictures [B, V, P, W], then the text between tokens [B or none, T, W] that are always there."""
        text = self.words(inputs.text.clamp(min=0)).float() * self.architecture.width**0.5
        around = [part.expand(len(text), -1, -1) for part in (*before, text, *after)]
        tokens = torch.cat([pictures.flatten(1, 2), *around], dim=1)
        added = [sum([part.shape[-2] for part in parts]) for parts in (before, after)]
        valid = nn.functional.pad(inputs.text != PADDING, added, value=True)
        cameras = valid.new_ones(pictures.shape[:2]) if inputs.cameras is None else inputs.cameras
        valid = torch.cat([cameras[..., None].expand(pictures.shape[:3]).flatten(1), valid], dim=1)
        return Block(CONTEXT, self.reader, tokens[:, None], valid=valid, positions=valid.cumsum(dim=1) - 1)

    def _time_features(self, time: Tensor) -> Tensor:
        # The shortest period turns hundreds of times, which float32 follows only to three digits.
        exact = time if time.device.type == "mps" else time.double()
        return sinusoids(exact, self.architecture.expert_width, *self.architecture.periods).float()

    def action_block(self, tokens: Tensor, timing: Tensor, context: KeyValues) -> Block:
        steps = torch.arange(tokens.shape[2], device=tokens.device)[None]
        before = context.length if context.valid is None else context.valid.sum(dim=1, keepdim=True)
        return Block(ACTIONS, self.expert, tokens, positions=before + steps)

    def read_actions(self, hidden: Tensor) -> Tensor:
        with in_float32(hidden):
            return self.action_out(hidden.float())


def read_tokenizer(path: Path, vocabulary: int) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UserError(
            "This backbone needs the 'pretrained' extra. In a clone of dejavla, run: "
            "pip install '.[pretrained]'"
        ) from None
    with reading(path):
        tokenizer = Tokenizer.from_buffer(path.read_bytes())
    if tokenizer.get_vocab_size(with_added_tokens=False) > vocabulary:
        raise UserError(
            f"The tokenizer has {tokenizer.get_vocab_size():,} tokens, but the weights know {vocabulary:,}. "
            "Restore the tokenizer that they were trained with."
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
