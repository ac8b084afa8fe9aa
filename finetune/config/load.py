"""From what the user gave to checked settings: defaults, accelerate, the config, DeepSpeed's, then the flags."""

import difflib
import logging
import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from finetune.config.answer_settings import RewardSettings, SamplingSettings
from finetune.config.config_files import holds_json, read_config
from finetune.config.data_settings import RECIPE_GROUPS
from finetune.config.dataset_names import (
    RECIPES,
    exists,
    expanded,
    glob_matches,
    hub_reference,
    name_of,
    split_function,
)
from finetune.config.flags import as_flags, full_names, given_values, nested_values
from finetune.config.other_names import Implied, in_our_names
from finetune.config.other_tools import accelerate_settings, deepspeed_settings
from finetune.config.schema import Settings
from finetune.config.section import Section
from finetune.config.training_settings import AutomaticSettings, RetiredOptimization
from finetune.errors import InputError

log = logging.getLogger(__name__)


_RECIPE_FILES = {"alpaca_dataset": "data_path", "grammar_dataset": "train_split", "custom_dataset": "file"}
_OF_REWARDS = {"reward_pattern": "regex", "reward_schema": "json", "reward_length": "length"}
_OF_DISTILLATION = ("teacher_model", "teacher_quantization", "distill_temperature", "distill_weight")


S = TypeVar("S", bound=Section)


def load_settings(given: Mapping[str, Any], trains: bool = True) -> Settings:
    overrides = dict(given)
    config = overrides.pop("config", None)
    values: dict[str, Any] = {}
    if config is not None:
        from_file = read_config(str(config))
        try:
            values = by_full_name(from_file)
        except InputError as error:
            raise InputError(f"In {config}: {error}") from None
    flags = by_full_name(overrides)
    if zero_config := (values | flags).get("deepspeed"):
        translated = deepspeed_settings(str(zero_config), int(os.environ.get("WORLD_SIZE", "1")))
        values |= _announced(f"DeepSpeed itself does not run; {zero_config} is translated to", translated, flags)
    values |= {name: value for name, value in flags.items() if not (isinstance(value, Implied) and name in values)}
    values |= _announced("From accelerate:", accelerate_settings(os.environ), values)
    return validated(Settings, nested_values(_implied_under_auto(values) | values), {"trains": trains})


def changed(settings: Settings, values: Mapping[str, Any]) -> Settings:
    return validated(Settings, nested_values(given_values(settings) | dict(values)))


def validated(schema: type[S], values: Mapping[str, Any], context: Any = None) -> S:
    try:
        return schema.model_validate(values, context=context)
    except ValidationError as error:
        raise InputError("\n".join(_explain(details, schema) for details in error.errors())) from None


