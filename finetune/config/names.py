"""The names that a setting answers to: `lr` and `train_config.lr`; `lora_config.r` and `r`."""

import difflib

from pydantic.fields import FieldInfo

from finetune.config.schema import GROUPS, Settings
from finetune.errors import InputError

TOP_LEVEL_GROUP = "train_config"

FIELDS: dict[str, FieldInfo] = {name: field for name, field in Settings.model_fields.items() if name not in GROUPS} | {
    f"{group}.{name}": field for group, section in GROUPS.items() for name, field in section.model_fields.items()
}

# Told apart from typing mistakes, so that nobody is sent to a flag with a similar name and another meaning.
_UNSUPPORTED_COOKBOOK_NAMES = frozenset(
    """
    enable_fsdp low_cpu_fsdp fsdp_config sharding_strategy hsdp sharding_group_size replica_group_size checkpoint_type
    fsdp_activation_checkpointing fsdp_cpu_offload pure_bf16 optimizer save_optimizer dist_checkpoint_root_folder
    dist_checkpoint_folder from_peft_checkpoint freeze_layers num_freeze_layers freeze_LLM_only quantization
    quantization_config llama_adapter_config use_wandb wandb_config save_metrics flop_counter flop_counter_start
    use_profiler profiler_dir alpaca_dataset grammar_dataset custom_dataset
    """.split()  # noqa: SIM905
)


def full_name(typed: str) -> str:
    """The key in `FIELDS` that a typed name means."""
    name = typed.replace("-", "_").removeprefix(f"{TOP_LEVEL_GROUP}.")
    if name in FIELDS:
        return name
    for group in GROUPS:
        if f"{group}.{name}" in FIELDS:
            return f"{group}.{name}"
    if name in GROUPS:
        example = next(iter(GROUPS[name].model_fields))
        raise InputError(f"--{name} is a group of settings. Name one of them, as in --{name}.{example}.")
    if name.partition(".")[0] in _UNSUPPORTED_COOKBOOK_NAMES:
        raise InputError(f"--{name} is a llama-cookbook flag that this version does not support. Leave it out.")
    raise InputError(f"There is no setting --{typed}. {_suggestion(name)}")


def _suggestion(name: str) -> str:
    # What people type who come from transformers, TRL and axolotl.
    elsewhere = {
        "learning_rate": "lr",
        "epochs": "num_epochs",
        "max_steps": "max_train_step",
        "max_length": "context_length",
        "max_seq_length": "context_length",
        "batch_size": "batch_size_training",
        "per_device_train_batch_size": "batch_size_training",
        "max_grad_norm": "gradient_clipping_threshold",
        "model": "model_name",
        "lora_r": "lora_config.r",
        "rank": "lora_config.r",
        "config": "config",
    }
    spellings = {full.rpartition(".")[2]: full for full in FIELDS} | {full: full for full in FIELDS} | elsewhere
    nearest = difflib.get_close_matches(name, spellings, n=1)
    return f"Did you mean --{spellings[nearest[0]]}?" if nearest else "--help lists them all."
