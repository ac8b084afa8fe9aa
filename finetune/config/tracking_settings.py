"""The part of the schema that says what is measured, and where the figures go."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from finetune.config.section import Section, Text, split_commas


class TrackingSettings(Section):
    """Tracking and measuring"""

    use_wandb: bool = Field(False, description="Log to Weights & Biases")
    use_tensorboard: bool = Field(False, description="Write TensorBoard events to tensorboard/ in the run's folder")
    flop_counter: bool = Field(False, description="Report TFLOP/s for each process")
    flop_counter_start: int = Field(3, ge=0, description="Optimizer steps that pass before that is measured")
    use_profiler: bool = Field(False, description="Write a torch profiler trace of three steps, for each process")
    profiler_dir: Text | None = Field(None, description="Where traces go. Without it: profile/ in the run's folder")


class WandbSettings(Section):
    """Weights & Biases, with --use_wandb"""

    project: Text | None = Field(None, description="The project. Without it: wandb's own choice")
    entity: Text | None = Field(None, description="The user or team")
    job_type: Text | None = Field(None, description="The kind of run")
    tags: Annotated[tuple[Text, ...], BeforeValidator(split_commas)] | None = Field(
        None, description="Labels, joined by commas"
    )
    group: Text | None = Field(None, description="The group of runs that this one belongs to")
    notes: Text | None = Field(None, description="A description")
    mode: Literal["auto", "online", "offline", "disabled"] = Field(
        "auto", description="offline writes to wandb/ in the run's folder only. auto is wandb's own setting"
    )