def notices(settings: Settings, trains: bool = True) -> Iterator[str]:
    """A line for each setting that was given and has no effect."""
    for name, field in AutomaticSettings.model_fields.items():
        if name in settings.model_fields_set:
            yield f"--{name} is no longer needed. {field.description}."
    named = {name_of(source) for source in (*settings.sources, *settings.eval_sources)}
    needs = {
        **settings.model_needs(),
        "beta": (settings.reads_preferences or settings.reads_prompts, "a preference --objective, or grpo"),
        "rejected_column": (settings.reads_preferences, "a preference --objective"),
        **dict.fromkeys(RewardSettings.model_fields, (settings.reads_prompts, "--objective grpo")),
        **dict.fromkeys(SamplingSettings.model_fields if trains else (), (settings.reads_prompts, "--objective grpo")),
        **{flag: (name in (settings.reward or ()), f"--reward {name}") for flag, name in _OF_REWARDS.items()},
        "margin": (settings.objective == "simpo", "--objective simpo"),
        "label_column": (settings.objective == "kto", "--objective kto"),
        "reference_model": (settings.has_reference, "--objective dpo, ipo or kto, or grpo with --beta"),
        **dict.fromkeys(_OF_DISTILLATION, (settings.objective == "distill", "--objective distill")),
        "gradient_clipping_threshold": (settings.gradient_clipping, "--gradient_clipping"),
        "warmup_ratio": (not settings.warmup_steps, "leaving out --warmup_steps"),
        **dict.fromkeys(
            ("batch_size_training", "gradient_accumulation_steps"),
            (not settings.global_batch_size, "leaving out --global_batch_size"),
        ),
        "holdout_size": (settings.run_validation and not settings.eval_sources, "a hold-out to evaluate on"),
        "revision": (not expanded(settings.model_name).is_dir(), "a Hub id as --model_name"),
        "hub_private": (bool(settings.push_to_hub), "--push_to_hub"),
        "gamma": (settings.lr_scheduler == "step", "--lr_scheduler step"),
        "packing_style": (settings.batching_strategy == "packing", "--batching_strategy packing"),
        **{recipe: (recipe in named, f"--dataset {recipe}") for recipe in RECIPE_GROUPS},
        "data_path": (bool(named & {*RECIPE_GROUPS} - {"grammar_dataset"}), "a recipe that reads it; use --dataset"),
        "test_split": (settings.run_validation, "--run_validation"),
        "eval_dataset": (settings.run_validation, "--run_validation"),
        "eval_steps": (settings.run_validation, "--run_validation"),
        "max_eval_step": (settings.run_validation, "--run_validation"),
        **dict.fromkeys(("micro_batch_tokens", "compile", "share_prefixes"), (settings.fast_path, "--fast_path")),
        "wandb_config": (settings.use_wandb, "--use_wandb"),
        "flop_counter_start": (settings.flop_counter, "--flop_counter"),
        "profiler_dir": (settings.use_profiler, "--use_profiler"),
        "dist_checkpoint_folder": (bool(settings.dist_checkpoint_root_folder), "--dist_checkpoint_root_folder"),
    }
    for name, (in_effect, needed) in needs.items():
        if name in settings.model_fields_set and not in_effect:
            yield f"--{name} has no effect without {needed}."
    lora = settings.lora_config
    if settings.compares_reference and "lora_dropout" in lora.model_fields_set and lora.lora_dropout:
        yield "--lora_config.lora_dropout has no effect: nothing is dropped where a reference is compared."
    if settings.reads_prompts and "lora_dropout" in lora.model_fields_set and lora.lora_dropout:
        yield "--lora_config.lora_dropout has no effect: grpo scores rollouts with the very model that sampled them."
    if (
        settings.reads_prompts
        and "batching_strategy" in settings.model_fields_set
        and settings.batching_strategy == "packing"
    ):
        yield "--batching_strategy packing has no effect: for grpo, a row of a batch is one prompt."
    if settings.temperature == 0 and (settings.top_k or settings.top_p < 1):
        yield f"--{'top_k' if settings.top_k else 'top_p'} has no effect with --temperature 0."
    if settings.output_dir and settings.dist_checkpoint_root_folder:
        yield "--dist_checkpoint_root_folder has no effect beside --output_dir, which holds the checkpoints too."
    for name in sorted(settings.alpaca_dataset.model_fields_set - {"data_path"}):
        yield f"--alpaca_dataset.{name} has no effect: a part of the file is held out."
    for name in set(settings.disable_optimizations or ()) & set(get_args(RetiredOptimization)):
        yield f"--disable_optimizations {name} is no longer needed: the fast path does without it."
    if settings.grammar_dataset.data_path:
        yield "--grammar_dataset.data_path has no effect: train_split and test_split name the files."
    fsdp = settings.fsdp_config
    for name in sorted(fsdp.model_fields_set - {"pure_bf16"}):
        if not settings.enable_fsdp:
            yield f"--fsdp_config.{name} has no effect without --enable_fsdp."
        elif name.endswith("group_size") and fsdp.strategy != "HYBRID_SHARD":
            yield f"--fsdp_config.{name} has no effect without the strategy HYBRID_SHARD."
        elif name == "pin_memory" and not fsdp.fsdp_cpu_offload:
            yield "--fsdp_config.pin_memory has no effect without --fsdp_config.fsdp_cpu_offload."


