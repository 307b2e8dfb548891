"""Frozen encoders of pictures and of text, named by hub id or folder.

Axes: N pictures or texts, C an encoder's width.
"""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dejavla.errors import UserError
from dejavla.nn.images import pool

_PREPROCESSING = ("preprocessor_config.json", "video_preprocessor_config.json")
_LONGEST_TEXT = 256  # Tokens.


@contextmanager
def opening(source: str | Path, remedy: str) -> Iterator[Any]:
    """Yields the transformers package, kept quiet."""
    if find_spec("transformers") is None:
        raise UserError(
            f"{source} needs the 'pretrained' extra. In a clone of dejavla, run: pip install '.[pretrained]'"
        )
    import transformers

    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # The hub, the file formats and each architecture raise their own kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"The model {source} cannot be used ({cause}). {remedy}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


def _load(transformers: Any, source: str | Path) -> Any:
    """A weight that the files lack is an error, but for the pooling layer, which is never used."""
    model, report = transformers.AutoModel.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise ValueError(f"it lacks the weight {missing[0]}")
    return model


class PictureEncoder(nn.Module):
    """A vision transformer, a convolutional network, or a video model such as V-JEPA 2."""

    mean: Tensor
    spread: Tensor

    def __init__(self, model: Any, mean: list[float], spread: list[float]) -> None:
        super().__init__()
        self.is_video = hasattr(model.config, "tubelet_size")
        # Of a model with further parts, such as CLIP's text tower or V-JEPA's predictor, only the encoder.
        self.model = model.encoder if self.is_video else getattr(model, "vision_model", model)
        self.config = getattr(model.config, "vision_config", model.config)
        self.width: int = getattr(self.config, "hidden_size", None) or self.config.hidden_sizes[-1]
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None])
        self.register_buffer("spread", 255 * torch.tensor(spread)[:, None, None])
        self._whole_config = model.config
        self.eval().requires_grad_(False)

    @classmethod
    def pretrained(cls, source: str, remedy: str) -> Self:
        with opening(source, remedy) as transformers:
            model = _load(transformers, source)
            found = (
                transformers.utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False)
                for name in _PREPROCESSING
            )
            if (file := next(filter(None, found), None)) is None:
                raise ValueError(f"it has no {_PREPROCESSING[0]}, which tells how to scale pictures")
            scaling = json.loads(Path(file).read_bytes())
            encoder = cls(model, scaling["image_mean"], scaling["image_std"])
            if not encoder.is_video:  # Which may be far too large to try out.
                encoder(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
            return encoder

    @classmethod
    def blank(cls, folder: Path) -> Self:
        """From what `save_shape` wrote, to load weights into."""
        with opening(folder, "Copy the run's whole folder.") as transformers:
            config = transformers.AutoConfig.from_pretrained(
                folder.resolve(strict=True), trust_remote_code=False
            )
            return cls(
                transformers.AutoModel.from_config(config, trust_remote_code=False), [0.0] * 3, [1.0] * 3
            )

    def save_shape(self, folder: Path) -> None:
        self._whole_config.save_pretrained(folder)

    def train(self, mode: bool = True) -> Self:
        """Dropout and batch statistics stay off, so that a picture always gives the same."""
        return super().train(False)

    def forward(self, pictures: Tensor, side: int | None = None) -> Tensor:
        """uint8 [N, size, size, 3] to a square of tokens [N, T, C], pooled to `side` a side if given."""
        planes, size = pictures.permute(0, 3, 1, 2).float(), pictures.shape[1]
        patch = getattr(self.config, "patch_size", 1)
        # A video model's rotary positions hold only at the size that it was trained at.
        fitting = self.config.crop_size if self.is_video else max(size - size % patch, patch)
        if fitting != size:
            planes = nn.functional.interpolate(planes, fitting, mode="bilinear", antialias=True)
        planes = (planes - self.mean) / self.spread
        if self.is_video:
            still = planes[:, None].expand(-1, self.config.tubelet_size, -1, -1, -1)
            hidden = self.model(pixel_values_videos=still).last_hidden_state
        else:
            hidden = self.model(pixel_values=planes, interpolate_pos_encoding=True).last_hidden_state
        if hidden.ndim == 3:  # Class and register tokens come first.
            across = fitting // patch
            hidden = hidden[:, -(across**2) :].mT.unflatten(2, (across, across))
        if side not in (None, hidden.shape[-1]):
            hidden = pool(hidden, side)
        return hidden.flatten(2).mT


class TextEncoder:
    """Sentences to unit vectors: the mean of their tokens. It runs on the CPU, once for each sentence."""

    def __init__(self, source: str | Path, remedy: str) -> None:
        with opening(source, remedy) as transformers:
            self._model = _load(transformers, source).eval().requires_grad_(False)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            self._lock = threading.Lock()  # A tokenizer serves one thread at a time.
            self.encode = lru_cache(maxsize=65_536)(self._encode)
            self.width = len(self.encode("wait"))

    def save(self, folder: Path) -> None:
        with opening(folder, "Free some space, and train again."):
            self._model.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> Any:
        """float32 [C], in NumPy."""
        with self._lock:
            tokens = self._tokenizer(text, return_tensors="pt", verbose=False)
        length, longest = tokens["input_ids"].shape[1], min(_LONGEST_TEXT, self._tokenizer.model_max_length)
        if length > longest:
            raise UserError(
                f"The instruction has {length} tokens, and at most {longest} are read. Shorten it."
            )
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            mean = self._model(**tokens).last_hidden_state[0].mean(dim=0).numpy()
        return mean / math.sqrt(mean @ mean)
