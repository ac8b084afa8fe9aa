"""Choosing an adapter, checking it against the model and the layout, and adding it."""

import copy
import logging
import warnings
from contextlib import suppress
from typing import cast

import torch
from peft import AdaptionPromptConfig, LoraConfig, PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import Settings
from finetune.errors import InputError, first_line
from finetune.model.architectures import skeleton
from finetune.model.saved_adapter import saved_config
from finetune.weights.quantised import import_bitsandbytes

log = logging.getLogger(__name__)

_TAKE_LLAMA_ADAPTER = ("llama", "mistral")


def choose_adapter(settings: Settings, config: PretrainedConfig) -> PeftConfig | None:
    """peft's config for the run, tried on a model without weights."""
    if not settings.use_peft:
        return None
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = skeleton(config, settings.trust_remote_code)
        if settings.from_peft_checkpoint:
            adapter = saved_config(settings)
        elif settings.peft_method == "llama_adapter":
            adapter = _llama_adapter(settings, config)
        else:
            _check_names(settings, model)
            adapter = lora_config(settings)
        _check_layout(adapter, settings)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        try:
            add_adapter(model, adapter)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The adapter does not fit {settings.model_name}: {first_line(error)} "
                f"Change {'--model_name' if settings.from_peft_checkpoint else 'the modules that it names'}."
            ) from error
    is_adapted = (model.get_input_embeddings(), model.get_output_embeddings()) != ends
    if is_adapted and ends[0].weight is ends[1].weight and not getattr(adapter, "trainable_token_indices", None):
        log.info("The adapter changes the embedding and the head separately, so a merged model no longer ties them.")
    return adapter


def lora_config(settings: Settings) -> LoraConfig:
    lora = settings.lora_config
    return LoraConfig(
        r=lora.r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules="all-linear" if lora.target_modules == ("all-linear",) else list(lora.target_modules),
        modules_to_save=list(lora.modules_to_save) if lora.modules_to_save else None,
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        bias=lora.bias,
        task_type=lora.task_type,
    )


def add_adapter(model: PreTrainedModel, adapter: PeftConfig) -> PeftModel:
    with suppress(ImportError):
        import_bitsandbytes()  # before peft does
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # `choose_adapter` says it, once
        adapted = cast(PeftModel, get_peft_model(model, copy.deepcopy(adapter)))  # peft writes into its config
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # peft upcasts LoRA's matrices, but not all that trains with them
            parameter.data = parameter.data.float()
    return adapted


def _llama_adapter(settings: Settings, config: PretrainedConfig) -> AdaptionPromptConfig:
    if config.model_type not in _TAKE_LLAMA_ADAPTER:
        raise InputError(
            f"--peft_method llama_adapter fits these architectures: {', '.join(_TAKE_LLAMA_ADAPTER)}. "
            f"{settings.model_name} is a {config.model_type} model. Use --peft_method lora."
        )
    if getattr(config, "head_dim", None) not in (None, config.hidden_size // config.num_attention_heads):
        raise InputError(
            f"--peft_method llama_adapter needs heads that add up to the hidden size, and those of "
            f"{settings.model_name} do not. Use --peft_method lora."
        )
    asked, layers = settings.llama_adapter_config, config.num_hidden_layers
    if asked.adapter_layers > layers:
        if "adapter_layers" in asked.model_fields_set:
            raise InputError(
                f"--llama_adapter_config.adapter_layers is {asked.adapter_layers}. Give at most the model's {layers}."
            )
        log.info(f"The model has fewer than {asked.adapter_layers} layers, so all of its {layers} are adapted.")
    return AdaptionPromptConfig(
        adapter_len=asked.adapter_len, adapter_layers=min(asked.adapter_layers, layers), task_type="CAUSAL_LM"
    )


def _check_names(settings: Settings, model: PreTrainedModel) -> None:
    """Refuse a name that matches nothing. peft minds only when none of the targets does."""
    lora, modules = settings.lora_config, dict(model.named_modules())
    layers = [name for name, layer in modules.items() if isinstance(layer, nn.Linear | nn.Embedding | Conv1D)]
    weighted = [name for name, module in modules.items() if name and next(module.parameters(), None) is not None]
    targets = () if lora.target_modules == ("all-linear",) else lora.target_modules
    for flag, given, among, other_way in (
        ("target_modules", targets, layers, ", or give all-linear alone"),
        ("modules_to_save", lora.modules_to_save or (), weighted, ""),
    ):
        for wanted in given:
            if not any(f".{name}".endswith(f".{wanted}") for name in among):
                choices = dict.fromkeys(last for name in among if not (last := name.rpartition(".")[2]).isdigit())
                raise InputError(
                    f"--lora_config.{flag} names {wanted}, and the model has no such layer. "
                    f"Choose from {', '.join(choices)}{other_way}."
                )
    if both := set(targets) & set(lora.modules_to_save or ()):
        raise InputError(f"{min(both)} is in --lora_config.target_modules and modules_to_save. Name it in one of them.")


def _check_layout(adapter: PeftConfig, settings: Settings) -> None:
    if not isinstance(adapter, LoraConfig):
        if settings.enable_fsdp or settings.tensor_parallel > 1:
            flag = "--enable_fsdp" if settings.enable_fsdp else "--tensor_parallel"
            raise InputError(f"llama_adapter does not run with {flag}. Leave that out, or use --peft_method lora.")
    elif settings.tensor_parallel > 1:
        for feature in ("use_dora", "modules_to_save", "trainable_token_indices"):
            if getattr(adapter, feature):
                raise InputError(
                    f"--tensor_parallel cannot split an adapter with {feature}. "
                    "Use --enable_fsdp or --pipeline_parallel in its place."
                )
