"""What `finetune export` is told."""

from typing import Literal, Self

from pydantic import Field, model_validator

from finetune.config.section import Section, Text

_DTYPES = {
    "hf": ("fp32", "bf16", "fp16"),
    "adapter": ("fp32", "bf16", "fp16"),
    "gguf": ("f16", "fp16", "q8_0", "q4_0"),
}


class ExportSettings(Section):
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
