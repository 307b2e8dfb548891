"""The Visual-Action and Action-Visual banks: one entry for each step of the training episodes.

Axes: M entries, Q queries, B episodes, T steps, W memory width, H chunk length, A action width.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.methods.unimpa.encoders import MemoryEncoder
from dejavla.methods.unimpa.retrieval import Index, Retrieved, retrieve
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.schema import Floats

# Corpus columns.
FEATURES = "unimpa.features"  # float16 [N, V, 16, C]
RETRIEVED_VALUE = "unimpa.retrieved_value"  # [N, W], from the action bank.
RETRIEVED_ENTRY = "unimpa.retrieved_entry"  # int64 [N]; -1 where no other episode is stored.

_EPISODES_AT_ONCE = 32
_QUERIES_AT_ONCE = 128
_ENTRIES_PER_TASK = 16_000  # Every training row is compared with all entries of its task.
STEPS_AT_ONCE = 32


class Banks(nn.Module):
    origins: Tensor  # int64 [5, M]: the fields of `Index`, and each episode's number in its files.
    chunks: Tensor  # [M, H, A], kept only where chunks are copied.
    digest: Tensor

    def __init__(self, settings: UniMPASettings, layout: Layout) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = MemoryEncoder(settings, len(layout.robot.cameras), layout.robot.action_dim)
        self.kinds = ["action"] * settings.has_action_bank + ["visual"] * settings.has_visual_bank
        for kind in self.kinds:
            self.register_buffer(f"{kind}_keys", torch.zeros(0, settings.memory_width))
            self.register_buffer(f"{kind}_values", torch.zeros(0, settings.memory_width))
        self.register_buffer("origins", torch.zeros(5, 0, dtype=torch.int64))
        self.register_buffer("chunks", torch.zeros(0, layout.chunk, layout.robot.action_dim))
        self.register_buffer("digest", torch.zeros(32, dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_take_saved_sizes)

    @property
    def index(self) -> Index:
        return Index(*self.origins[:4])

    def search(
        self,
        kind: Literal["action", "visual"],
        queries: Tensor,
        tasks: Tensor,
        own: Tensor,
        generator: torch.Generator | None = None,
    ) -> Retrieved:
        keys, values = self.get_buffer(f"{kind}_keys"), self.get_buffer(f"{kind}_values")
        if self.settings.retrieval == "random":
            first, stop = torch.searchsorted(self.index.task, torch.stack([tasks, tasks + 1]))
            draws = torch.randint(2**62, tasks.shape, generator=generator).to(tasks.device)
            queries = keys[
                torch.where(stop > first, first + draws % (stop - first).clamp(min=1), draws % len(keys))
            ]
        return retrieve(keys, values, self.index, queries, tasks, own, self.settings.temperature)

    def fill(self, corpus: Corpus, frames: nn.Module) -> None:
        """Encode the corpus's episodes, which must have their features."""
        device, tensor = self.origins.device, self._tensor
        episodes = _kept_episodes(corpus, self.settings.bank_size)
        stored = np.concatenate([corpus.episode_rows(episode) for episode in episodes])
        entry_of = np.empty(len(corpus), np.int64)
        entry_of[stored] = np.arange(len(stored))
        names = [f"{kind}_{part}" for kind in self.kinds for part in ("keys", "values")]
        tables = {name: torch.empty(len(stored), self.settings.memory_width, device=device) for name in names}

        features = corpus.columns[FEATURES]
        ahead = corpus.layout.chunk if self.settings.bank_target == "future" else 0
        for pieces in walk(corpus, episodes):
            carried = None
            for rows, valid in pieces:
                inputs = features[rows], previous_actions(corpus, rows), valid
                encoding, carried = self.encoder(*map(tensor, inputs), carried)
                visual_keys = self.encoder.visual_keys(tensor(features[corpus.later(rows, ahead)]))
                made = encoding._asdict() | {"visual_keys": visual_keys}
                for name, table in tables.items():
                    table[tensor(entry_of[rows[valid]])] = made[name][tensor(valid)].float()
        for name, table in tables.items():
            setattr(self, name, table)

        owner = corpus.episode[stored]
        numbers = np.array([episode.index for episode in corpus.episodes])
        fields = corpus.tasks[owner], corpus.identities[owner], corpus.step[stored], corpus.lengths[owner]
        self.origins = tensor(np.stack([*fields, numbers[owner]]))
        if self.settings.prior == "copy":
            self.chunks = tensor(corpus.chunk(stored)[0])
        self.digest = self.expected_digest(frames, corpus.scaling)

    def add_retrieved(self, corpus: Corpus) -> None:
        """Search the action bank once for every row: neither it nor the queries change any more."""
        values = np.zeros((len(corpus), self.settings.memory_width), np.float32)
        entries = np.full(len(corpus), -1)
        generator = torch.Generator().manual_seed(0)
        for episodes in corpus.in_time(4 * _EPISODES_AT_ONCE):
            for pieces in walk(corpus, episodes):
                state = None
                for rows, valid in pieces:
                    previous, exists = map(self._tensor, (previous_actions(corpus, rows), valid))
                    keys, state = self.encoder.action_keys(previous, exists, state)
                    values[rows[valid]] = keys.cpu().numpy()[valid]
            rows = np.concatenate([corpus.episode_rows(episode) for episode in episodes])
            for start in range(0, len(rows), _QUERIES_AT_ONCE):
                some = rows[start : start + _QUERIES_AT_ONCE]
                episode = corpus.episode[some]
                queries, tasks, own = map(
                    self._tensor, (values[some], corpus.tasks[episode], corpus.identities[episode])
                )
                retrieved = self.search("action", queries, tasks, own, generator)
                values[some] = retrieved.value.cpu().numpy()
                entries[some] = retrieved.entry.where(retrieved.found, -1).cpu().numpy()
        corpus.columns |= {RETRIEVED_VALUE: values, RETRIEVED_ENTRY: entries}

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, device=self.origins.device)

    def expected_digest(self, frames: nn.Module, scaling: Scaling) -> Tensor:
        """A hash of all that the entries were made with."""
        digest = hashlib.sha256(json.dumps(scaling.to_json()).encode())
        for tensor in (*self.encoder.state_dict().values(), *frames.state_dict().values()):
            digest.update(tensor.cpu().numpy().tobytes())
        return torch.tensor(list(digest.digest()), dtype=torch.uint8, device=self.origins.device)


