"""The part of the schema that says which model is tuned, and which of its weights."""

import ast
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from finetune.config.section import Names, Section, Text
from finetune.errors import InputError


def _quantization_name(value: Any) -> Any:
    """llama-cookbook's `quantization` was once a boolean."""
    spelled = str(value).lower()
    return {"true": "8bit", "false": None, "none": None, "null": None, "~": None, "": None}.get(spelled, spelled)


def _dtype_name(value: Any) -> Any:
    """llama-cookbook's users write `torch.bfloat16`, or pass that object."""
    spelled = str(value).lower().removeprefix("torch.")
    return {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(spelled, spelled)


def _token_list(value: Any) -> Any:
    """Unlike in other lists, brackets and quotes may be a token's own."""
    if not isinstance(value, str):
        return value
    if value.startswith(("['", '["')):
        with suppress(SyntaxError):
            return ast.literal_eval(value)
    return [token.strip() for token in value.split(",") if token.strip()]


def _bare_factor(value: Any) -> Any:
    """Other tools' rope_scaling is a kind, or an object with a kind and a factor."""
    if isinstance(value, str) and value.lower().startswith(("{", "linear", "dynamic", "yarn", "llama3", "longrope")):
        raise ValueError("it should be the factor alone, such as 4. The kind of scaling follows from the model")
    return value


RopeFactor = Annotated[Annotated[float, Field(gt=1)] | None, BeforeValidator(_bare_factor)]
Tokens = Annotated[tuple[Text, ...], BeforeValidator(_token_list), Field(min_length=1)]
Quantization = Annotated[Literal["4bit", "8bit"] | None, BeforeValidator(_quantization_name)]
ComputeDtype = Annotated[Literal["auto", "bf16", "fp16", "fp32"], BeforeValidator(_dtype_name)]
StorageDtype = Annotated[Literal["bf16", "fp16", "fp32", "uint8"], BeforeValidator(_dtype_name)]


class ModelSettings(Section):
    """Model"""

    model_name: Text = Field(description="Hub id or folder of the model to tune, such as HuggingFaceTB/SmolLM2-135M")
    revision: Text | None = Field(None, description="The Hub model's branch, tag or commit. A run records the commit")
    tokenizer_name: Text | None = Field(None, description="Hub id or folder of the tokenizer, if not the model's own")
    add_tokens: Tokens | None = Field(None, description="New tokens for the tokenizer. LoRA trains their rows too")
    rope_scaling: RopeFactor = Field(
        None, description="Stretch the positions that the model knows by this factor, for longer rows. Exports keep it"
    )
    use_peft: bool = Field(False, description="Train an adapter instead of all the weights")
    peft_method: Literal["lora", "llama_adapter"] = Field("lora", description="The kind of adapter")
    from_peft_checkpoint: Text | None = Field(
        None, description="Folder or Hub id of a saved adapter to go on training, with its own config"
    )
    quantization: Quantization = Field(
        None, description="Hold the frozen layers in 4bit or 8bit (QLoRA). The bare flag means 8bit"
    )
    freeze_layers: bool = Field(False, description="Leave the first decoder layers as they are")
    num_freeze_layers: int = Field(1, ge=0, description="How many layers --freeze_layers means")
    freeze_LLM_only: bool = Field(
        False, description="Of a vision model, train only the vision tower, the projector and cross-attention"
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model")


class LoraSettings(Section):
    """LoRA, with --use_peft"""

    r: int = Field(8, ge=1, description="The adapter's rank")
    lora_alpha: int = Field(32, ge=1, description="The adapter's output is scaled by lora_alpha / r")
    lora_dropout: float = Field(0.05, ge=0, lt=1, description="Dropout on the adapter's input")
    target_modules: Names = Field(("q_proj", "v_proj"), description="Layers to adapt, or all-linear")
    modules_to_save: Names | None = Field(None, description="Modules to train whole, and save with the adapter")
    use_dora: bool = Field(False, description="DoRA: also train the length of each adapted row")
    use_rslora: bool = Field(False, description="rsLoRA: scale by lora_alpha over the square root of r")
    bias: Literal["none", "all", "lora_only"] = Field("none", description="Which of the model's biases to train too")
    task_type: Literal["CAUSAL_LM"] = Field("CAUSAL_LM", description="peft's task type")
    inference_mode: bool = Field(False, description="peft's switch to freeze the adapter; it must stay false")


def lora_settings_of(config: Any) -> dict[str, Any]:
    """From a `peft.LoraConfig`. An option that we have no setting for is refused, unless it is peft's default."""
    if type(config).__name__ != "LoraConfig":
        raise InputError(f"peft_config is a {type(config).__name__}. Give a peft.LoraConfig.")
    given, usual = config.to_dict(), type(config)().to_dict()
    known = {*LoraSettings.model_fields, "base_model_name_or_path", "revision", "peft_version"}
    if others := [name for name in given if name not in known and given[name] != usual[name]]:
        raise InputError(f"The LoraConfig sets {', '.join(others)}, which cannot be trained here. Leave that out.")
    values = {
        name: given[name] for name in LoraSettings.model_fields if given[name] is not None and name != "task_type"
    }
    if isinstance(targets := values.get("target_modules"), str) and targets != "all-linear":
        raise InputError("The LoraConfig's target_modules is a pattern. Give a list of names, or all-linear.")
    return values | ({"target_modules": sorted(targets)} if isinstance(targets, set) else {})


class LlamaAdapterSettings(Section):
    """LLaMA-Adapter, with --use_peft --peft_method llama_adapter"""

    adapter_len: int = Field(10, ge=1, description="Learned prompt vectors in each adapted layer")
    adapter_layers: int = Field(30, ge=1, description="How many of the last layers get them")


class QuantizationSettings(Section):
    """QLoRA, with --quantization 4bit"""

    quant_type: Literal["fp4", "nf4"] = Field("fp4", description="The 4-bit number format. nf4 is usually closer")
    compute_dtype: ComputeDtype = Field("auto", description="The dtype of computation. auto follows --mixed_precision")
    use_double_quant: bool = Field(False, description="Quantise the scales too, which saves 0.4 bits a weight")
    quant_storage: StorageDtype = Field("bf16", description="No effect: the bits are held as bytes in every layout")


MODEL_GROUPS: dict[str, type[Section]] = {
    "lora_config": LoraSettings,
    "llama_adapter_config": LlamaAdapterSettings,
    "quantization_config": QuantizationSettings,
}


class ModelGroups(ModelSettings):
    lora_config: LoraSettings = Field(default_factory=LoraSettings)
    llama_adapter_config: LlamaAdapterSettings = Field(default_factory=LlamaAdapterSettings)
    quantization_config: QuantizationSettings = Field(default_factory=QuantizationSettings)

    @property
    def quantised_compute(self) -> str:
        return self.quantization_config.compute_dtype if self.quantization == "4bit" else "auto"

    def model_needs(self) -> dict[str, tuple[bool, str]]:
        """For settings that depend on another: whether they are in effect, and what that takes."""

        def adapter(chosen: bool, flags: str) -> tuple[bool, str]:
            if self.from_peft_checkpoint:
                return False, "a new adapter: --from_peft_checkpoint brings its own config"
            return self.use_peft and chosen, flags if self.use_peft else "--use_peft"

        return {
            "peft_method": adapter(True, "--use_peft"),
            "lora_config": adapter(self.peft_method == "lora", "--peft_method lora"),
            "llama_adapter_config": adapter(self.peft_method == "llama_adapter", "--peft_method llama_adapter"),
            "quantization_config": (self.quantization == "4bit", "--quantization 4bit"),
            "num_freeze_layers": (self.freeze_layers, "--freeze_layers"),
        }
