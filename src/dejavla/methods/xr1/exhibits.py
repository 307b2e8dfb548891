"""What the report shows of XR-1: the codebook's use, and futures that are decoded from codes."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.xr1.probes import codes_of, probe, spoiled, survey
from dejavla.methods.xr1.tokenizer import Tokenizer
from dejavla.nn.images import shrink, to_pictures
from dejavla.schema import Exhibit, Gallery, Picture

_SURVEYED = 256
_COLUMNS = 8
_SIDE = 96  # Of a picture of the codebook, at least.
_UNUSED, _BUSIEST = np.array([245, 245, 245]), np.array([20, 70, 160])


def code_use(tokenizer: Tokenizer, corpus: Corpus) -> Exhibit:
    batch, size = survey(tokenizer, corpus, _SURVEYED), tokenizer.settings.codebook_size
    figures = {name: value.item() for name, value in probe(tokenizer, batch).items()}
    codes = codes_of(tokenizer, batch)
    sentences = [
        f"Each square is one of the {size} codes, darker the more that {len(batch.pairs)} moments use it."
    ]
    for name, what in (("picture", "predicted picture"), ("motion", "decoded motion")):
        if f"{name}_error_own" in figures:
            own, zeroed, random = (figures[f"{name}_error_{kind}"] for kind in ("own", "zeroed", "random"))
            sentences.append(
                f"The error of the {what} is {own:.3g} from its own codes, {zeroed:.3g} from zeroed ones "
                f"and {random:.3g} from random ones."
            )
    if "retrieval" in figures:
        sentences.append(
            f"Vision codes pick out their own motion {figures['retrieval']:.0%} of the time, where chance "
            f"gives {figures['retrieval_by_chance']:.0%}."
        )
    return Gallery(
        title="Code use",
        caption=" ".join(sentences),
        columns=[f"{name}: {figures[f'{name}_codes']:.0f} in use" for name in codes],
        rows={"codebook": [_tiles(each.indices, size) for each in codes.values()]},
    )


def _tiles(indices: Tensor, size: int) -> Picture:
    side = math.ceil(size**0.5)
    counts = indices.flatten().bincount(minlength=side**2).view(side, side, 1).cpu().numpy()
    shades = np.where(counts > 0, 0.2 + 0.8 * counts / counts.max(), 0)
    zoom = -(-_SIDE // side)
    return (_UNUSED + shades * (_BUSIEST - _UNUSED)).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)


def futures(
    tokenizer: Tokenizer, corpus: Corpus, predict: Callable[[Rows], Tensor] | None
) -> Iterator[Exhibit]:
    """One gallery for each robot. `predict` gives the policy's codes [B, M, D] for the main camera."""
    vision, fleet = tokenizer.vision, corpus.layout.fleet
    if vision is None:
        return
    for robot in np.unique(corpus.robots).tolist():
        if not fleet.robots[robot].cameras:
            continue
        episode = int(np.argmax(corpus.lengths * (corpus.robots == robot)))
        rows = corpus.episode_rows(episode)
        rows = rows[
            np.unique(np.linspace(0, max(len(rows) - corpus.layout.chunk - 1, 0), _COLUMNS).astype(int))
        ]
        both = corpus.frames(np.stack([rows, corpus.later(rows, corpus.layout.chunk)], axis=1))
        pairs = torch.from_numpy(both[:, :, fleet.main_view]).to(tokenizer.device)
        now, later = tokenizer.see(pairs)
        own = tokenizer.book("vision")(vision.encode(now, later)).vectors
        given = {"its own": own} | ({} if predict is None else {"predicted": predict(rows)})
        first, last = shrink(pairs, tokenizer.settings.pixel_size).unbind(1)
        pictures = {"now": first, "true future": last} | {
            f"from {kind} codes": vision.decode(pairs[:, 0], now, codes)
            for kind, codes in (given | spoiled(tokenizer, "vision", own)).items()
        }
        yield Gallery(
            title="Futures decoded from codes" + (f": {fleet.names[robot]}" if len(fleet) > 1 else ""),
            caption=f"The picture one chunk later, in episode {corpus.episodes[episode].index}. "
            "Its own codes come from the tokenizer, which sees that picture; the policy predicts without it.",
            columns=[f"step {step}" for step in corpus.step[rows]],
            rows={label: list(to_pictures(each).cpu().numpy()) for label, each in pictures.items()},
        )
