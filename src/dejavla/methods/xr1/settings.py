"""XR-1's switches and sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dejavla.settings import Count, Fraction, Settings, Weight

STRIDES = (2, 2, 1)  # Of the motion encoder. A chunk gets one code for every four actions.


class XR1Settings(Settings):
    uvmc: bool = True
    """Learn and use the unified vision-motion codes. Without them, only the action loss is left."""
    branches: Literal["both", "motion", "vision"] = "both"
    """Which branches of the tokenizer exist."""
    shared_codebook: bool = True
    """One codebook for both branches, or one for each."""
    align: Literal["channels", "posterior"] = "channels"
    """What the alignment compares: softmaxes over a code's channels, or over the codebook's rows."""
    align_weight: Weight = 2.0
    """Weight of the alignment, which is a mean over the codes."""
    redundancy_weight: Weight = 4.0
    """Weight of the loss that keeps a code's channels from repeating each other. The paper has none."""
    action_free_video: Literal["both", "tokenizer", "none"] = "both"
    """Which stages draw from video. In the paper, only the tokenizer's."""
    stage1_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the episodes and videos that the tokenizer learns from."""
    stage2_data: Literal["all", "target"] = "all"
    """Pretrain on all demonstrations, or only on those of --target."""
    code_loss_weight: Weight = 1.0
    """Weight of the loss on the predicted codes."""
    warm_start: bool = True
    """Start the action expert from the motion decoder."""
    queries_see_state: bool = True
    """Without it, the queries read a second pass over the observation, with a blank state."""
    stage3_queries: Literal["keep", "drop"] = "keep"
    """Whether post-training, and so the finished policy, keeps the query tokens."""
    stage3_code_loss: bool = False
    """Keep the loss on the codes in post-training."""

    codebook_size: Annotated[int, Field(ge=2, le=16_384)] = 128
    """Rows of a codebook. The paper has 256."""
    code_dim: Count = 64
    """Width of a code. The paper has 256."""
    width: Annotated[int, Field(ge=8, multiple_of=8)] = 96
    """Width of the tokenizer's transformers, and of the queries' stream."""
    layers: Count = 2
    """Layers of each of the tokenizer's encoders, and of its picture decoder."""
    channels: Count = 24
    """Channels of the first convolution, where the backbone has no pretrained picture encoder."""
    pixel_size: Annotated[int, Field(ge=8, multiple_of=8)] = 48
    """Side of the predicted pictures."""
    shift: Annotated[float, Field(ge=0, lt=0.5)] = 0.03
    """The tokenizer trains on pairs of pictures that are moved alike, by up to this share of their side."""
    tokenizer_batch: Annotated[int, Field(ge=4)] = 64
    """Pairs of pictures in each of the tokenizer's updates."""
    tokenizer_share: Fraction = 0.2
    """Share of the run that trains the tokenizer. With 0, the one in --from is used as it is."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stage3_code_loss and self.stage3_queries == "drop":
            raise ValueError("--xr1.stage3-code-loss needs the queries: leave --xr1.stage3-queries out.")
        if self.align == "posterior" and not self.shared_codebook:
            raise ValueError("--xr1.align posterior compares rows of one codebook, so it must be shared.")
        return self


def codes_in(chunk: int) -> int:
    """How many codes stand for a chunk, in each branch."""
    for stride in STRIDES:
        chunk = -(-chunk // stride)
    return chunk
