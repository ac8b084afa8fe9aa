"""What we know about each model family."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from peft import PeftModel
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GradientCheckpointingLayer,
    PretrainedConfig,
    PreTrainedModel,
)

from finetune.config.model_settings import ModelGroups
from finetune.errors import InputError
from finetune.private_apis import revert_weight_conversion


@dataclass(frozen=True)
class Architecture:
    """What cannot be found out from a model's modules, because a wrong guess would raise no error.

    A family without a row gets these defaults. It still trains, on the flat forward if the self-check passes.
    """

    name: str = ""
    splits_matrices: bool = False  # its heads and its MLP's columns are independent, and named as Llama's
    splits_layers: bool = False  # a layer hands the next nothing but the hidden states, and caches keys and values
    has_plain_ends: bool = False  # the embedding only looks tokens up, and the head's output is the logits
    takes_llama_adapter: bool = False
    gguf: str | None = None  # llama.cpp's name for it, if we export it
    router_gives_probabilities: bool = False  # and not logits
    sees_images: bool = False
    input_only_tokens: int = 0  # that it reads and cannot write. Its vocabulary cannot grow then


_LIKE_LLAMA = partial(Architecture, splits_matrices=True, splits_layers=True, has_plain_ends=True)
_GEMMA_3 = _LIKE_LLAMA("Gemma 3", has_plain_ends=False, gguf="gemma3")
_GEMMA_4 = Architecture("Gemma 4", gguf="gemma4", router_gives_probabilities=True)
_QWEN_3_5 = Architecture("Qwen3.5", gguf="qwen35")

ARCHITECTURES = {
    "llama": _LIKE_LLAMA("Llama 2 and 3, SmolLM2", takes_llama_adapter=True, gguf="llama"),
    "mistral": _LIKE_LLAMA("Mistral", takes_llama_adapter=True, gguf="llama"),
    "mixtral": _LIKE_LLAMA("Mixtral", splits_matrices=False, gguf="llama"),
    "qwen2": _LIKE_LLAMA("Qwen2 and 2.5", gguf="qwen2"),
    "qwen3": _LIKE_LLAMA("Qwen3", gguf="qwen3"),
    "qwen3_moe": _LIKE_LLAMA("Qwen3-MoE", splits_matrices=False, gguf="qwen3moe"),
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_text": _QWEN_3_5,
    "gemma2": _LIKE_LLAMA("Gemma 2", has_plain_ends=False, gguf="gemma2"),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "gemma4": _GEMMA_4,
    "gemma4_text": _GEMMA_4,
    "gpt_oss": _LIKE_LLAMA("gpt-oss", splits_matrices=False),
    "phi3": _LIKE_LLAMA("Phi-3 and 4", splits_matrices=False, gguf="phi3"),
    "granite": _LIKE_LLAMA("Granite", has_plain_ends=False, gguf="granite"),
    "olmo2": _LIKE_LLAMA("OLMo 2", splits_matrices=False, gguf="olmo2"),
    "smollm3": _LIKE_LLAMA("SmolLM3", gguf="smollm3"),
    "lfm2": Architecture("LFM2", has_plain_ends=True, gguf="lfm2"),
    "mllama": Architecture("Llama 3.2 Vision", sees_images=True, input_only_tokens=8),
    "idefics3": Architecture("SmolVLM, Idefics3", sees_images=True),
    "smolvlm": Architecture("SmolVLM2", sees_images=True),
}


def architecture_of(model_type: str) -> Architecture:
    return ARCHITECTURES.get(model_type, Architecture())


def families_with(feature: Callable[[Architecture], object]) -> str:
    """For a message."""
    return ", ".join(name for name, architecture in ARCHITECTURES.items() if feature(architecture))


def sees_images(config: PretrainedConfig) -> bool:
    return architecture_of(config.model_type).sees_images


def brings_code(settings: ModelGroups, config: PretrainedConfig) -> bool:
    """Then its family's row says nothing about it."""
    return settings.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def splits_tokens(settings: ModelGroups, config: PretrainedConfig) -> bool:
    """Whether a token learns of others only through attention, on keys and values of the same layer."""
    return architecture_of(config.model_type).splits_layers and not brings_code(settings, config)


