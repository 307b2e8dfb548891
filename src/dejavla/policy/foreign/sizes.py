"""The architecture of foreign weights."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from dejavla.backbones.pretrained.adapters import NAMES
from dejavla.backbones.pretrained.architecture import PI05, SMOLVLA
from dejavla.errors import UserError
from dejavla.policy.foreign.weights import Weights

Sizes = dict[str, Any]  # Fields of `Architecture`.


def smolvla_sizes(config: Mapping[str, Any], model: Mapping[str, Any] | None) -> Sizes:
    """From LeRobot's settings and the config of the VLM, which is None for the usual one."""
    sizes, available = SMOLVLA.model_dump(), 32
    if model is not None:
        text, vision = model["text_config"], model["vision_config"]
        heads, available = text["num_attention_heads"], text["num_hidden_layers"]
        sizes |= {
            "heads": heads,
            "head_size": text.get("head_dim") or text["hidden_size"] // heads,
            "heads_per_key": heads // (text.get("num_key_value_heads") or heads),
            "width": text["hidden_size"],
            "hidden": text["intermediate_size"],
            "epsilon": text.get("rms_norm_eps", 1e-6),
            "vocabulary": text.get("vocab_size") or model["vocab_size"],
            "own_head": not model.get("tie_word_embeddings", False),
            "pooling": model.get("scale_factor", 2),
        }
        # What a config leaves out has the default of transformers.
        side, patch = vision.get("image_size", 224), vision.get("patch_size", 32)
        sizes["tower"] = {
            "layers": vision.get("num_hidden_layers", 12),
            "width": vision.get("hidden_size", 1152),
            "hidden": vision.get("intermediate_size", 3072),
            "heads": vision.get("num_attention_heads", 16),
            "epsilon": vision.get("layer_norm_eps", 1e-6),
            "patch": patch,
            "grid": side // patch,
            "resolution": side,
        }
    if "resize_imgs_with_padding" in config:
        sizes["tower"]["resolution"] = _side(config, "resize_imgs_with_padding")
    layers = min(kept, available) if (kept := config.get("num_vlm_layers", 16)) > 0 else available
    expert_layers = count if (count := config.get("num_expert_layers", -1)) > 0 else layers
    width = int(sizes["width"] * config.get("expert_width_multiplier", 0.75))
    every, crosses = (
        config.get("self_attn_every_n_layers", 2),
        "cross" in config.get("attention_mode", "cross"),
    )
    return (
        sizes
        | _flow(config)
        | {
            "layers": layers,
            "expert_width": width,
            "expert_hidden": -(-4 * int(2 * width / 3) // 256) * 256,
            "expert_stride": layers // expert_layers,
            "crossing": tuple(n for n in range(expert_layers) if crosses and (every <= 0 or n % every)),
            "empty_cameras": config.get("empty_cameras", 0),
        }
    )


def pi05_sizes(config: Mapping[str, Any], weights: Weights, tower_heads: int) -> Sizes:
    """LeRobot fixes these in its code, so the weights must tell. Sound layers outvote a damaged one."""
    names = NAMES["pi05"]

    def shape(part: str, ending: str) -> tuple[int, ...]:
        found = Counter(
            size for name, size in weights.shapes.items() if name.startswith(part) and name.endswith(ending)
        )
        weights.refuse(missing=[] if found else [f"{part}.*{ending}"])
        return found.most_common(1)[0][0]

    def layers(*parts: str) -> int:
        pattern = re.compile(rf"({'|'.join(map(re.escape, parts))})\.layers\.(\d+)\.")
        tensors = Counter(int(found[2]) for name in weights.shapes if (found := pattern.match(name)))
        return max(number for number, count in tensors.items() if 3 * count > max(tensors.values())) + 1

    hidden, width = shape(names.language, "up_proj.weight")
    tower_hidden, tower_width = shape(names.tower, "fc1.weight")
    patch = shape(names.tower, "patch_embedding.weight")[-1]
    head_size = shape(names.language, "q_proj.weight")[0] // PI05.heads
    words = [name for name in (names.words, names.head) if name in weights.shapes]
    weights.refuse(missing=[] if words else [names.words])
    depth, side = (
        layers(names.language, names.expert),
        _side({"image_resolution": (224, 224), **config}, "image_resolution"),
    )
    is_published = (depth, tower_width) == (PI05.layers, PI05.tower.width)
    if tower_width % tower_heads:
        raise UserError(
            f"The vision tower's width is {tower_width}. Give its heads as the option tower_heads."
        )
    expert_hidden, expert_width = width * 2, width // 2
    if any(name.startswith(names.expert) for name in weights.shapes):
        expert_hidden, expert_width = shape(names.expert, "up_proj.weight")
    return (
        PI05.model_dump()
        | _flow(config)
        | {
            "tower": {
                "layers": PI05.tower.layers if is_published else layers(f"{names.tower}.encoder"),
                "width": tower_width,
                "hidden": tower_hidden,
                "heads": tower_heads,
                "patch": patch,
                "grid": side // patch,
                "resolution": side,
            },
            "layers": depth,
            "head_size": head_size,
            "heads_per_key": PI05.heads * head_size // shape(names.language, "k_proj.weight")[0],
            "width": width,
            "hidden": hidden,
            "expert_width": expert_width,
            "expert_hidden": expert_hidden,
            "vocabulary": weights.shapes[words[0]][0],
            "own_head": len(words) == 2 and not weights.read(words[0]).equal(weights.read(words[1])),
        }
    )


def _flow(config: Mapping[str, Any]) -> Sizes:
    return {
        "action_width": config.get("max_action_dim", 32),
        "state_width": config.get("max_state_dim", 32),
        "periods": (config.get("min_period", 0.004), config.get("max_period", 4.0)),
    }


def _side(config: Mapping[str, Any], name: str) -> int:
    if config[name] is None or len(set(config[name])) != 1:
        raise UserError(f"The checkpoint's {name} is {config[name]}. Only square pictures are supported.")
    return config[name][0]