def _take_saved_sizes(banks: Banks, saved: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """The number of entries is known only from the file. Tables that disagree on it then fail to load."""
    if (origins := saved.get(f"{prefix}origins")) is None:
        return
    entries = origins.shape[-1]
    banks.origins = banks.origins.new_empty(5, entries)
    for name, table in list(banks.named_buffers(recurse=False)):
        if name.endswith(("keys", "values")) or (name == "chunks" and banks.settings.prior == "copy"):
            setattr(banks, name, table.new_empty(entries, *table.shape[1:]))


def _kept_episodes(corpus: Corpus, size: int) -> Rows:
    """As many as fit, taking from each task in turn; sorted by task."""
    taken: Counter[int] = Counter()
    entries: Counter[int] = Counter()
    turns = {}
    for episode in corpus.kept.tolist():
        task, length = int(corpus.tasks[episode]), int(corpus.lengths[episode])
        entries[task] += length
        # Two at least, so that each finds another when its own is left out.
        if taken[task] < 2 or entries[task] <= _ENTRIES_PER_TASK:
            turns[episode] = taken[task]
            taken[task] += 1
    order = np.array(sorted(turns, key=turns.__getitem__))
    kept = order[: max(1, int((corpus.lengths[order].cumsum() <= size).sum()))]
    return kept[np.argsort(corpus.tasks[kept], kind="stable")]


def previous_actions(corpus: Corpus, rows: Rows) -> Floats:
    """The scaled action before each row, [..., A]; zero at an episode's start."""
    before, exists = corpus.window(rows, [-1])
    return corpus.scaling.action.apply(corpus.actions[before[..., 0]]) * exists


def walk(corpus: Corpus, episodes: Rows) -> Iterator[list[tuple[Rows, Flags]]]:
    """Groups of episodes of like length, each as consecutive pieces of rows [B, T] and which exist."""
    ordered = episodes[np.argsort(corpus.lengths[episodes], kind="stable")]
    for start in range(0, len(ordered), _EPISODES_AT_ONCE):
        group = ordered[start : start + _EPISODES_AT_ONCE]
        steps = range(corpus.lengths[group].max())
        yield [
            corpus.window(corpus.starts[group], steps[at : at + STEPS_AT_ONCE])
            for at in steps[::STEPS_AT_ONCE]
        ]
