"""`--from_peft_checkpoint`: the config and the tensors of an adapter that is trained further."""

import logging
from pathlib import Path

from peft import AdaptionPromptConfig, LoraConfig, PeftConfig
from torch import nn
from transformers.utils.hub import cached_file

from finetune.config.schema import Settings
from finetune.config.sources import expanded
from finetune.errors import InputError
from finetune.model.hub import loading
from finetune.weights.lazy import Plan
from finetune.weights.names import named_tensors, stored_adapter_name
from finetune.weights.stored import in_files

log = logging.getLogger(__name__)

# Other starts, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNSUPPORTED = (
    *("lora_bias", "layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora"),
    *("arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"),
)


def saved_config(settings: Settings) -> PeftConfig:
    name = _location(settings)
    if not Path(name, "adapter_config.json").is_file() and (Path(name).exists() or name.startswith((".", "/", "~"))):
        raise InputError(
            f"--from_peft_checkpoint {name} holds no adapter_config.json. Give the folder of a saved adapter. "
            "For a checkpoint, use --resume_from_checkpoint, or export it with --format adapter."
        )
    with loading("adapter", name):
        adapter: PeftConfig = PeftConfig.from_pretrained(
            str(Path(str(cached_file(name, "adapter_config.json"))).parent)
        )
    if unsupported := _unsupported(adapter):
        raise InputError(
            f"The adapter in {name} uses {unsupported}, which cannot be trained here. "
            "Merge it with peft's merge_and_unload, and train a new adapter on the result."
        )
    base = adapter.base_model_name_or_path
    if base and Path(base).name != Path(settings.model_name).absolute().name:
        log.warning(f"The adapter in {name} was made for {base}, and is now put on {settings.model_name}.")
    adapter.inference_mode, adapter.base_model_name_or_path = False, None
    adapter.task_type = "CAUSAL_LM"
    if isinstance(adapter, LoraConfig):
        adapter.init_lora_weights = True
    return adapter


def saved_tensors(model: nn.Module, settings: Settings) -> Plan:
    """By the names of the whole, adapted model. peft's own loading passes over what is missing or left over."""
    name = _location(settings)
    with loading("adapter", name):
        file = cached_file(name, "adapter_model.safetensors", _raise_exceptions_for_missing_entries=False)
        stored = in_files([Path(str(file or cached_file(name, "adapter_model.bin")))], None)
    tensors = named_tensors(model)
    names = {stored_adapter_name(own): own for own in tensors}
    plan = {names.get(key, key): lazy for key, lazy in stored.items() if ".original_module." not in key}
    filled = {tensors[own]: lazy for own, lazy in plan.items() if own in tensors}
    faults = {
        "which the model does not have": [own for own in plan if own not in tensors],
        "in another shape": [own for own in plan if own in tensors and plan[own].meta.shape != tensors[own].shape],
        "not at all": [own for own, tensor in tensors.items() if tensor.requires_grad and tensor not in filled],
    }
    for fault, found in faults.items():
        if found:
            raise InputError(
                f"The adapter in {name} does not fit: it holds {stored_adapter_name(found[0])} {fault}. "
                "Give the model and the tokenizer that it was trained with, as --model_name and --tokenizer_name."
            )
    # Under all the names of a tied tensor, since a pipeline stage may know only one.
    return {own: filled[tensor] for own, tensor in tensors.items() if tensor in filled}


def _unsupported(adapter: PeftConfig) -> str | None:
    if type(adapter) not in (LoraConfig, AdaptionPromptConfig):
        return type(adapter).__name__.removesuffix("Config")
    if (start := getattr(adapter, "init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"the initialisation {start}"
    return next((feature for feature in _UNSUPPORTED if getattr(adapter, feature, None)), None)


def _location(settings: Settings) -> str:
    name = str(settings.from_peft_checkpoint)
    return str(expanded(name)) if name.startswith("~") else name