def _announced(origin: str, translated: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """The part of another tool's settings that ours do not override."""
    overridden = {*stronger, *(["mixed_precision"] if "use_fp16" in stronger else [])}
    applied = {name: value for name, value in translated.items() if name not in overridden}
    if translated:
        left = [name for name in translated if name in overridden]
        log.info(f"{origin} {as_flags(applied) or 'nothing'}" + (f" (overridden: {', '.join(left)})" if left else ""))
    return applied


def by_full_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Also from other tools' names."""
    flat = list(_flattened(values))
    return in_our_names(dict(zip(full_names(name for name, _ in flat), (value for _, value in flat), strict=True)))


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        is_one_value = name in ("dataset", "eval_dataset", "train_dataset") or holds_json(name)
        if isinstance(value, Mapping) and not is_one_value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _implied_under_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    """What a given flag needs. Without this it would be refused, before anything is chosen."""
    if str(values.get("auto")).lower() not in ("true", "yes", "on", "1"):
        return {}
    of_adapters = ("lora_config.", "llama_adapter_config.", "peft_method", "from_peft_checkpoint", "quantization")
    is_off = ("none", "false", "")
    given = [
        name for name, value in values.items() if not (isinstance(value, str | None) and str(value).lower() in is_off)
    ]
    implied: dict[str, Any] = {"use_peft": True} if any(name.startswith(of_adapters) for name in given) else {}
    objective = "grpo" if "reward" in given else "distill" if "teacher_model" in given else None
    return implied | ({"objective": objective} if objective else {})


def _explain(error: ErrorDetails, schema: type[Section]) -> str:
    name = ".".join(part for part in error["loc"] if isinstance(part, str))
    reason = error["msg"].removeprefix("Value error, ")
    if not name:
        return reason
    if error["type"] == "missing":
        return f"--{name} is required. {schema.model_fields[name].description}."
    if error["type"].startswith("bool"):
        reason = "it should be true or false"
    if error["type"] in ("too_short", "string_too_short"):
        reason = "it should not be empty"
    return f"--{name} cannot be {error['input']!r}: {reason.replace('Input should', 'it should').split(', unable')[0]}."


def check_paths(settings: Settings) -> None:
    for flag, sources in {"dataset": settings.sources, "eval_dataset": settings.eval_sources}.items():
        for source in sources:
            if isinstance(source, str):
                _check_source(flag, source, settings)
    for flag in ("model_name", "tokenizer_name", "reference_model", "teacher_model"):
        if (name := getattr(settings, flag)) is None:
            continue
        path = expanded(name)
        cannot_be_hub_id = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.is_file()
        if cannot_be_hub_id and not path.is_dir():
            raise InputError(
                f"--{flag} {name} is not a folder.{_nearest(name)} Give a model's folder, or a Hub id (owner/name)."
            )
    resumed = None if settings.resume_from_checkpoint == "auto" else settings.resume_from_checkpoint
    for flag, name in {
        "resume_from_checkpoint": resumed,
        "fsdp_config.dcp_path": settings.fsdp_config.dcp_path,
    }.items():
        if name is not None and not expanded(name).is_dir():
            raise InputError(f"--{flag} {name} is not a folder.{_nearest(name)} Give a checkpoint's folder.")
    if settings.use_profiler and settings.profiler_dir:
        check_writable(expanded(settings.profiler_dir), "profiler_dir")
    if settings.use_tensorboard and not find_spec("tensorboard"):
        raise InputError(
            "--use_tensorboard needs TensorBoard. Install it with: pip install 'finetune-llama[tensorboard]'"
        )


def check_writable(folder: Path, flag: str) -> None:
    """Refuse a folder that can neither be written nor made."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        problem = "is not writable" if existing.is_dir() else "is not a folder"
        raise InputError(f"Cannot write to {folder}: {existing} {problem}. Choose another --{flag}.")


def _check_source(flag: str, source: str, settings: Settings) -> None:
    if source in _RECIPE_FILES:
        name = _RECIPE_FILES[source]
        file = getattr(settings.recipe(source), name)
        if not file:
            raise InputError(f"{source} reads a file of yours. Name it with --{source}.{name}.")
        file = split_function(file)[0] if name == "file" else file
        if not exists(file):
            raise InputError(f"--{source}.{name} {file} is not a file.{_nearest(file)} Correct the path.")
    elif not (source in RECIPES or exists(source) or hub_reference(source) or glob_matches(source)):
        raise InputError(
            f"--{flag} {source} is not a file or a folder, and matches none.{_nearest(source, RECIPES)} "
            f"Give a path, a quoted glob, a Hub id (owner/name) or one of: {', '.join(RECIPES)}."
        )


def _nearest(typed: str, names: tuple[str, ...] = ()) -> str:
    path = expanded(typed)
    if not exists(str(path.parent)):
        return ""
    siblings = {sibling.name: str(sibling) for sibling in path.parent.glob("*") if sibling != path}
    nearest = difflib.get_close_matches(path.name, [*siblings, *names], n=1, cutoff=0.8)
    return f" Did you mean {siblings.get(nearest[0], nearest[0])}?" if nearest else ""
