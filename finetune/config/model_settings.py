"""The part of the schema that says which model is tuned, and which of its weights."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from finetune.config.section import Names, Section, Text

if TYPE_CHECKING:
    from finetune.config.schema import Settings


class ModelSettings(Section):
    """Model"""

    model_name: Text = Field(description="Hub id or folder of the model to tune, such as HuggingFaceTB/SmolLM2-135M")
    tokenizer_name: Text | None = Field(None, description="Hub id or folder of the tokenizer, if not the model's own")
    use_peft: bool = Field(False, description="Train a LoRA adapter instead of all the weights")
    peft_method: Literal["lora"] = Field("lora", description="The kind of adapter")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model")


class LoraSettings(Section):
    """LoRA, with --use_peft"""

    r: int = Field(8, ge=1, description="The adapter's rank")
    lora_alpha: int = Field(32, ge=1, description="The adapter's output is scaled by lora_alpha / r")
    lora_dropout: float = Field(0.05, ge=0, lt=1, description="Dropout on the adapter's input")
    target_modules: Names = Field(("q_proj", "v_proj"), description="Layers to adapt, or all-linear")
    bias: Literal["none", "all", "lora_only"] = Field("none", description="Which of the model's biases to train too")
    task_type: Literal["CAUSAL_LM"] = Field("CAUSAL_LM", description="peft's task type")
    inference_mode: bool = Field(False, description="peft's switch to freeze the adapter; it must stay false")


MODEL_GROUPS: dict[str, type[Section]] = {"lora_config": LoraSettings}


class ModelGroups(ModelSettings):
    lora_config: LoraSettings = Field(default_factory=LoraSettings)

    def model_needs(self) -> dict[str, tuple[bool, str]]:
        """For settings that depend on another: whether they are in effect, and what that takes."""
        return dict.fromkeys(("lora_config", "peft_method"), (self.use_peft, "--use_peft"))

    def refuse_model_contradictions(self, settings: "Settings") -> None:
        if self.use_peft and self.lora_config.inference_mode:
            raise ValueError("--lora_config.inference_mode freezes the adapter, so nothing would train. Leave it out.")
