"""Runs in LeRobot's environment: build policies, save them, and record the actions that LeRobot gives.

Usage: save_with_lerobot.py FOLDER [VLM]. Without a VLM, the models are shrunken and wholly random.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

CAMERAS = {"top": (48, 64), "wrist": (71, 50), "side": (32, 32)}
STATE, ACTIONS = 7, 6
TASKS = [
    "Stack the 12 cups",
    " put_the café's mug\non the shelf ",
    "first open the drawer, then " * 9 + "wait",  # SmolVLA cuts it.
]
MARKERS = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "image_token": "<image>",
}


def save_tokenizer(folder, *, with_bos):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = ["<pad>", "<eos>", "<bos>", *MARKERS.values()]
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TASKS, trainer)
    if with_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 2)]
        )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<bos>",
        truncation_side="right" if with_bos else "left",
        extra_special_tokens=MARKERS,
    )
    wrapped.save_pretrained(folder)
    return wrapped


@torch.no_grad()
def randomise(module):
    """Zeros and ones would hide a fault in a norm or in the time's conditioning."""
    for name, weight in module.named_parameters():
        weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3)
        if weight.ndim == 1 and name.endswith("weight"):
            weight += 1
    return module


def save_smolvlm(folder):
    tokenizer = save_tokenizer(folder, with_bos=False)
    text = {
        "model_type": "llama",
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 6,
        "vocab_size": 300,
    }
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5}
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.SmolVLMConfig(
        text_config=text,
        vision_config=vision | {"image_size": 64, "patch_size": 8},
        pad_token_id=0,
        image_token_id=5,
    )
    randomise(transformers.SmolVLMForConditionalGeneration(config)).save_pretrained(folder)
    parts = transformers.SmolVLMImageProcessor(), tokenizer, transformers.SmolVLMVideoProcessor()
    transformers.SmolVLMProcessor(*parts).save_pretrained(folder)


def shrunken_pi05(config):
    """LeRobot fixes the sizes in its code."""
    paligemma, expert = (
        modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma,
        modeling_pi05.PiGemmaForCausalLM,
    )

    def gemma(variant):
        return modeling_pi05.GemmaConfig(*((48, 3, 80) if variant == "gemma_2b" else (32, 3, 56)), 8, 1, 8)

    def small_paligemma(config):
        config.vision_config.update(
            {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "projection_dim": 48}
        )
        config.text_config.vocab_size = 300
        return paligemma(config=config)

    def small_expert(config):
        config.vocab_size = 300
        return expert(config=config)

    with mock.patch.multiple(
        modeling_pi05,
        get_gemma_config=gemma,
        PaliGemmaForConditionalGenerationWithPiGemma=small_paligemma,
        PiGemmaForCausalLM=small_expert,
    ):
        return modeling_pi05.PI05Policy(config)


def features():
    pictures = {
        f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size))
        for name, size in CAMERAS.items()
    }
    return {
        "input_features": {**pictures, "observation.state": PolicyFeature(FeatureType.STATE, (STATE,))},
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (ACTIONS,))},
        "device": "cpu",
    }


def statistics(width, random):
    """Of joints in degrees. The last one never moves."""
    rows = random.normal(random.uniform(-90, 90, width), random.uniform(1, 30, width), (500, width))
    rows[:, -1] = 12.5
    table = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
    table |= {f"q{share:02}": np.quantile(rows, share / 100, axis=0) for share in (1, 10, 90, 99)}
    return {name: torch.tensor(row, dtype=torch.float32) for name, row in table.items()}


def record(policy, folder, scale=1):
    """Save the checkpoint, and beside it observations with the actions of the saved processors."""
    random = np.random.default_rng(0)
    stats = {"observation.state": statistics(STATE, random), "action": statistics(ACTIONS, random)}
    for part in (policy, *make_pre_post_processors(policy.config, dataset_stats=stats)):
        part.save_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder))
    policy.float().eval()
    known, cases = stats["observation.state"], {}
    for number, cameras in enumerate([list(CAMERAS), ["top", "side"], ["wrist"]]):
        case = {
            name: random.integers(256, size=(*np.multiply(CAMERAS[name], scale), 3), dtype=np.uint8)
            for name in cameras
        }
        batch = {
            f"observation.images.{name}": torch.from_numpy(each).permute(2, 0, 1) / 255
            for name, each in case.items()
        }
        state = known["mean"] + known["std"] * torch.tensor([0.3, -4.0, 4.0, 1.0, -1.0, 0.1, 0.0]).roll(
            number
        )
        noise = torch.randn(1, policy.config.chunk_size, policy.config.max_action_dim)
        batch = before({**batch, "observation.state": state, "task": TASKS[number]})
        tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"]]
        actions = after(policy.predict_action_chunk(batch, noise=noise.clone()))
        case |= {
            "state": state,
            "noise": noise[0],
            "tokens": tokens,
            "actions": actions[0],
            "task": TASKS[number],
        }
        cases |= {f"{number}/{name}": np.asarray(value) for name, value in case.items()}
    np.savez(folder.with_suffix(".npz"), **cases)


def modes(state, action):
    return {
        "VISUAL": NormalizationMode.IDENTITY,
        "STATE": NormalizationMode(state),
        "ACTION": NormalizationMode(action),
    }


def save_shrunken(folder):
    save_smolvlm(folder / "smolvlm")
    smol = {
        "vlm_model_name": str(folder / "smolvlm"),
        "num_vlm_layers": 4,
        "resize_imgs_with_padding": (64, 64),
    }
    variants = {
        "smolvla": {},
        "smolvla-marked": {
            "add_image_special_tokens": True,
            "empty_cameras": 1,
            "prefix_length": 120,
            "pad_language_to": "max_length",
            "resize_imgs_with_padding": (48, 48),
            "attention_mode": "self_attn",
            "normalization_mapping": modes("MIN_MAX", "QUANTILE10"),
        },
        "smolvla-shallow": {
            "self_attn_every_n_layers": -1,
            "num_expert_layers": 2,
            "num_steps": 3,
            "max_action_dim": 8,
        },
    }
    for name, changes in variants.items():
        record(randomise(SmolVLAPolicy(SmolVLAConfig(**features(), **smol | changes))), folder / name)

    save_tokenizer(folder / "gemma", with_bos=True)
    pi = {"text_tokenizer_name": str(folder / "gemma"), "image_resolution": (56, 56)}
    variants = {
        "pi05": {},
        "pi05-relative": {
            "use_relative_actions": True,
            "action_feature_names": ["a", "b", "Gripper.pos", "c", "d", "e"],
            "empty_cameras": 1,
            "chunk_size": 10,
            "n_action_steps": 5,
            "normalization_mapping": modes("MEAN_STD", "MEAN_STD"),
        },
    }
    for name, changes in variants.items():
        policy = randomise(shrunken_pi05(PI05Config(**features(), **pi | changes)))
        record(policy, folder / name)
    vlm = policy.model.paligemma_with_expert.paligemma
    bare = transformers.PaliGemmaForConditionalGeneration(vlm.config)
    bare.load_state_dict(vlm.state_dict())
    bare.save_pretrained(folder / "gemma")


if __name__ == "__main__":
    torch.manual_seed(0)
    out = Path(sys.argv[1])
    if len(sys.argv) == 2:
        save_shrunken(out)
    else:
        config = SmolVLAConfig(**features(), vlm_model_name=sys.argv[2], load_vlm_weights=True)
        record(SmolVLAPolicy(config), out, scale=10)
