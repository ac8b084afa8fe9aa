"""The one schema behind flags, YAML files, Python keywords, `--help` and the reference page."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, ValidationInfo, model_validator

from finetune.config.answer_settings import RewardSettings, SamplingSettings
from finetune.config.data_settings import (
    RECIPE_GROUPS,
    BatchingSettings,
    DataSettings,
    FormatSettings,
    RecipeSettings,
    RowStyle,
)
from finetune.config.model_settings import MODEL_GROUPS, ModelGroups, ModelSettings
from finetune.config.section import Section
from finetune.config.training_settings import (
    AutomaticSettings,
    CheckpointSettings,
    DistributedSettings,
    EvaluationSettings,
    ExecutionSettings,
    FsdpSettings,
    HubSettings,
    OptimisationSettings,
    OutputSettings,
    TrackingSettings,
    WandbSettings,
)

SECTIONS: tuple[type[Section], ...] = (
    ModelSettings,
    DataSettings,
    FormatSettings,
    BatchingSettings,
    OptimisationSettings,
    RewardSettings,
    SamplingSettings,
    EvaluationSettings,
    OutputSettings,
    CheckpointSettings,
    HubSettings,
    TrackingSettings,
    DistributedSettings,
    ExecutionSettings,
    AutomaticSettings,
)
GROUPS: dict[str, type[Section]] = {
    **MODEL_GROUPS,
    "fsdp_config": FsdpSettings,
    "wandb_config": WandbSettings,
    **RECIPE_GROUPS,
}

_ANSWERS_TO_SHOW, _ANSWERS_TO_SCORE, _LABELS_TO_SCORE = 8, 200, 1000


# Each part of the code is handed the narrowest of these that has what it needs.
class ParallelSettings(DistributedSettings):
    fsdp_config: FsdpSettings = Field(default_factory=FsdpSettings)

    @property
    def shards_model(self) -> bool:
        return self.enable_fsdp or self.tensor_parallel * self.pipeline_parallel > 1


class LoadingSettings(BatchingSettings, FormatSettings, ParallelSettings, ModelGroups):
    """Which model, tokenizer and adapter to load, and in which layout."""


class ComputeSettings(ExecutionSettings, ParallelSettings, ModelGroups):
    """In which dtypes the model computes, and in how much memory."""

    @property
    def requested_precision(self) -> str:
        return "fp16" if self.use_fp16 else self.mixed_precision

    @property
    def weights_dtype(self) -> str:
        return "bf16" if self.fsdp_config.pure_bf16 else self.model_dtype

    @property
    def recomputation(self) -> str:
        """What --activation_checkpointing is, after the flags that also decide it."""
        if self.activation_checkpointing != "auto":
            return self.activation_checkpointing
        if "true" in (self.offload_activations, self.sequence_tiling):
            return "true"
        if self.enable_fsdp and "fsdp_activation_checkpointing" in self.fsdp_config.model_fields_set:
            return "true" if self.fsdp_config.fsdp_activation_checkpointing else "false"
        return "auto"


class SampleSettings(
    EvaluationSettings, OptimisationSettings, BatchingSettings, FormatSettings, DataSettings, RecipeSettings
):
    """Which rows become which samples. The seed and `run_validation` decide what is held out."""

    @property
    def row_style(self) -> RowStyle:
        """A rollout's length is not known in advance, so prompts are never packed."""
        return "padding" if self.reads_prompts else super().row_style

    @property
    def longest_row(self) -> int:
        """In tokens. A prompt leaves room for its completion."""
        return self.context_length - (self.max_new_tokens if self.reads_prompts else 0)

    def answered_samples(self, of: int, has_labels: bool) -> int:
        """The loss of another objective says little of the answers, so some are shown unasked."""
        if "generation_samples" in self.model_fields_set:
            return of if self.generation_samples == "all" else min(self.generation_samples, of)
        if has_labels or self.metric or self.best_metric:
            return min(_LABELS_TO_SCORE if has_labels else _ANSWERS_TO_SCORE, of)
        return 0 if self.objective == "sft" else min(_ANSWERS_TO_SHOW, of)


