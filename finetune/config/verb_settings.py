"""The flags that only one command has."""

from typing import Literal, Self

from pydantic import Field, model_validator

from finetune.config.section import JsonObject, Names, Section, Text
from finetune.config.training_settings import HubSettings, MixedPrecision

_CHECKPOINT = "A run's folder, one of its checkpoints, or any model's folder or Hub id"


_DTYPES = {
    "hf": ("fp32", "bf16", "fp16"),
    "adapter": ("fp32", "bf16", "fp16"),
    "gguf": ("f16", "fp16", "q8_0", "q4_0"),
}


class PlanSettings(Section):
    """finetune plan, beside the flags of train"""

    show: int = Field(0, ge=0, description="Show this many rows, with the tokens that carry loss marked")
    world_size: int = Field(0, ge=0, description="The number of processes to plan for; 0 is the fewest that work")
    as_json: bool = Field(False, alias="json", description="Print one JSON object")


class EvaluateSettings(Section):
    """finetune evaluate, beside the flags of train, which override the run's"""

    checkpoint: Text = Field(description=_CHECKPOINT)
    compare: bool = Field(True, description="Also score the model that the run started from")
    as_json: bool = Field(False, alias="json", description="Print one JSON object")


class GenerateSettings(Section):
    """finetune generate, beside the flags of train, which override the run's"""

    verbatim = ("prompt", "system")

    checkpoint: Text = Field(description=_CHECKPOINT)
    prompt: Text | None = Field(None, description="What to answer. Without it: each row of --dataset, or a chat")
    output: Text | None = Field(
        None, description="A new .csv or .jsonl file for the rows of --dataset with their answers"
    )
    system: Text | None = Field(None, description="A system prompt, for all that have none")
    images: Names | None = Field(None, description="Image files that go with --prompt, or with a chat's first message")


class SweepSettings(Section):
    """finetune sweep, beside the flags of train"""

    grid: JsonObject = Field(description='The values to try of each setting, as in {"lr": [1e-4, 1e-3], "r": [8, 32]}')
    prune: bool = Field(True, description="Stop the worse trials early. false trains all of them to the end")


class ServeSettings(Section):
    """finetune serve"""

    checkpoint: Text = Field(description="A run's folder, one of its checkpoints, or an export")
    port: int = Field(8000, ge=1, le=65535, description="The port on 127.0.0.1")
    device: Literal["auto", "cuda", "mps", "cpu"] = Field("auto", description="auto takes the first that is present")
    model_name: Text | None = Field(None, description="Hub id or folder of the run's base model, if it has moved")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model")


class ReportSettings(Section):
    """finetune report DIR [DIR ...]"""

    output: Text | None = Field(None, description="The file to write. Without it: report.html, in the one run's folder")


class CheckSettings(Section):
    """finetune check"""

    device: Literal["auto", "cuda", "mps", "cpu"] = Field("auto", description="The device to check, as in train")
    mixed_precision: MixedPrecision = Field("auto", description="The dtype of computation to check, as in train")
    only: Names | None = Field(None, description="Run only these checks or groups, such as attention,adapters/lora")
    skip: Names | None = Field(None, description="Leave out these checks or groups, such as compile")
    timeout: int = Field(600, ge=1, description="Seconds after which a check counts as hung, and the next one starts")
    as_json: bool = Field(False, alias="json", description="Print one JSON object")


class ExportSettings(HubSettings):
    """finetune export, instead of all of the above"""

    checkpoint: Text = Field(description="A run's folder, one of its checkpoints, or an earlier export")
    output_dir: Text = Field(description="The folder to write. It must be new or empty")
    format: Literal["hf", "adapter", "gguf"] = Field(
        "hf", description="Safetensors with the adapter merged, a PEFT folder, or a file for llama.cpp and Ollama"
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16", "f16", "q8_0", "q4_0"] = Field(
        "auto", description="fp32, bf16 or fp16, and auto keeps the run's. For gguf: f16 (auto), q8_0 or q4_0"
    )
    rules: Text | None = Field(None, description="A file of rules that rename and reshape the tensors, for hf")
    model_name: Text | None = Field(None, description="Hub id or folder of the run's base model, if it has moved")
    tokenizer_name: Text | None = Field(None, description="Hub id or folder of the run's tokenizer, if it has moved")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model")

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.dtype not in ("auto", *_DTYPES[self.format]):
            choices = ", ".join(_DTYPES[self.format])
            raise ValueError(f"--format {self.format} has no --dtype {self.dtype}. Use one of {choices}.")
        if self.rules and self.format != "hf":
            raise ValueError(f"--format {self.format} has fixed tensor names. Leave out --rules, or use --format hf.")
        return self
