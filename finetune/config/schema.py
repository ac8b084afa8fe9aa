"""The one schema behind flags, YAML files, Python keywords, `--help` and the reference page."""

import os
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip(" '\"") for name in value.strip("[]() ").split(",") if name.strip()]
    return value


def _precision_name(value: Any) -> Any:
    """llama-cookbook's `mixed_precision` is a boolean."""
    spelled = str(value).lower()
    return {"true": "auto", "false": "no"}.get(spelled, spelled)


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_split_commas), Field(min_length=1)]
MixedPrecision = Annotated[Literal["auto", "bf16", "fp16", "no"], BeforeValidator(_precision_name)]


class Section(BaseModel):
    """Related settings. A subclass's docstring is its heading in the help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _convert_by_declared_type(cls, value: Any, info: ValidationInfo) -> Any:
        declared = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, bool) and declared in (int, float):
            raise ValueError("it should be a number")
        if type(None) in get_args(declared) and value in ("", "~", "null", "none", "None"):
            return None
        return value


class ModelSettings(Section):
    """Model"""

    model_name: Text = Field(description="Hub id or folder of the model to tune")
    tokenizer_name: Text | None = Field(None, description="Hub id or folder of the tokenizer, if not the model's own")
    use_peft: bool = Field(False, description="Train a LoRA adapter instead of all the weights")
    peft_method: Literal["lora"] = Field("lora", description="The kind of adapter")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model")


class DataSettings(Section):
    """Data"""

    dataset: Text = Field(
        "samsum_dataset",
        description="A CSV, JSON or JSONL file with dialogue and summary columns, samsum_dataset or demo_dataset",
    )
    eval_dataset: Text | None = Field(
        None, description="The same, for evaluation. Without it: the source's validation split, else a 5% hold-out"
    )
    context_length: int = Field(4096, ge=2, description="Tokens in a packed row, and in the longest sample")
    batching_strategy: Literal["packing", "padding"] = Field(
        "packing", description="A row is a pack of samples, or one sample"
    )
    packing_style: Literal["whole", "concat"] = Field(
        "whole", description="Keep samples intact, or cut one token stream into rows"
    )
    drop_last: bool = Field(False, description="Drop an incomplete last step, and the last row of a concat stream")


class OptimisationSettings(Section):
    """Optimisation"""

    batch_size_training: int = Field(4, ge=1, description="Rows per process in one batch")
    gradient_accumulation_steps: int = Field(1, ge=1, description="Batches in one optimizer step")
    num_epochs: int = Field(3, ge=1, description="Passes over the training data")
    max_train_step: int = Field(0, ge=0, description="Stop after this many optimizer steps; 0 means no limit")
    lr: float = Field(1e-4, ge=0, description="AdamW's peak learning rate")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay, on every trained weight")
    lr_scheduler: Literal["step", "cosine", "linear", "constant"] = Field(
        "step", description="How the rate falls: by gamma after each epoch, toward zero, or not at all"
    )
    gamma: float = Field(0.85, gt=0, description="The step schedule's factor")
    warmup_steps: int = Field(0, ge=0, description="Optimizer steps over which the rate rises to its peak")
    gradient_clipping: bool = Field(False, description="Clip the gradient's global norm")
    gradient_clipping_threshold: float = Field(1.0, gt=0, description="The norm to clip to")
    seed: int = Field(42, ge=0, lt=2**63, description="Decides data order, hold-out, adapter weights and dropout")


class EvaluationSettings(Section):
    """Evaluation"""

    run_validation: bool = Field(True, description="Evaluate before the first step and after each epoch")
    eval_steps: int = Field(0, ge=0, description="Also evaluate every this many optimizer steps")
    val_batch_size: int = Field(1, ge=1, description="Rows per process in one evaluation batch")
    max_eval_step: int = Field(0, ge=0, description="Evaluate at most this many batches; 0 means no limit")
    generation_samples: int = Field(0, ge=0, description="Evaluation rows to answer before and after training")
    max_new_tokens: int = Field(128, ge=1, description="The longest generated answer")


class OutputSettings(Section):
    """Output"""

    output_dir: Text | None = Field(None, description="The run's folder. Without it: a new folder under runs/")
    overwrite_output_dir: bool = Field(False, description="Replace the run that output_dir holds")
    save_model: bool = Field(True, description="Save the final model or adapter")
    logging_steps: int = Field(10, ge=1, description="Optimizer steps between log lines, when not on a terminal")


class ExecutionSettings(Section):
    """Precision and speed"""

    mixed_precision: MixedPrecision = Field(
        "auto", description="The dtype of computation. auto is bf16 where the hardware has it"
    )
    use_fp16: bool = Field(False, description="The same as --mixed_precision fp16")
    model_dtype: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="The dtype of the model's weights. auto: fp32 if they are trained, else the compute dtype"
    )
    device: Literal["auto", "cuda", "mps", "cpu"] = Field("auto", description="auto takes the first that is present")
    fast_path: bool = Field(True, description="false runs the model's stock forward, one sample at a time")
    micro_batch_tokens: int = Field(
        0, ge=0, description="Tokens that go through the model at once; 0 chooses. Affects memory, not the result"
    )


class AutomaticSettings(Section):
    """llama-cookbook flags that are now automatic"""

    num_workers_dataloader: int = Field(1, ge=0, description="Data is tokenized once, before training")
    use_fast_kernels: bool = Field(False, description="The fast path is on by default")
    one_gpu: bool = Field(False, description="Each process uses one device")


class LoraSettings(Section):
    """LoRA, with --use_peft"""

    r: int = Field(8, ge=1, description="The adapter's rank")
    lora_alpha: int = Field(32, ge=1, description="The adapter's output is scaled by lora_alpha / r")
    lora_dropout: float = Field(0.05, ge=0, lt=1, description="Dropout on the adapter's input")
    target_modules: Names = Field(("q_proj", "v_proj"), description="Layers to adapt, or all-linear")
    bias: Literal["none", "all", "lora_only"] = Field("none", description="Which of the model's biases to train too")
    task_type: Literal["CAUSAL_LM"] = Field("CAUSAL_LM", description="peft's task type")
    inference_mode: bool = Field(False, description="peft's switch to freeze the adapter; it must stay false")


class SamsumSettings(Section):
    """The samsum_dataset recipe"""

    data_path: Text = Field("knkarthick/samsum", description="Hub id, or the folder of a local copy")
    train_split: Text = Field("train", description="The split to train on")
    test_split: Text = Field("validation", description="The split to evaluate on")


SECTIONS: tuple[type[Section], ...] = (
    ModelSettings,
    DataSettings,
    OptimisationSettings,
    EvaluationSettings,
    OutputSettings,
    ExecutionSettings,
    AutomaticSettings,
)
GROUPS: dict[str, type[Section]] = {"lora_config": LoraSettings, "samsum_dataset": SamsumSettings}


class Settings(
    AutomaticSettings,
    ExecutionSettings,
    OutputSettings,
    EvaluationSettings,
    OptimisationSettings,
    DataSettings,
    ModelSettings,
):
    """Everything that a run is told."""

    lora_config: LoraSettings = Field(default_factory=LoraSettings)
    samsum_dataset: SamsumSettings = Field(default_factory=SamsumSettings)

    @property
    def requested_precision(self) -> str:
        return "fp16" if self.use_fp16 else self.mixed_precision

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.use_fp16 and self.mixed_precision in ("bf16", "no"):
            raise ValueError(f"--use_fp16 contradicts --mixed_precision {self.mixed_precision}. Give one of them.")
        if {self.model_dtype, self.requested_precision} == {"bf16", "fp16"}:
            raise ValueError(
                f"{self.model_dtype} weights cannot be computed in {self.requested_precision}. Leave out --model_dtype."
            )
        if self.model_dtype == "fp16" and not self.use_peft:
            raise ValueError(
                "AdamW underflows on fp16 weights. Use --mixed_precision fp16, which keeps them in fp32, or --use_peft."
            )
        if self.use_peft and self.lora_config.inference_mode:
            raise ValueError("--lora_config.inference_mode freezes the adapter, so nothing would train. Leave it out.")
        if self.generation_samples and not self.run_validation:
            raise ValueError(
                "--generation_samples answers evaluation rows, and --run_validation false leaves none. "
                "Set --generation_samples 0, or turn validation on."
            )
        return self
