"""Adding a LoRA adapter."""

import hashlib
import math
from typing import cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.architectures import auto_class
from finetune.weights.sources import assign


def check_targets(settings: Settings, config: PretrainedConfig) -> None:
    """Refuse a name that matches no layer. peft minds only when none of them does."""
    targets = settings.lora_config.target_modules
    if targets == ("all-linear",):
        return
    with torch.device("meta"):
        skeleton = auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
    layers = [name for name, layer in skeleton.named_modules() if isinstance(layer, nn.Linear | nn.Embedding | Conv1D)]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(
                f"--lora_config.target_modules names {target}, and the model has no such layer. "
                f"Choose from {choices}, or give all-linear alone."
            )


def add_lora(model: PreTrainedModel, settings: Settings) -> PeftModel:
    lora = settings.lora_config
    config = LoraConfig(
        r=lora.r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules="all-linear" if lora.target_modules == ("all-linear",) else list(lora.target_modules),
        bias=lora.bias,
        task_type=lora.task_type,
    )
    adapted = cast(PeftModel, get_peft_model(model, config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # peft upcasts the adapter, but not the biases that train with it
            parameter.data = parameter.data.float()
    return adapted


def initialise_lora(model: nn.Module, seed: int) -> None:
    """peft's distributions, drawn whole and from each tensor's name, so that every layout starts alike."""
    for name, parameter in model.named_parameters():
        if kind := next((part for part in name.split(".") if part.startswith("lora_")), None):
            digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
            whole = torch.zeros(parameter.shape)
            if kind == "lora_A":
                nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
            elif kind == "lora_embedding_B":
                whole.normal_(generator=generator)
            assign(parameter, whole)
