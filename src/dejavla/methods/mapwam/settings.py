"""MaP-WAM's switches and sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dejavla.methods.frames import FrameSettings
from dejavla.settings import Count, Fraction, Weight


class MaPWAMSettings(FrameSettings):
    progress: Literal["continuous", "done_classifier"] = "continuous"
    """What the executor predicts beside its actions: how far the segment has come, or whether it is over."""
    progress_condition: bool = True
    """Tell the executor how far the segment has come."""
    calibration: Literal["latent", "learned", "none"] = "latent"
    """How the present frame is matched to the plan, in order to correct the progress."""
    visual_plan: bool = True
    """Plan in pictures too. Without it, the executor gets the step's words alone."""
    visual_memory: bool = True
    """Let the visual planner read memory. Without it, it sees the present frame alone."""
    keyframes: Literal["all", "last"] = "all"
    """The frames of each record that the language planner reads. The paper's reads the last."""
    context: Literal["plan", "full_history"] = "plan"
    """full_history also shows the executor every frame so far, without bound. It is for comparing latency."""
    kv_cache: bool = True
    """Keep the keys and values of memory and plan between calls. The actions are the same without."""
    segments: Literal["auto", "labelled", "discovered", "fixed"] = "auto"
    """Where segments come from. auto reads an episode's labels if it has any, and discovers them if not."""
    plan_source: Literal["oracle", "generated"] = "oracle"
    """The plans that the executor is trained on. A running policy always generates its own."""
    label_source: Literal["oracle", "predicted"] = "oracle"
    """The labels that the executor is trained on. A running policy always predicts its own."""

    threshold: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    """A segment ends when the predicted progress of its latest actions exceeds this."""
    gate_window: Count = 4
    """How many of the latest actions that takes in."""
    retries: Annotated[int, Field(ge=0)] = 1
    """How often a segment that runs out of time begins again, before it is filed as it is."""
    linger: Annotated[int, Field(ge=0)] = 16
    """Steps for which the last plan is still followed after done, or twice what the gate cuts off if more."""
    stride: Count = 4
    """Steps between the frames from which records are cut."""
    capacity: Annotated[int, Field(ge=2)] = 32
    """Most records kept. When they are exceeded, the older half is dropped; the first frame always stays."""
    plan_steps: Count = 2
    """Euler steps from noise to a visual plan."""

    video_loss_weight: Weight = 1.0
    """Weight of the executor's loss on future frames."""
    progress_jitter: Fraction = 0.15
    """Largest error added to the progress that the executor is told in training."""
    plan_noise: Fraction = 0.25
    """Largest error added to the executor's plans in training, as a share of their variation."""
    label_dropout: Annotated[float, Field(ge=0, le=0.5)] = 0.3
    """Share of the executor's samples without their label."""
    plan_dropout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Share of the executor's samples without their plan. None lacks both."""

    veil: Fraction = 0.5
    """Share of the planners' episodes without whole frames, from which they would learn them by heart."""

    shortest: Annotated[int, Field(ge=2)] = 8
    """Fewest beats of a discovered segment; an episode's last may have half as many. A beat is the steps in
    a tenth of a second, but at most a hundredth of the usual episode, and at least one step."""
    longest: Count = 100
    """Most beats of a discovered segment."""
    fixed_length: Count = 40
    """Beats of each segment when they are fixed."""
    skills: Count = 48
    """Most kinds into which unlabelled segments are sorted."""

    planner_width: Annotated[int, Field(ge=8, multiple_of=8)] = 128
    """Width of each planner."""
    planner_layers: Count = 3
    """Layers of each planner."""
    planner_batch: Count = 12
    """Episodes in each update of the planners."""
    planners_share: Annotated[float, Field(gt=0, lt=1)] = 0.22
    """Share of the run that trains the planners."""
    writer: str = "auto"
    """A SmolVLM, by hub id or folder, to tune as the language planner, or none. auto takes SmolVLM2-500M on
    a pretrained backbone, if the data has labels."""
    writer_rank: Count = 32
    """Rank of its LoRA adapters."""
    writer_batch: Count = 4
    """Episodes in each of its updates."""
    writer_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Share of the run that tunes it."""
    plan_width: Count = 96
    """Width of the executor's streams for the plan and the future frames."""
    progress_width: Count = 64
    """Width of the executor's stream for progress."""

    @property
    def is_told_progress(self) -> bool:
        return self.progress == "continuous" and self.progress_condition

    @property
    def calibrates(self) -> bool:
        return self.is_told_progress and self.visual_plan and self.calibration != "none"

    @model_validator(mode="after")
    def _lengths_can_tile(self) -> Self:
        if self.longest < 2 * self.shortest:
            raise ValueError(f"--mapwam.longest is {self.longest}; make it at least twice --mapwam.shortest.")
        return self
