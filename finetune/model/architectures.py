"""What differs between a text model and one that also sees images."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

VISION_TYPES = ("mllama", "idefics3", "smolvlm")


def sees_images(config: PretrainedConfig) -> bool:
    return config.model_type in VISION_TYPES


def auto_class(config: PretrainedConfig) -> Any:
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM


def skeleton(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """The model's modules, with no memory for their tensors."""
    with torch.device("meta"):
        model: PreTrainedModel = auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
    return model


def vocabulary_size(config: PretrainedConfig) -> int:
    """The rows of the head."""
    return int(config.get_text_config().vocab_size)


def embedding_rows(config: PretrainedConfig) -> int:
    """Llama 3.2 Vision reads eight tokens that it cannot write, the image's among them."""
    return vocabulary_size(config) + 8 * (config.model_type == "mllama")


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
