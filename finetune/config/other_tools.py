"""Translating the environment of `accelerate launch`, and a DeepSpeed config, into our settings."""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from finetune.config.dataset_names import expanded
from finetune.errors import InputError, first_line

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


_RENAMED = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "batch_size_training",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.eps": "adam_epsilon",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_train_step",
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


_STAGES = {"0": None, "1": "SHARD_GRAD_OP", "2": "SHARD_GRAD_OP", "3": "FULL_SHARD"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# The values that say what we do anyway.
_ALREADY_SO: dict[str, list[Any]] = {
    "optimizer.type": ["AdamW", "Adam", "adamw", "adam"],
    "optimizer.params.adam_w_mode": [True],
    "scheduler.params.warmup_min_lr": [0],
    "scheduler.params.warmup_min_ratio": [0],
    "scheduler.params.warmup_type": ["linear"],
    "fp16.loss_scale": [0],
    "zero_optimization.zero_hpz_partition_size": [1],
    "zero_optimization.offload_*.ratio": [1],
    "zero_optimization.offload_*.device": ["none"],
}
# These tune DeepSpeed's own buffers, loss scaler and logging, and do not say what to train.
_TUNING = (
    "steps_per_print",
    "wall_clock_breakdown",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "optimizer.params.torch_adam",
    "fp16.auto_cast",
    "fp16.*hysteresis",
    "fp16.initial_scale_power",
    "fp16.loss_scale_window",
    "fp16.min_loss_scale",
    "zero_optimization.*_bucket_size",
    "zero_optimization.allgather_partitions",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.memory_efficient_linear",
    "zero_optimization.overlap_comm",
    "zero_optimization.reduce_scatter",
    "zero_optimization.round_robin_gradients",
    "zero_optimization.stage3_*",
    "zero_optimization.sub_group_size",
    "zero_optimization.offload_*.buffer_*",
    "zero_optimization.offload_*.fast_init",
)


def deepspeed_settings(file: str, processes: int) -> dict[str, Any]:
    """A value of "auto" leaves the matter to our own settings, as it does in transformers."""
    config = {key: value for key, value in _flattened(_read(file)) if value not in ("auto", None)}
    settings = {ours: config.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in config}
    settings |= _sharding(config) | _precision(file, config) | _batch(file, config, settings, processes)
    if isinstance(betas := config.get("optimizer.params.betas"), list) and len(betas) == 2:
        settings["adam_beta1"], settings["adam_beta2"] = config.pop("optimizer.params.betas")
    if (clipping := config.pop("gradient_clipping", None)) is not None:
        settings |= {"gradient_clipping": bool(clipping)} | (
            {"gradient_clipping_threshold": clipping} if clipping else {}
        )
    if str(config.get("scheduler.type")) in _SCHEDULES:
        settings["lr_scheduler"] = _SCHEDULES[config.pop("scheduler.type")]
    if refused := [f"{key} = {json.dumps(value)}" for key, value in config.items() if not _harmless(key, config)]:
        raise InputError(f"{file} asks for what has no equivalent here: {'; '.join(refused)}. Remove that from it.")
    return settings


def _read(file: str) -> dict[str, Any]:
    try:
        config = json.loads(expanded(file).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read --deepspeed {file}: {first_line(error)}. Give a DeepSpeed JSON file.") from error
    if not isinstance(config, dict):
        raise InputError(f"--deepspeed {file} does not hold a JSON object. Give a DeepSpeed JSON file.")
    return config


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif value.get("enabled") is False:  # the rest of a section that is off says nothing
            yield f"{prefix}{key}.enabled", False
        else:
            yield from _flattened(value, f"{prefix}{key}.")


def _harmless(key: str, config: dict[str, Any]) -> bool:
    usual = next((values for pattern, values in _ALREADY_SO.items() if fnmatchcase(key, pattern)), [False])
    return config[key] in usual or any(fnmatchcase(key, pattern) for pattern in _TUNING)


def _sharding(config: dict[str, Any]) -> dict[str, Any]:
    if str(config.get("zero_optimization.stage")) not in _STAGES:
        return {}
    strategy = _STAGES[str(config.pop("zero_optimization.stage"))]
    if strategy is None:
        return {"enable_fsdp": False}
    offload = pin = False
    for section in ("zero_optimization.offload_optimizer", "zero_optimization.offload_param"):
        if config.get(f"{section}.device", "none") in ("cpu", "none"):
            offload |= config.pop(f"{section}.device", "none") == "cpu"
            pin |= bool(config.pop(f"{section}.pin_memory", False))
    return {
        "enable_fsdp": True,
        "fsdp_config.sharding_strategy": strategy,
        "fsdp_config.fsdp_activation_checkpointing": False,
        **({"fsdp_config.fsdp_cpu_offload": True, "fsdp_config.pin_memory": pin} if offload else {}),
    }


def _precision(file: str, config: dict[str, Any]) -> dict[str, Any]:
    sections = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
    enabled = {name: config.pop(key) for key, name in sections.items() if isinstance(config.get(key), bool)}
    chosen = [name for name in enabled if enabled[name]]
    if len(chosen) > 1:
        raise InputError(f"{file} enables both bf16 and fp16. Keep one.")
    if chosen or "bf16" in enabled:
        return {"mixed_precision": chosen[0] if chosen else "no"}
    return {}


def _batch(file: str, config: dict[str, Any], settings: dict[str, Any], processes: int) -> dict[str, Any]:
    """DeepSpeed derives the batch size or the accumulation from the global batch, whichever is missing."""
    if "train_batch_size" not in config:
        return {}
    total = config.pop("train_batch_size")
    batch, accumulation = settings.get("batch_size_training"), settings.get("gradient_accumulation_steps")
    if all(isinstance(number, int) and number > 0 for number in (total, batch or 1, accumulation or 1)):
        batch = batch or total // (processes * (accumulation or 1))
        accumulation = accumulation or total // (processes * (batch or 1))
        if batch * accumulation * processes == total:
            return {"batch_size_training": batch, "gradient_accumulation_steps": accumulation}
    raise InputError(
        f"In {file}, train_batch_size {total} is not the batch size times the accumulation times {processes} "
        'processes. Set it to "auto".'
    )