class Settings(
    AutomaticSettings,
    TrackingSettings,
    HubSettings,
    CheckpointSettings,
    OutputSettings,
    RewardSettings,
    SamplingSettings,
    SampleSettings,
    ComputeSettings,
    LoadingSettings,
):
    """Everything that a run is told."""

    wandb_config: WandbSettings = Field(default_factory=WandbSettings)

    @property
    def python_objects(self) -> dict[str, Any]:
        """The settings that hold rows or functions, of which a dump has only the names."""
        held = {"dataset": self.sources, "eval_dataset": self.eval_sources, "reward": self.reward or ()}
        held |= {"metric": self.metric or (), "formatting_func": (self.formatting_func or "",)}
        return {name: getattr(self, name) for name in held if not all(isinstance(each, str) for each in held[name])}

    @model_validator(mode="after")
    def _refuse_contradictions(self, info: ValidationInfo) -> Self:
        trains = not info.context or info.context["trains"]
        if self.use_fp16 and self.mixed_precision in ("bf16", "no"):
            raise ValueError(f"--use_fp16 contradicts --mixed_precision {self.mixed_precision}. Give one of them.")
        if self.model_dtype not in ("auto", self.weights_dtype):
            raise ValueError(f"--pure_bf16 contradicts --model_dtype {self.model_dtype}. Give one of them.")
        if {self.weights_dtype, self.requested_precision} == {"bf16", "fp16"}:
            raise ValueError(
                f"{self.weights_dtype} weights cannot be computed in {self.requested_precision}. "
                "Leave out --model_dtype and --pure_bf16."
            )
        if trains and self.model_dtype == "fp16" and not self.use_peft:
            raise ValueError(
                "AdamW underflows on fp16 weights. Use --mixed_precision fp16, which keeps them in fp32, or --use_peft."
            )
        for contradiction in (*self._model_contradictions(trains), *self._objective_contradictions(trains)):
            raise ValueError(contradiction)
        if self.offload_activations == "true" and self.activation_checkpointing == "false":
            raise ValueError(
                "--offload_activations moves the inputs of recomputed layers, and --activation_checkpointing false "
                "leaves none. Give one of them."
            )
        for contradiction in self._long_row_contradictions():
            raise ValueError(contradiction)
        if self.offload_embeddings == "true" and self.shards_model:
            raise ValueError(
                "--offload_embeddings needs a whole model in each process. Leave it out; "
                "with FSDP, --fsdp_config.fsdp_cpu_offload keeps all weights in host memory."
            )
        if self.generation_samples and not self.run_validation:
            raise ValueError(
                "--generation_samples answers evaluation rows, and --run_validation false leaves none. "
                "Set --generation_samples 0, or turn validation on."
            )
        if (self.early_stopping_patience or self.final_model == "best") and not self.run_validation:
            flag = "--early_stopping_patience" if self.early_stopping_patience else "--final_model best"
            raise ValueError(f"{flag} goes by the evaluation loss. Leave it out, or turn --run_validation on.")
        answers_none = "generation_samples" in self.model_fields_set and not self.generation_samples
        if trains and (self.metric or self.best_metric) and (answers_none or not self.run_validation):
            raise ValueError(
                f"--{'metric' if self.metric else 'best_metric'} scores answers to evaluation rows, and "
                f"{'--generation_samples 0' if answers_none else '--run_validation false'} leaves none. Drop one."
            )
        if self.push_to_hub and not self.save_model:
            raise ValueError("--push_to_hub uploads the saved model. Leave out --save_model false.")
        if self.long_rows != "shorten" and self.row_style == "concat":
            raise ValueError("--packing_style concat has no rows that are too long. Leave out --long_rows.")
        if self.resume_from_checkpoint == "auto" and not self.run_folder:
            raise ValueError("--resume_from_checkpoint auto looks in --output_dir. Give that too.")
        if self.fsdp_config.dcp_path and not self.enable_fsdp:
            raise ValueError(
                "--fsdp_config.dcp_path is read in shards. Add --enable_fsdp, which works in one process too."
            )
        if self.fsdp_config.hsdp and self.fsdp_config.sharding_strategy == "NO_SHARD":
            raise ValueError("--fsdp_config.hsdp contradicts the strategy NO_SHARD. Give one of them.")
        return self

    def _long_row_contradictions(self) -> Iterator[str]:
        if self.sequence_tiling == "true" and self.activation_checkpointing == "false":
            yield "--sequence_tiling recomputes every layer. Leave out --activation_checkpointing false."
        if self.context_parallel > 1 and self.pipeline_parallel > 1:
            yield "--context_parallel does not run with --pipeline_parallel. Shard the layers with --enable_fsdp."
        if not self.fast_path and (self.context_parallel > 1 or self.sequence_tiling == "true"):
            flag = "--context_parallel" if self.context_parallel > 1 else "--sequence_tiling"
            yield f"{flag} is a part of the fast path. Leave out --fast_path false."

    def _model_contradictions(self, trains: bool) -> Iterator[str]:
        if self.use_peft and self.lora_config.inference_mode:
            yield "--lora_config.inference_mode freezes the adapter, so nothing would train. Leave it out."
        if self.from_peft_checkpoint and not self.use_peft:
            yield "--from_peft_checkpoint goes on training an adapter. Add --use_peft."
        if trains and self.quantization and not self.use_peft:
            yield "--quantization freezes the weights, so only an adapter can train. Add --use_peft."
        if self.quantization and self.tensor_parallel > 1:
            yield "--tensor_parallel cannot split quantised weights. Use --quantization 4bit with --enable_fsdp."
        if self.quantization == "8bit" and self.enable_fsdp:
            yield "--quantization 8bit does not run with --enable_fsdp. Use --quantization 4bit."
        others = {self.requested_precision, self.weights_dtype} & {"bf16", "fp16"}
        if self.quantised_compute != "auto" and (other := others - {self.quantised_compute}):
            yield (
                f"--quantization_config.compute_dtype {self.quantised_compute} contradicts the {min(other)} that "
                "--mixed_precision or --model_dtype asks for. Give one of them."
            )
        if self.freeze_layers and self.freeze_LLM_only:
            yield "--freeze_LLM_only already decides which layers train. Leave out --freeze_layers."
        for flag in ("freeze_layers", "freeze_LLM_only"):
            if self.use_peft and getattr(self, flag):
                yield f"--{flag} chooses among the model's own weights, which --use_peft freezes. Give one of them."
        if self.freeze_LLM_only and self.add_tokens:
            yield "--freeze_LLM_only freezes the rows of --add_tokens. Use --use_peft in its place."

    def _objective_contradictions(self, trains: bool) -> Iterator[str]:
        objective = f"--objective {self.objective}"
        if self.reads_preferences and self.row_style == "concat":
            yield f"{objective} scores whole answers, which --packing_style concat would cut. Leave that out."
        if self.reads_preferences and self.text_column:
            yield f"{objective} needs answers, and --text_column has none. Leave that out."
        if self.reads_preferences and self.beta == 0:
            yield f"With --beta 0, {objective} would learn nothing. Give a positive one, such as 0.1."
        if trains and self.objective == "distill" and not self.teacher_model:
            yield f"{objective} learns from another model. Give that as --teacher_model."
        if not self.reads_prompts:
            return
        if self.text_column:
            yield f"{objective} needs prompts. Name their column with --prompt_column, in place of --text_column."
        if trains and self.longest_row < 1:
            yield f"--max_new_tokens {self.max_new_tokens} leaves no room for a prompt. Raise --context_length."
        if trains and not self.reward:
            yield f"{objective} learns from a reward. Give one, as in --reward number or --reward path.py:function."
        if trains and (self.temperature == 0 or self.top_k == 1):
            flag = "--top_k 1" if self.top_k == 1 else "--temperature 0"
            yield f"With {flag}, a prompt's completions are all the same, and {objective} compares them. Leave it out."
        if trains and self.context_parallel > 1:
            yield f"{objective} writes its own text, which --context_parallel cannot split. Leave that out."
        if trains and self.tensor_parallel * self.pipeline_parallel > 1:
            flag = "--tensor_parallel" if self.tensor_parallel > 1 else "--pipeline_parallel"
            yield f"{objective} does not run with {flag}. Leave that out, and shard with --enable_fsdp."
