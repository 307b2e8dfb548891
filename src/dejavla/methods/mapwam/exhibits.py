"""What the report shows of MaP-WAM: an episode's segments, and what the planners make of it."""

import numpy as np
import torch

from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.segments import FRAMES
from dejavla.schema import Exhibit, Gallery, Picture, Timeline

_TASKS = 9
_PLANS = 4  # For each episode: its last, which have most to remember.


def of_episodes(planning: Planning, corpus: Corpus) -> list[Exhibit]:
    """The first episode of each of the first few tasks."""
    segments = planning.segmenter.segments(corpus)
    found: list[Exhibit] = []
    for episode in np.unique(corpus.tasks, return_index=True)[1][:_TASKS].tolist():
        chosen = np.flatnonzero(segments.episode == episode)
        name = f"episode {corpus.episodes[episode].index}, \u201c{corpus.episodes[episode].instruction}\u201d"
        found.append(_timeline(planning, corpus, corpus.episode_rows(episode), name))
        if planning.visual is not None:
            found.append(_plans(planning, corpus, chosen[-_PLANS:], name))
    return found


def _timeline(planning: Planning, corpus: Corpus, rows: Rows, name: str) -> Timeline:
    segmenter, segments = planning.segmenter, planning.segmenter.segments(corpus)
    labels = segments.label[segments.at(rows)]
    unlabelled = "Fixed" if planning.settings.segments == "fixed" else "Discovered"
    return Timeline(
        title=f"{'Labelled' if labels[0] < len(segmenter.given) else unlabelled} segments",
        caption=f"Memory is read wherever progress falls back to zero. This is {name}.",
        curves={"progress": segments.progress(rows, np.array([0]))[:, 0].tolist()},
        events={
            segmenter.labels[label]: (labels == label).tolist() for label in dict.fromkeys(labels.tolist())
        },
    )


def _plans(planning: Planning, corpus: Corpus, chosen: Rows, name: str) -> Gallery:
    segments, frames, words = planning.segmenter.segments(corpus), planning.frames, planning.segmenter.labels
    labels, plans = planning.foretell(corpus, chosen, own_labels=True)
    assert plans is not None
    rows: dict[str, list[Picture]] = {}
    for segment, label, plan in zip(chosen, labels, plans, strict=True):
        number = segments.place[segment] + 1
        rows[f"{number}. planned: {words[label]}"] = list(
            frames.draw(torch.from_numpy(plan).to(frames.device))
        )
        true = corpus.frames(segments.plan_rows(segment))[:, frames.view]
        rows[f"{number}. shown: {words[segments.label[segment]]}"] = list(true)
    return Gallery(
        title="Plans and what was demonstrated",
        caption=f"Each plan was made from the segments before it, in {name}.",
        columns=[f"{frame + 1}/{FRAMES}" for frame in range(FRAMES)],
        rows=rows,
    )
