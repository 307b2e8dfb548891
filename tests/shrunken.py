"""Tiny random checkpoints in LeRobot's format, made with neither LeRobot nor a network.

`peer/test_checkpoints.py` holds the format to LeRobot's own.
"""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dejavla.backbones import BACKBONES, Layout
from dejavla.backbones.pretrained.adapters import NAMES, action_recipes, language_recipes
from dejavla.backbones.pretrained.architecture import PI05, Architecture
from dejavla.policy.foreign.sizes import smolvla_sizes
from dejavla.schema import ActionDimension, Robot

PRETRAINED = [name for name, backbone in BACKBONES.items() if backbone.pretrained]
SIDE, STATE, ACTIONS = 32, 3, 4  # Those of `small.ARM`.

_SMOLVLM = {
    "model_type": "smolvlm",
    "scale_factor": 2,
    "text_config": {
        "model_type": "llama",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 256,
    },
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": SIDE,
        "patch_size": 8,
    },
}
_TOWER = {"layers": 1, "width": 32, "hidden": 24, "heads": 16, "patch": 8, "grid": 4, "resolution": SIDE}
_GEMMA = {"layers": 4, "head_size": 4, "width": 32, "hidden": 48, "expert_width": 16, "expert_hidden": 24}
_SIZES = {
    "smolvla": smolvla_sizes({}, _SMOLVLM),
    "pi05": PI05.model_dump() | _GEMMA | {"tower": _TOWER, "vocabulary": 256},
}


def write_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))


def _weights(kind: str, *, with_expert: bool) -> dict[str, torch.Tensor]:
    with TemporaryDirectory() as folder:
        write_tokenizer(Path(folder))
        Path(folder, "architecture.json").write_text(Architecture.parse(_SIZES[kind]).model_dump_json())
        robot = Robot(cameras=("a",), state_names=("x",), actions=(ActionDimension("x", "delta"),), fps=1)
        layout = Layout(robot=robot, instructions=(), image_size=SIDE, chunk=1)
        backbone = BACKBONES[kind](BACKBONES[kind].settings_type(), replace(layout, files=Path(folder)))
    recipes = language_recipes(backbone, NAMES[kind], NAMES[kind].words)
    recipes += action_recipes(backbone, NAMES[kind]) if with_expert else []
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in (part for recipe in recipes for part in recipe.parts.items()):
        drawn = torch.randn(shape, generator=generator)
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = drawn * drawn[0].numel() ** -0.5 if len(shape) > 1 else 0.1 * drawn + is_gain
    return weights


def write_language_model(folder: Path) -> Path:
    """A bare SmolVLM, as transformers saves it."""
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(_SMOLVLM))
    weights = _weights("smolvla", with_expert=False).items()
    save_file({name.partition(".vlm.")[2]: each for name, each in weights}, folder / "model.safetensors")
    return folder


def write_checkpoint(folder: Path, kind: str) -> Path:
    """For `small.ARM`, with statistics that suit its random episodes."""
    write_tokenizer(folder / "tokenizer")
    save_file(_weights(kind, with_expert=True), folder / "model.safetensors")
    camera = {"type": "VISUAL", "shape": [3, SIDE, SIDE]}
    config = {
        "type": kind,
        "input_features": {
            "observation.images.top": camera,
            "observation.images.wrist": camera,
            "observation.state": {"type": "STATE", "shape": [STATE]},
        },
        "output_features": {"action": {"type": "ACTION", "shape": [ACTIONS]}},
        "chunk_size": 8,
        "n_action_steps": 4,
    }
    if kind == "smolvla":
        (folder / "vlm").mkdir()
        (folder / "vlm" / "config.json").write_text(json.dumps(_SMOLVLM))
        config |= {
            "vlm_model_name": str(folder / "vlm"),
            "resize_imgs_with_padding": [SIDE, SIDE],
            "num_steps": 2,
        }
    else:
        config |= {"image_resolution": [SIDE, SIDE], "num_inference_steps": 2}
    (folder / "config.json").write_text(json.dumps(config))

    parts = {"mean": 0.1, "std": 1.2, "q01": -2.5, "q99": 2.3}
    widths = {"observation.state": STATE, "action": ACTIONS}
    table = {
        f"{name}.{part}": torch.full((n,), value)
        for name, n in widths.items()
        for part, value in parts.items()
    }
    save_file(table, folder / "policy_statistics.safetensors")
    modes = {"norm_map": dict.fromkeys(("STATE", "ACTION"), BACKBONES[kind].normalisation)}
    scaling = {"config": modes, "state_file": "policy_statistics.safetensors"}
    normaliser = {"registry_name": "normalizer_processor", **scaling}
    tokenizer = {
        "registry_name": "tokenizer_processor",
        "config": {"max_length": 200},
        "artifacts": {"tokenizer_name": "tokenizer"},
    }
    before = {
        "smolvla": [{"registry_name": "smolvla_new_line_processor"}, tokenizer, normaliser],
        "pi05": [normaliser, {"registry_name": "pi05_prepare_state_tokenizer_processor_step"}, tokenizer],
    }
    (folder / "policy_preprocessor.json").write_text(json.dumps({"steps": before[kind]}))
    after = [{"registry_name": "unnormalizer_processor", **scaling}]
    (folder / "policy_postprocessor.json").write_text(json.dumps({"steps": after}))
    return folder


@cache
def _kept(kind: str) -> TemporaryDirectory:
    folder = TemporaryDirectory()
    write_checkpoint(Path(folder.name), kind)
    return folder


def shrunken_checkpoint(kind: str) -> Path:
    """One for all tests, which must not change it."""
    return Path(_kept(kind).name)
