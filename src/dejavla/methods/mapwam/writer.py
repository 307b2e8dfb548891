"""The language planner as a pretrained vision-language model, which writes the next step in free text.

It reads the task, the first picture, and then each finished step's words and last picture. One causal pass
therefore teaches every step of an episode.

Axes: B batch, L tokens, K keyframes, P tokens of a keyframe, W the language model's width.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dejavla import files
from dejavla.backbones.base import Layout
from dejavla.backbones.pretrained import SmolVLA
from dejavla.backbones.pretrained.architecture import TOKENIZER_FILE
from dejavla.backbones.pretrained.base import read_tokenizer
from dejavla.errors import UserError
from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.mapwam.planners import dropped_records
from dejavla.methods.mapwam.segments import Segments
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.nn.pretrained import opening

USUAL_WRITER = SmolVLA.default_origin
DONE = "The task is done."
_FOLDER = "writer"
_BEFORE_PICTURE, _AFTER_PICTURE = (
    "<fake_token_around_image><global-img>",
    "<fake_token_around_image>\nNext step:",
)
_PICTURE, _IGNORED = -1, -100  # In place of a token; in place of a target.
_SPARE_TOKENS = 16  # It may write so many more than the longest label has.


class Page(NamedTuple):
    """Episodes as text, padded at the end."""

    tokens: Tensor  # int64 [B, L]
    targets: Tensor  # int64 [B, L]: the next token, where it is part of a step.
    keyframes: Tensor  # uint8 [all K, size, size, 3]


class Writer(nn.Module):
    def __init__(self, source: str, settings: MaPWAMSettings, layout: Layout, labels: Sequence[str]) -> None:
        super().__init__()
        self.settings, self._tasks = settings, layout.instructions
        self.labels = [" ".join(label.split()) for label in labels]  # A line's end is a step's end.
        saved = layout.files / _FOLDER if layout.files and (layout.files / _FOLDER).is_dir() else None
        model, tokenizer = _open(source, saved)
        self._config, self._tokenizer = model.config, read_tokenizer(tokenizer, len(model.lm_head.weight))
        self.eyes, self.connector = model.model.vision_model, model.model.connector
        self.language, self.head = model.model.text_model, model.lm_head
        self.requires_grad_(False)

        vision = model.config.vision_config
        step = vision.patch_size * model.config.scale_factor
        wanted = min(max(layout.image_size, vision.image_size // 2), vision.image_size)
        self._side = -(-wanted // step) * step
        self._picture = [
            *self._encode(_BEFORE_PICTURE),
            *[_PICTURE] * (self._side // step) ** 2,
            *self._encode(_AFTER_PICTURE),
        ]
        self._longest = _SPARE_TOKENS + max(len(self._line(step)) for step in (*self.labels, DONE))

    def save_files(self, folder: Path) -> None:
        self._config.save_pretrained(folder / _FOLDER)
        files.write_text(folder / _FOLDER / TOKENIZER_FILE, self._tokenizer.to_str())

    def add_adapters(self) -> None:
        """Before training. They are merged into the weights when the run is saved."""
        if find_spec("peft") is None:
            raise UserError(
                "--mapwam.writer needs the 'lora' extra. In a clone of dejavla, run: pip install '.[lora]'"
            )
        from peft import LoraConfig, inject_adapter_in_model

        rank = self.settings.writer_rank
        linear = [name for name, part in self.language.named_modules() if isinstance(part, nn.Linear)]
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linear), self.language)

    def see(self, pictures: Tensor) -> Tensor:
        """uint8 [K, size, size, 3] to [K, P, W]."""
        planes = pictures.permute(0, 3, 1, 2).float()
        planes = nn.functional.interpolate(
            planes, self._side, mode="bilinear", antialias=self._side < planes.shape[2]
        )
        return self.connector(self.eyes(pixel_values=planes / 127.5 - 1).last_hidden_state)

    def write(self, task: int, steps: Sequence[str], seen: Tensor) -> str:
        """The step after these, given what it `see`s in the first picture and after each of them."""
        tokens = torch.tensor([self._text(task, steps)[0]], device=seen.device)
        embedded, memory = self._embed(tokens, seen), None
        written: list[int] = []
        while len(written) < self._longest and "\n" not in self._tokenizer.decode(written):
            # By position, since the cache's name differs between releases of transformers.
            hidden, memory = self.language(None, None, None, memory, embedded, use_cache=True)[:2]
            token = self.head(hidden[:, -1:]).argmax(dim=-1)
            embedded = self.language.embed_tokens(token)
            written.append(int(token))
        return self._tokenizer.decode(written).partition("\n")[0].strip()

    def page(
        self, corpus: Corpus, segments: Segments, view: int, chosen: Rows, random: np.random.Generator | None
    ) -> Page:
        """The episodes of the `chosen` segments [B], over a stretch in which memory forgets nothing."""
        capacity, texts, rows = self.settings.capacity, [], []
        for segment in chosen.tolist():
            episode = segments.episode[segment]
            count, dropped = segments.counts[episode], dropped_records(segments.place[segment] + 1, capacity)
            if random is not None and random.random() < 0.5:  # The moment before the segment, not after it.
                dropped = dropped_records(segments.place[segment], capacity)
            places = range(dropped, min(dropped + capacity, count) + 1)  # Finished segments at each step.
            finished = segments.firsts[episode] + np.array(places[:-1], np.int64)
            steps = [*(self.labels[label] for label in segments.label[finished])]
            steps.append(DONE if places[-1] == count else self.labels[segments.label[finished[-1] + 1]])
            tokens, spans = self._text(corpus.tasks[episode], steps, ends_with_step=True)
            targets = np.full(len(tokens), _IGNORED)
            for place, (start, stop) in zip(places, spans, strict=True):
                if dropped_records(place, capacity) == dropped:
                    targets[start - 1 : stop - 1] = tokens[start:stop]
            texts.append((tokens, targets))
            ends = segments.end[finished] if random is None else segments.jittered(random, finished)[1]
            ends = ends // self.settings.stride * self.settings.stride
            rows += [corpus.starts[episode], *(corpus.starts[episode] + ends)]
        tokens_of_all, targets_of_all = (
            np.full((len(texts), max(len(text) for text, _ in texts)), fill) for fill in (0, _IGNORED)
        )
        for row, (tokens, targets) in enumerate(texts):
            tokens_of_all[row, : len(tokens)], targets_of_all[row, : len(tokens)] = tokens, targets
        keyframes = np.ascontiguousarray(corpus.frames(np.array(rows))[:, view])
        return Page(*map(torch.from_numpy, (tokens_of_all, targets_of_all, keyframes)))

    def figures(self, page: Page) -> Figures:
        page = send_to_device(page, self.head.weight.device)
        embedded = self._embed(page.tokens, self.see(page.keyframes))
        hidden = self.language(inputs_embeds=embedded, use_cache=False).last_hidden_state
        counted = page.targets != _IGNORED
        logits, targets = self.head(hidden[counted]).float(), page.targets[counted]
        # A step is right if all of its tokens are, which is when writing it greedily would give it.
        starts = counted & ~nn.functional.pad(counted, (1, -1))
        step = starts[counted].cumsum(dim=0) - 1
        wrong = torch.zeros(int(starts.sum()), device=step.device).index_add(
            0, step, (logits.argmax(dim=-1) != targets).float()
        )
        return {
            "loss_writer": nn.functional.cross_entropy(logits, targets),
            "writer_accuracy": (wrong == 0).float().mean(),
        }

    def _text(
        self, task: int, steps: Sequence[str], *, ends_with_step: bool = False
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Its tokens, and where each step starts and stops among them."""
        tokens, spans = self._encode(f"A robot's task: {self._tasks[task]}\n"), []
        for step in steps:
            line = self._line(step)
            tokens += self._picture + line
            spans.append((len(tokens) - len(line), len(tokens)))
        return tokens if ends_with_step else tokens + self._picture, spans

    def _line(self, step: str) -> list[int]:
        return self._encode(f" {step}\n")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _embed(self, tokens: Tensor, seen: Tensor) -> Tensor:
        embedded = self.language.embed_tokens(tokens.clamp(min=0))
        return embedded.masked_scatter((tokens == _PICTURE)[..., None], seen.to(embedded.dtype))


