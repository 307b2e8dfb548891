"""Weight adapters: which tensors of a LeRobot checkpoint make each of a backbone's own."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from dejavla.backbones.pretrained.base import VisionLanguage
from dejavla.backbones.pretrained.pi05 import Pi05
from dejavla.backbones.pretrained.smolvla import SmolVLA
from dejavla.nn.siglip import Tower
from dejavla.nn.trunk import Stream

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """Tensors that are joined along their first axis, and then changed."""

    weight: str | None  # None where they must be in the file, though they cannot affect an action.
    parts: Mapping[str, Shape]
    change: Callable[[Tensor], Tensor] = field(default=lambda joined: joined)


@dataclass(frozen=True, kw_only=True)
class Names:
    """Where a kind of checkpoint keeps its parts."""

    tower: str
    connector: str
    language: str
    head: str
    expert: str
    spellings: dict[str, str]  # Patterns that other files use, and what they stand for.
    spare: str  # A pattern for what a file may also hold, and nothing reads.

    @property
    def words(self) -> str:
        return f"{self.language}.embed_tokens.weight"

    def standard(self, name: str) -> str:
        for pattern, replacement in self.spellings.items():
            name = re.sub(pattern, replacement, name)
        return name


_SMOL, _GEMMA = "model.vlm_with_expert.vlm", "paligemma_with_expert.paligemma"

NAMES = {
    "smolvla": Names(
        tower=f"{_SMOL}.model.vision_model",
        connector=f"{_SMOL}.model.connector.modality_projection.proj",
        language=f"{_SMOL}.model.text_model",
        head=f"{_SMOL}.lm_head.weight",
        expert="model.vlm_with_expert.lm_expert",
        spellings={
            r"_orig_mod\.": "",
            r"^(lm_head|model\.(vision_model|connector|text_model))\.": rf"{_SMOL}.\1.",  # The bare VLM.
        },
        spare=r"(?!)",
    ),
    "pi05": Names(
        tower=f"{_GEMMA}.model.vision_tower",
        connector=f"{_GEMMA}.model.multi_modal_projector.linear",
        language=f"{_GEMMA}.model.language_model",
        head=f"{_GEMMA}.lm_head.weight",
        expert="paligemma_with_expert.gemma_expert.model",
        spellings={
            r"^model\.|_orig_mod\.": "",
            r"vision_tower\.vision_model\.": "vision_tower.",
            r"^action_time_mlp_": "time_mlp_",
            # The bare VLM.
            r"^language_model\.model\.": "language_model.",
            r"^(language_model\.)?lm_head\.": f"{_GEMMA}.lm_head.",
            r"^(vision_tower|multi_modal_projector|language_model)\.": rf"{_GEMMA}.model.\1.",
        },
        spare=r"state_proj\.\w+|paligemma_with_expert\.gemma_expert\.lm_head\.weight",
    ),
}

_DECODER = (
    "input_layernorm",
    "self_attn.o_proj",
    "post_attention_layernorm",
    "mlp.gate_proj mlp.up_proj",
    "mlp.down_proj",
)
_ENCODER = ("layer_norm1", "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")


def language_recipes(backbone: VisionLanguage, names: Names, words: str) -> list[Recipe]:
    """For the vision-language model. `words` names the tensor that holds its embeddings."""
    table = tuple(backbone.words.weight.shape)
    recipes = [
        *_tower(backbone.tower, names.tower),
        *_same(backbone, "connector", names.connector),
        Recipe("words.weight", {words: table}),
        *_stream(backbone.reader, "reader", names.language, _DECODER),
        *_same(backbone, "word_head.norm", f"{names.language}.norm"),
    ]
    if backbone.architecture.own_head:
        recipes.append(Recipe("word_head.scores.weight", {names.head: table}))
    if isinstance(backbone, Pi05):
        norm = re.compile(rf"{re.escape(names.language)}\..*norm\.weight")
        recipes = [
            Recipe(each.weight, each.parts, lambda weight: 1 + weight)
            if all(map(norm.fullmatch, each.parts))
            else each
            for each in recipes
        ]
    return recipes


def action_recipes(backbone: VisionLanguage, names: Names) -> list[Recipe]:
    """For all that a bare vision-language model lacks."""
    recipes = list(_stream(backbone.expert, "expert", names.expert, _DECODER))
    if isinstance(backbone, SmolVLA):
        small = {
            "expert.norm": f"{names.expert}.norm",
            "state": "model.state_proj",
            "action_in": "model.action_in_proj",
            "action_out": "model.action_out_proj",
            "time.0": "model.action_time_mlp_in",
            "time.2": "model.action_time_mlp_out",
        }
    else:
        small = {
            "action_in": "action_in_proj",
            "action_out": "action_out_proj",
            "time.0": "time_mlp_in",
            "time.2": "time_mlp_out",
        }
        layers, width = range(backbone.architecture.layers), backbone.expert.width
        norms = [f"layers.{number}.{norm}" for number in layers for norm in (_DECODER[0], _DECODER[2])]
        dense = {f"{names.expert}.{norm}.dense": 3 * width for norm in [*norms, "norm"]}
        recipes += _linear("modulation.0", dense, width, bias=True)
    return recipes + [recipe for ours, theirs in small.items() for recipe in _same(backbone, ours, theirs)]


def _same(owner: nn.Module, ours: str, theirs: str) -> Iterator[Recipe]:
    for kind, weight in owner.get_submodule(ours).named_parameters():
        yield Recipe(f"{ours}.{kind}", {f"{theirs}.{kind}": tuple(weight.shape)})


def _linear(ours: str | None, rows: dict[str, int], inputs: int, *, bias: bool) -> Iterator[Recipe]:
    yield Recipe(
        ours and f"{ours}.weight", {f"{name}.weight": (count, inputs) for name, count in rows.items()}
    )
    if bias:
        yield Recipe(ours and f"{ours}.bias", {f"{name}.bias": (count,) for name, count in rows.items()})


def _tower(tower: Tower, theirs: str) -> Iterator[Recipe]:
    sizes, patches = tower.sizes, f"{theirs}.embeddings.patch_embedding"
    kernel = {f"{patches}.weight": (sizes.width, 3, sizes.patch, sizes.patch)}
    yield Recipe("tower.patches.weight", kernel, lambda weight: torch.movedim(weight, 1, -1).flatten(1))
    yield Recipe("tower.patches.bias", {f"{patches}.bias": (sizes.width,)})
    owner = nn.ModuleDict({"tower": tower})
    yield from _same(owner, "tower.places", f"{theirs}.embeddings.position_embedding")
    yield from _stream(tower.stream, "tower.stream", f"{theirs}.encoder", _ENCODER)
    yield from _same(owner, "tower.stream.norm", f"{theirs}.post_layernorm")


def _stream(stream: Stream, ours: str, theirs: str, words: Sequence[str]) -> Iterator[Recipe]:
    """`words` are their names for a layer's first norm, mix, second norm, expansions and contraction."""
    geometry, style, width, bias = stream.geometry, stream.style, stream.width, stream.style.biases == "all"
    inner, shared = geometry.heads * geometry.head_size, geometry.key_heads * geometry.head_size
    kinds = {"layer": ("weight", "bias"), "rms": ("weight",)}.get(style.norm, ())
    for number in range(len(stream.layers)):
        layer, own = stream.layer(number * style.stride), f"{ours}.layers.{number}"
        first, mix, second, expand, contract = (
            [f"{theirs}.layers.{number}.{word}" for word in each.split()] for each in words
        )
        key, value, query = (f"{theirs}.layers.{number}.self_attn.{letter}_proj" for letter in "kvq")
        used = {
            part: None if layer.keys_only else f"{own}.{part}"
            for part in ("mix", "before_feed_forward", "expand", "contract")
        }
        linears: list[tuple[str | None, dict[str, int], int]]
        if layer.crosses:
            linears = [
                (f"{own}.read_keys", {key: shared}, shared),
                (f"{own}.read_values", {value: shared}, shared),
                (f"{own}.project", {query: inner}, width),
            ]
        elif layer.keys_only:
            linears = [(f"{own}.project", {key: shared, value: shared}, width), (None, {query: inner}, width)]
        else:
            linears = [(f"{own}.project", {key: shared, value: shared, query: inner}, width)]
        linears += [
            (used["mix"], {mix[0]: width}, inner),
            (used["expand"], dict.fromkeys(expand, stream.hidden), width),
            (used["contract"], {contract[0]: width}, stream.hidden),
        ]
        for linear in linears:
            yield from _linear(*linear, bias=bias)
        for norm, name in ((f"{own}.before_attention", first[0]), (used["before_feed_forward"], second[0])):
            for kind in kinds:
                yield Recipe(norm and f"{norm}.{kind}", {f"{name}.{kind}": (width,)})
