"""UniMPA's switches and sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dejavla.settings import Count, Fraction, Positive, Settings, Weight


class UniMPASettings(Settings):
    predict: Literal["both", "latent", "pixel"] = "both"
    """What the World Expert learns to predict about the future."""
    gate: Literal["latent_or_action", "always", "random", "action", "latent"] = "latent_or_action"
    """Which samples get the pixel loss. random keeps the default's rate."""
    memory: Literal["both", "none", "no_visual_bank", "no_action_bank"] = "both"
    """Which banks exist. Without the action bank there is no prior."""
    temporal: Literal["mamba", "none", "window"] = "mamba"
    """How much of an episode a bank entry sees: all so far, one step, or the last `span` steps."""
    bank_target: Literal["future", "current"] = "future"
    """What bank entries learn to reconstruct."""
    prior: Literal["shift", "copy", "no_proposer", "condition", "history_only"] = "shift"
    """How the retrieved experience reaches the actions."""
    retrieval: Literal["nearest", "random"] = "nearest"
    """random is a control: any moment of the same task."""
    prior_input: bool = True
    """Also give the prior to the action expert as an input. The paper only shifts the source."""

    prior_scale: Weight = 0.5
    """The source's shift, as a multiple of the prior."""
    prior_loss: Weight = 1.0
    """Weight of the loss that makes the prior resemble the actions. The paper has none."""
    prior_detach: bool = True
    """Keep the action loss from training the prior. The paper does not."""
    prior_dropout: Fraction = 0.5
    """Share of samples trained without a prior, so that the policy does not just continue its own motion."""
    history_noise: Weight = 0.05
    """Noise on the past actions in training, in their standard deviations."""
    latent_weight: Weight = 0.01
    """Weight of the loss on future features."""
    pixel_weight: Weight = 0.1
    """Weight of the loss on future pixels."""
    retrieval_weight: Weight = 1.0
    """Weight of reconstruction from retrieved entries, while the banks train."""
    pair_weight: Weight = 0.5
    """Weight of the alignment of visual and action entries, while the banks train."""
    temperature: Positive = 0.1
    """Of the softmax over a retrieved episode, and of the alignment loss."""
    gate_quantile: Fraction = 0.9
    """An indicator fires above this quantile of its values in the training data."""
    rotation_dims: tuple[int, ...] | None = None
    """The actions that turn the tool, counted from 0. By default their names tell."""

    target_encoder: str | None = None
    """Hub id or folder of the encoder whose features are predicted, or `own` to train a small one first.
    By default V-JEPA 2 on smolvla and pi05, and `own` on the others."""
    queries: Literal[1, 2, 4, 8, 16] = 4
    """Transition tokens. The paper has 16."""
    world_width: Count = 96
    """Width of the World Expert."""
    feature_channels: Count = 16
    """Channels of the 4 x 4 frame features that are predicted."""
    pixel_size: Annotated[int, Field(ge=8, multiple_of=8)] = 48
    """Side of the predicted pictures."""
    memory_width: Annotated[int, Field(ge=8, multiple_of=8)] = 64
    """Width of the Mamba encoders, and of keys and values."""
    span: Count = 32
    """Steps of the other stream that an entry attends to."""
    bank_size: Count = 100_000
    """Most entries in a bank. Whole episodes are kept, evenly over the tasks."""
    frames_share: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """Share of the run that trains the frame encoder."""
    banks_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """Share of the run that trains the banks."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prior != "shift" and not self.has_action_bank:
            raise ValueError(
                f"--unimpa.prior {self.prior} needs the action bank, which --unimpa.memory leaves out."
            )
        if self.prior == "no_proposer" and self.bank_target == "current":
            raise ValueError(
                "--unimpa.prior no_proposer decodes the coming chunk: keep --unimpa.bank-target future."
            )
        if self.prior_loss == 0 and self.prior_detach:
            raise ValueError(
                "With --unimpa.prior-loss 0 nothing trains the prior. Add --unimpa.no-prior-detach."
            )
        if self.predict == "latent" and self.gate != "latent_or_action":
            raise ValueError("--unimpa.predict latent draws no pixels to gate. Leave --unimpa.gate out.")
        return self

    @property
    def has_action_bank(self) -> bool:
        return self.memory in ("both", "no_visual_bank")

    @property
    def has_visual_bank(self) -> bool:
        """It only feeds the pixel head."""
        return self.memory in ("both", "no_action_bank") and self.predict != "latent"
