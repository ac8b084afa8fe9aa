"""The settings that `accelerate launch` passes on in environment variables."""

from collections.abc import Mapping
from typing import Any

from finetune.errors import InputError

# In the order of the numbers, from 1, that accelerate also accepts for them.
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")

_WITHOUT_EQUIVALENT = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed. Launch with the type MULTI_GPU, and pass the ZeRO file as --deepspeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM. Launch with the type MULTI_GPU or FSDP",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config. Remove it, and use the --fsdp_config flags",
    "ACCELERATE_DYNAMO_BACKEND": "dynamo_backend. Remove it from the config, and use --compile",
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "fsdp_activation_checkpointing_offload. Remove it from the config",
    "FSDP_IGNORED_MODULES": "fsdp_ignored_modules. Remove it from the config",
}


def accelerate_settings(environment: Mapping[str, str]) -> dict[str, Any]:
    def is_on(name: str) -> bool:
        return environment.get(name, "no").lower() not in ("", "0", "no", "false", "none")

    for name, advice in _WITHOUT_EQUIVALENT.items():
        if is_on(name):
            raise InputError(f"finetune does not run accelerate's {advice}.")
    settings: dict[str, Any] = {}
    if "ACCELERATE_MIXED_PRECISION" in environment:
        settings["mixed_precision"] = environment["ACCELERATE_MIXED_PRECISION"]
    if "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" in environment:
        settings["gradient_accumulation_steps"] = environment["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"]
    if is_on("ACCELERATE_USE_CPU"):
        settings["device"] = "cpu"
    if is_on("ACCELERATE_USE_FSDP"):
        # Version 2 has a boolean here, and version 1 a strategy that overrides the older variable.
        reshard = _strategy(environment.get("FSDP_RESHARD_AFTER_FORWARD", "true"))
        strategy = reshard if reshard in _STRATEGIES else _strategy(environment.get("FSDP_SHARDING_STRATEGY", "1"))
        settings |= {
            "enable_fsdp": True,
            "fsdp_config.sharding_strategy": strategy.removesuffix("_ZERO2"),
            "fsdp_config.fsdp_cpu_offload": is_on("FSDP_OFFLOAD_PARAMS"),
            "fsdp_config.fsdp_activation_checkpointing": is_on("FSDP_ACTIVATION_CHECKPOINTING"),
        }
        if reshard == "FALSE" or strategy.endswith("_ZERO2"):
            settings["fsdp_config.reshard_after_forward"] = False
    return settings


def _strategy(spelled: str) -> str:
    by_number = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}
    return by_number.get(spelled, spelled.upper())