class Notebook:
    """What the writer keeps of a running episode."""

    def __init__(self, writer: Writer, first: Tensor) -> None:
        self._writer = writer
        self._steps: list[str] = []
        self._seen = [writer.see(first[None])]

    def file(self, step: str, picture: Tensor, dropped: int) -> None:
        """Note a finished step, and forget the oldest so many. The first picture stays."""
        self._steps = [*self._steps[dropped:], step]
        self._seen = [self._seen[0], *self._seen[1 + dropped :], self._writer.see(picture[None])]

    def next_step(self, task: int) -> str:
        return self._writer.write(task, self._steps, torch.cat(self._seen))


def _open(source: str, saved: Path | None) -> tuple[Any, Path]:
    """The model and its tokenizer's file. One that was `saved` is left empty, for the run's weights."""
    remedy = (
        "Give --mapwam.writer a SmolVLM by folder or hub id, or none."
        if saved is None
        else "Copy the whole run."
    )
    with opening(saved or source, remedy) as transformers:
        config = transformers.AutoConfig.from_pretrained(saved or source, trust_remote_code=False)
        if config.model_type not in ("smolvlm", "idefics3"):
            raise ValueError(f"its type is {config.model_type}")
        kind = transformers.AutoModelForImageTextToText
        if saved is not None:
            with init_empty_weights(include_buffers=False):
                return kind.from_config(config, dtype=torch.float32), saved / TOKENIZER_FILE
        model, report = kind.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
        if model.config.tie_word_embeddings:  # A run's file holds no tensor twice.
            model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
            model.config.tie_word_embeddings = False
        return model, Path(transformers.utils.cached_file(source, TOKENIZER_FILE))
