"""LeRobot's checkpoints and bare vision-language models, opened as a run's folder is."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dejavla import files
from dejavla.backbones.pretrained import Architecture, SmolVLA, VisionLanguage
from dejavla.backbones.pretrained.adapters import NAMES, action_recipes, language_recipes
from dejavla.backbones.pretrained.architecture import ARCHITECTURE_FILE, PI05, TOKENIZER_FILE
from dejavla.backbones.scaling import Scaling
from dejavla.errors import UserError, reading
from dejavla.methods import BASELINE
from dejavla.policy.foreign.folders import fetch, read_json
from dejavla.policy.foreign.sizes import Sizes, pi05_sizes, smolvla_sizes
from dejavla.policy.foreign.steps import ACTION, RELATIVE, RENAME, STATE, TOKENIZER, Steps
from dejavla.policy.foreign.weights import Weights
from dejavla.policy.model import Model
from dejavla.policy.run import RunConfig
from dejavla.policy.settings import PolicySettings
from dejavla.schema import ActionDimension, ActionKind, Robot
from dejavla.settings import Count, Positive, Settings

OPTIONS_FILE = "dejavla.json"
LANGUAGE_MODELS = {"smolvlm": "smolvla", "paligemma": "pi05"}  # The backbone for each model type.
_UNSUPPORTED = (
    "use_visual_memory",
    "use_proprioceptive_memory",
    "adapt_to_pi_aloha",
    "use_delta_joint_actions_aloha",
)
_CAMERA_PREFIX = re.compile(r"^observation\.(images\.)?")
_NUMBERED = re.compile(r"camera\d")
_UNBOUNDED = np.float32(1e30)


class Options(Settings):
    """What a checkpoint does not record."""

    statistics: str | dict[str, dict[str, Any]] | None = None
    cameras: tuple[str, ...] = ()
    fps: Positive = 30.0
    action_kinds: ActionKind | tuple[ActionKind, ...] | None = None
    image_pad_value: float = 0.0
    state_in_prompt: bool = True
    pad_state_in_prompt: bool = False
    tower_heads: Count = PI05.tower.heads


class LanguageModel:
    """A vision-language model with no action expert yet."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        self.saved = read_json(path / "config.json")
        self._names = NAMES[kind]
        self._weights = Weights(path, self._names)

    @property
    def settings(self) -> dict[str, Any]:
        """The policy's settings that follow from it."""
        return {"backbone": self.kind, "image_size": self.architecture.tower.resolution}

    @cached_property
    def architecture(self) -> Architecture:
        with reading(self.path / "config.json", ZeroDivisionError):
            sizes, described = self._sizes(), self._tokenizer_config
            sizes["keeps_end"] = described.get("truncation_side") == "left"
            if described.get("add_bos_token"):
                first = described["bos_token"]
                sizes["first_token"] = self._token(first if isinstance(first, str) else first["content"])
            return Architecture.parse(sizes)

    @cached_property
    def backbone_files(self) -> Path:
        self._scratch = TemporaryDirectory()  # It lasts as long as this object.
        folder = Path(self._scratch.name)
        files.write_json(folder / ARCHITECTURE_FILE, self.architecture.model_dump(mode="json"))
        with reading(self._tokenizer / TOKENIZER_FILE) as path:
            read_json(path)
            shutil.copyfile(path, folder / TOKENIZER_FILE)
        return folder

    def load_weights(self, model: Model) -> None:
        """Fill what it has of the model's backbone."""
        backbone, names = model.backbone, self._names
        assert isinstance(backbone, VisionLanguage)
        shares_head = not self.architecture.own_head
        words = names.head if shares_head and names.words not in self._weights.shapes else names.words
        recipes, spare = language_recipes(backbone, names, words), [names.spare]
        spare += [re.escape(names.head)] if shares_head else []
        if isinstance(self, Checkpoint):
            recipes += action_recipes(backbone, names)
        else:
            spare.append(rf"{re.escape(names.language)}\.layers\..*")  # Those after the ones that are kept.
        self._weights.load(backbone, recipes, "|".join(spare))

    def _sizes(self) -> Sizes:
        if self.kind == "smolvla":
            return smolvla_sizes({}, self.saved)
        vision = self.saved["vision_config"]
        config = {"image_resolution": [vision.get("image_size", 224)]}
        return pi05_sizes(config, self._weights, vision.get("num_attention_heads", PI05.tower.heads))

    @cached_property
    def _tokenizer(self) -> Path:
        return self.path

    @property
    def _tokenizer_config(self) -> dict[str, Any]:
        path = self._tokenizer / "tokenizer_config.json"
        return read_json(path) if path.exists() else {}

    def _token(self, text: str) -> int:
        added = read_json(self._tokenizer / TOKENIZER_FILE)["added_tokens"]
        return {token["content"]: token["id"] for token in added}[text]


