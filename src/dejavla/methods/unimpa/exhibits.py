"""What the report shows of UniMPA: its predictions, its gate and its retrievals, along one episode."""

from collections.abc import Iterator

import numpy as np
import torch

from dejavla.methods.base import Look
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.unimpa.banks import RETRIEVED_ENTRY, Banks
from dejavla.methods.unimpa.foresight import Foresight
from dejavla.methods.unimpa.gate import EVENTS
from dejavla.methods.unimpa.world import WORLD
from dejavla.nn.images import shrink, to_pictures
from dejavla.schema import Exhibit, Gallery, Timeline

_COLUMNS = 8
_LONGEST_TIMELINE = 1024


def _episode(corpus: Corpus) -> tuple[Rows, Rows, str]:
    """The rows of the episode with the most varied actions, a few of them to picture, and its name."""
    scale = corpus.scaling.action
    variety = [scale.apply(corpus.actions[corpus.episode_rows(it)]).std(axis=0).sum() for it in corpus.kept]
    chosen = int(corpus.kept[np.argmax(variety)])
    rows = corpus.episode_rows(chosen)[:_LONGEST_TIMELINE]
    pictured = rows[np.unique(np.linspace(0, len(rows) - 1, _COLUMNS + 2).astype(int)[1:-1])]
    episode = corpus.episodes[chosen]
    return rows, pictured, f"episode {episode.index}, \u201c{episode.instruction}\u201d"


def _steps(corpus: Corpus, rows: Rows) -> list[str]:
    return [f"step {step}" for step in corpus.step[rows]]


def foresight(
    heads: Foresight, banks: Banks | None, corpus: Corpus, look: Look, key: str
) -> Iterator[Exhibit]:
    if heads.settings.predict == "latent":
        return
    rows, pictured, name = _episode(corpus)
    ahead = corpus.layout.chunk

    sample, outputs = look(corpus, pictured)
    transition, future = outputs[WORLD][:, 0], sample.targets[key]
    drawn = to_pictures(heads.draw(transition, heads.latent(transition), future, banks))
    true = to_pictures(shrink(future.pictures, heads.settings.pixel_size))
    kinds = {"now": sample.inputs.images, "predicted": drawn, "true future": true}
    yield Gallery(
        title="Predicted and true futures",
        caption=f"What the World Expert expects {ahead} steps later, in {name}.",
        columns=_steps(corpus, pictured),
        rows={
            f"{camera}: {kind}": list(pictures[:, view].cpu().numpy())
            for view, camera in enumerate(corpus.layout.robot.cameras)
            for kind, pictures in kinds.items()
        },
    )

    changes, events = [], []
    for piece in np.array_split(rows, -(-len(rows) // 64)):
        sample, outputs = look(corpus, piece)
        changes.append(heads.change(heads.latent(outputs[WORLD][:, 0]), sample.targets[key], progress=1.0))
        events.append(sample.targets[key].events)
    change, happened = torch.cat(changes), torch.cat(events)
    fired, latent = heads.gate(happened, change)
    yield Timeline(
        title="When the gate fires",
        caption=f"In training, only the steps where the gate fires are predicted in pixels. This is {name}.",
        curves={"expected change / threshold": (change / heads.gate.latent_limit.clamp(min=1e-6)).tolist()},
        events={"gate": fired.tolist(), "change": latent.tolist()}
        | dict(zip(EVENTS, happened.T.tolist(), strict=True)),
    )


def retrieval(banks: Banks, corpus: Corpus, trained: Corpus) -> Iterator[Exhibit]:
    _, pictured, name = _episode(corpus)
    entries = corpus.columns[RETRIEVED_ENTRY][pictured]
    if (entries < 0).any():
        return
    _, identities, steps, _, numbers = banks.origins.cpu().numpy()[:, entries]
    stored = trained.starts[(trained.identities == identities[:, None]).argmax(axis=1)] + steps
    kinds = {
        "now": corpus.frames(pictured),
        "retrieved": trained.frames(stored),
        "what came next there": trained.frames(trained.later(stored, corpus.layout.chunk)),
    }
    yield Gallery(
        title="Retrieved moments",
        caption=f"The stored moment that the actions so far call up, in {name}. The search uses no pictures.",
        columns=[
            f"{now} \u2192 episode {number}, step {step}"
            for now, number, step in zip(_steps(corpus, pictured), numbers, steps, strict=True)
        ],
        rows={kind: list(pictures[:, 0]) for kind, pictures in kinds.items()},
    )
