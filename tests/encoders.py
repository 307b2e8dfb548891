"""Tiny random encoders in the hub's format, made without a network."""

import json
import string
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONFIGS = {
    "dinov2": _SIZES | {"patch_size": 7, "image_size": 28},
    "vit": _SIZES | {"patch_size": 8, "image_size": 16, "intermediate_size": 24},
    "siglip_vision_model": _SIZES | {"patch_size": 8, "image_size": 16, "intermediate_size": 24},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 24], "depths": [1, 1]},
    "vjepa2": _SIZES
    | {"patch_size": 4, "crop_size": 16, "pred_hidden_size": 12, "pred_num_hidden_layers": 1}
    | {"pred_num_attention_heads": 1},
    "bert": _SIZES | {"vocab_size": 64, "intermediate_size": 24, "initializer_range": 0.5},
}
SCALING = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}


@cache
def _kept(kind: str) -> TemporaryDirectory:
    import transformers

    kept = TemporaryDirectory()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **_CONFIGS[kind]))
    model.save_pretrained(kept.name)
    if kind == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
        pieces += [f"##{letter}" for letter in string.ascii_lowercase]
        transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)}).save_pretrained(kept.name)
    else:
        name = "video_preprocessor_config.json" if kind == "vjepa2" else "preprocessor_config.json"
        Path(kept.name, name).write_text(json.dumps(SCALING))
    return kept


def shrunken_encoder(kind: str) -> str:
    """A folder for all tests, which must not change it."""
    return _kept(kind).name