class Checkpoint(LanguageModel):
    def __init__(self, path: Path, kind: str, options: Mapping[str, Any] | None = None) -> None:
        if kind not in NAMES:
            raise UserError(f"{path} holds LeRobot's {kind!r} policy. dejavla runs {' and '.join(NAMES)}.")
        super().__init__(path, kind)
        with reading(path / "config.json"):
            asked = [name for name in _UNSUPPORTED if self.saved.get(name)]
            asked += ["rtc_config"] if (self.saved.get("rtc_config") or {}).get("enabled") else []
        if asked:
            raise UserError(f"{path} sets {asked[0]}, which is not supported. Run it with LeRobot.")
        beside = read_json(path / OPTIONS_FILE) if (path / OPTIONS_FILE).exists() else {}
        options = beside | dict(options or {})
        if unknown := sorted(options.keys() - Options.model_fields.keys()):
            raise UserError(
                f"There is no option {unknown[0]!r}. Choose from {', '.join(Options.model_fields)}."
            )
        self.options = Options.parse(options)
        with reading(path / "policy_preprocessor.json"):
            self.steps = Steps(path, kind)

    @property
    def settings(self) -> dict[str, Any]:
        saved = self.saved
        prompt = self.options.model_dump(
            include={"state_in_prompt", "pad_state_in_prompt"}, exclude_defaults=True
        )
        return super().settings | {
            "chunk": saved.get("chunk_size", 50),
            "execute": saved.get("n_action_steps", 50),
            "flow_steps": saved.get("num_steps", saved.get("num_inference_steps", 10)),
            self.kind: prompt,
        }

    @cached_property
    def cameras(self) -> dict[str, int]:
        """The height of each camera's pictures, in order, under the names that its user's data has."""
        with reading(self.path / "config.json"):
            renamed = {new: old for old, new in self.steps.config(RENAME).get("rename_map", {}).items()}
            declared = {
                _CAMERA_PREFIX.sub("", renamed.get(key, key)): sorted(feature["shape"])[1]
                for key, feature in self.saved["input_features"].items()
                if feature["type"] == "VISUAL" and ".empty_camera_" not in key
            }
        # Fine-tuning smolvla_base renames cameras to its numbered ones, and leaves the rest declared.
        spare = {name for name in declared if renamed and _NUMBERED.fullmatch(name)}
        spare -= {_CAMERA_PREFIX.sub("", name) for name in renamed.values()}
        chosen = set(self.options.cameras or declared.keys() - spare)
        if not chosen <= declared.keys():
            raise UserError(f"The option cameras names {sorted(chosen)}. Choose from {list(declared)}.")
        return {name: height for name, height in declared.items() if name in chosen}

    @cached_property
    def config(self) -> RunConfig:
        scaling = self.scaling()
        names = (
            self.steps.config(RELATIVE).get("action_names") or self.saved.get("action_feature_names") or ()
        )
        names = [*names, *(f"action {n}" for n in range(len(names), len(scaling.anchors)))]
        told, width = self.options.action_kinds, len(scaling.anchors)
        kinds = told if isinstance(told, tuple) else (told,) * width
        if len(kinds) != width:
            raise UserError(f"The option action_kinds holds {len(kinds)} kinds. Give one, or all {width}.")
        if not self.cameras:
            raise UserError(f"{self.path} names no camera in its input_features. Restore its config.json.")
        robot = Robot(
            cameras=tuple(self.cameras),
            state_names=tuple(f"state {number}" for number in range(len(scaling.state.centre))),
            actions=tuple(
                ActionDimension(name, kind) if anchor < 0 else ActionDimension(name, "absolute", anchor)
                for name, kind, anchor in zip(names, kinds, scaling.anchors.tolist(), strict=False)
            ),
            fps=self.options.fps,
        )
        return RunConfig(
            policy=PolicySettings.parse(self.settings | {"method": BASELINE}),
            training={},
            robot=robot,
            recorded_size=next(iter(self.cameras.values())),
            instructions=(),
            data=(),
            trained=(),
            held_out=(),
        )

    def scaling(self, chunk: int | None = None) -> Scaling:
        with reading(self.path / "config.json"):
            states = self.saved["input_features"][STATE]["shape"][0]
            width = self.saved["output_features"][ACTION]["shape"][0]
            # A fine-tuned checkpoint may still declare the state of its base, so the statistics decide.
            state, action = (
                self.steps.scale(*pair, self.options.statistics)
                for pair in ((STATE, states), (ACTION, width))
            )
        anchors = np.array([-1 if anchor is None else anchor for anchor in self.steps.anchors(width)])
        if len(action.centre) != width or anchors.max() >= len(state.centre):
            raise UserError(
                f"{self.path} has {width} actions, but statistics for {len(action.centre)} of action and "
                f"{len(state.centre)} of {STATE}. Restore its files from one checkpoint."
            )
        steps = (chunk or self.settings["chunk"], 1)
        each = replace(action, centre=np.tile(action.centre, steps), spread=np.tile(action.spread, steps))
        return Scaling(
            state, action, each, each, anchors, np.full(width, -_UNBOUNDED), np.full(width, _UNBOUNDED)
        )

    def _sizes(self) -> Sizes:
        if self.kind == "pi05":
            sizes = pi05_sizes(self.saved, self._weights, self.options.tower_heads)
        else:
            base, model = self.saved.get("vlm_model_name", SmolVLA.default_origin), None
            if base != SmolVLA.default_origin:
                model = read_json(fetch(base, ["config.json"]) / "config.json")
            sizes = smolvla_sizes(self.saved, model)
            if self.saved.get("add_image_special_tokens"):
                sizes["markers"] = self._token("<fake_token_around_image>"), self._token("<global-img>")
        config = self.steps.config(TOKENIZER)
        return sizes | {"longest_prompt": config["max_length"] if config.get("truncation", True) else 8192}

    @cached_property
    def _tokenizer(self) -> Path:
        return fetch(self.steps.tokenizer(), [TOKENIZER_FILE, "tokenizer_config.json"])
