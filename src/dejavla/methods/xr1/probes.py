"""Whether the codes carry anything: their use, and what decoding loses without them.

Axes: B pairs, M codes, D a code's width.
"""

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus
from dejavla.methods.xr1.codebook import Codes, usage
from dejavla.methods.xr1.tokenizer import Tokenizer, Transitions, transitions_at
from dejavla.methods.xr1.vision import moving, picture_error
from dejavla.nn.images import shrink

_CANDIDATES = 32


def survey(tokenizer: Tokenizer, corpus: Corpus, count: int) -> Transitions:
    """Evenly spread rows in a fixed random order, each through one of its cameras."""
    random = np.random.default_rng(0)
    rows = random.permutation(corpus.spread_rows(count))
    return send_to_device(transitions_at(corpus, rows, random.random(len(rows))), tokenizer.device)


def codes_of(tokenizer: Tokenizer, batch: Transitions) -> dict[str, Codes]:
    """By branch."""
    return {name: tokenizer.book(name)(each) for name, each in tokenizer.encode(batch)[0].items()}


def spoiled(tokenizer: Tokenizer, branch: str, codes: Tensor) -> dict[str, Tensor]:
    """Stand-ins for codes [B, M, D]: zeros, and random rows of the codebook."""
    rows = tokenizer.book(branch).rows
    drawn = torch.randint(len(rows), codes.shape[:2], generator=torch.Generator().manual_seed(0))
    return {"zeroed": torch.zeros_like(codes), "random": rows[drawn.to(rows.device)]}


def probe(tokenizer: Tokenizer, batch: Transitions) -> Figures:
    codes, figures = codes_of(tokenizer, batch), {}
    for name, each in codes.items():
        used = usage(each.indices, tokenizer.settings.codebook_size)
        figures[f"{name}_codes"], figures[f"{name}_perplexity"] = used
    given = {
        name: {"own": each.vectors} | spoiled(tokenizer, name, each.vectors) for name, each in codes.items()
    }
    if tokenizer.vision is not None:
        pictures = batch.pairs[:, 0]
        now, (first, last) = (
            tokenizer.vision.see(pictures),
            shrink(batch.pairs, tokenizer.settings.pixel_size).unbind(1),
        )
        drawn = {kind: tokenizer.vision.decode(pictures, now, each) for kind, each in given["vision"].items()}
        moved = moving(first, last)
        for kind, picture in (drawn | {"copied": first}).items():
            figures[f"picture_error_{kind}"] = picture_error(picture, last, moved, batch.fixed).mean()
    if tokenizer.motion is not None and batch.motions is not None:
        for kind, vectors in given["motion"].items():
            figures[f"motion_error_{kind}"] = tokenizer.motion.decoding_error(batch.motions, vectors)
    if len(codes) == 2:
        figures["retrieval"], figures["retrieval_by_chance"] = retrieval(
            codes["vision"].vectors, codes["motion"].vectors
        )
    return figures


def retrieval(vision: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """How often vision codes lie nearest to their own motion's among a few, and how often by chance."""
    hits, chances = [], []
    for seen, moved in zip(
        vision.flatten(1).split(_CANDIDATES), motion.flatten(1).split(_CANDIDATES), strict=True
    ):
        nearest = (seen[:, None] - moved).square().sum(dim=-1).argmin(dim=1)
        hits.append(nearest == torch.arange(len(seen), device=seen.device))
        chances.append(seen.new_full((len(seen),), 1 / len(seen)))
    return torch.cat(hits).float().mean(), torch.cat(chances).mean()