def is_multimodal(config: PretrainedConfig) -> bool:
    """Unless it `sees_images`, only its language model trains, and the rest is carried along as it is."""
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PretrainedConfig) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def text_value(config: PretrainedConfig, name: str) -> Any:
    """Of the language model, or None. Where it differs between layers, the largest."""
    text = config.get_text_config()
    try:
        value = getattr(text, name, None)
    except RuntimeError:  # what transformers raises for a value that it keeps for each layer
        value = [getattr(layer, name, None) or 0 for layer in text.per_layer_config]
    return max(value) if isinstance(value, list | tuple) and value else value


def rotary_switch(config: PretrainedConfig) -> int | None:
    """With LongRoPE, the most tokens that a sample may have before all of them get other frequencies."""
    rope = text_value(config, "rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def own_attention(config: PretrainedConfig) -> dict[str, str]:
    """Arguments for loading. transformers' default kernel leaves a soft cap out, without a word."""
    return {"attn_implementation": "eager"} if text_value(config, "attn_logit_softcapping") else {}


def skeleton(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """The model's modules, with no memory for their tensors."""
    with torch.device("meta"):
        model: PreTrainedModel = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
    return model


def vocabulary_size(config: PretrainedConfig) -> int:
    """The rows of the head."""
    return int(config.get_text_config().vocab_size)


def embedding_rows(config: PretrainedConfig) -> int:
    return vocabulary_size(config) + architecture_of(config.model_type).input_only_tokens


def language_only_parameters(model: PreTrainedModel) -> set[torch.nn.Parameter]:
    """All but the vision tower, the projector and the cross-attention layers."""
    decoder = model.get_decoder()
    crossing = [decoder.layers[number] for number in getattr(decoder.config, "cross_attention_layers", ())]
    own = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
    return own - {parameter for layer in crossing for parameter in layer.parameters()}


def saved_names(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each plain name, the one that `save_pretrained` writes, if that only renames the tensor."""
    stand_ins = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    renamed = {tensor: name for name, tensor in revert_weight_conversion(model, dict(stand_ins)).items()}
    return {name: renamed.get(tensor, name) for name, tensor in stand_ins.items()}


Model = PreTrainedModel | PeftModel


def transformer_of(model: Model) -> PreTrainedModel:
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def decoder_of(transformer: PreTrainedModel) -> Any:
    """The language model without its head."""
    return transformer.get_decoder() if is_multimodal(transformer.config) else transformer.base_model


def layers_of(transformer: PreTrainedModel) -> list[nn.Module]:
    """The language model's, on this pipeline stage."""
    return [layer for layer in decoder_of(transformer).modules() if isinstance(layer, GradientCheckpointingLayer)]


def idle_modules(transformer: PreTrainedModel) -> dict[str, nn.Module]:
    """The towers and projectors that a run on text never calls, by name."""
    if sees_images(transformer.config) or not is_multimodal(transformer.config):
        return {}
    used = decoder_of(transformer), transformer.get_output_embeddings()

    def beside(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if set(used).isdisjoint(child.modules()):
                yield prefix + name, child
            elif child not in used:
                yield from beside(child, f"{prefix}{name}.")

    return dict(beside(transformer, ""))


def check_freezing(settings: ModelGroups, config: PretrainedConfig) -> None:
    if settings.freeze_LLM_only and not sees_images(config):
        raise InputError(
            f"--freeze_LLM_only trains the parts that see images, and {settings.model_name} has none that we train. "
            "Leave it out, or use --freeze_layers."
        )
    if settings.freeze_layers and settings.num_freeze_layers > (layers := config.get_text_config().num_hidden_layers):
        raise InputError(f"--num_freeze_layers is {settings.num_freeze_layers}. Give at most the model's {layers}.")


def freeze(model: PreTrainedModel, settings: ModelGroups) -> None:
    if settings.freeze_LLM_only:
        for parameter in language_only_parameters(model):
            parameter.requires_grad_(False)
    freeze_idle(model)
    if settings.freeze_layers:
        _decoder_layers(model)[: settings.num_freeze_layers].requires_grad_(False)


def freeze_idle(model: PreTrainedModel) -> None:
    if idle_modules(model):
        for parameter in set(model.parameters()) - language_only_parameters(model):
            parameter.requires_grad_(False)


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"The layers of a {model.config.model_type} model cannot be found. Leave out --freeze_layers.")
