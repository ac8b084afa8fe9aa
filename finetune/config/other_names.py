"""What transformers, TRL and axolotl call our settings. A name is accepted only where it means the same."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter

from finetune.config.section import split_commas
from finetune.errors import InputError

Values = dict[str, Any]

RENAMED = {
    **dict.fromkeys(("model", "model_name_or_path", "base_model"), "model_name"),
    **dict.fromkeys(("model_revision", "revision_of_model"), "revision"),
    **dict.fromkeys(("tokenizer_name_or_path", "tokenizer_config"), "tokenizer_name"),
    **dict.fromkeys(("dataset_name", "train_dataset"), "dataset"),
    **dict.fromkeys(("max_length", "max_seq_length", "sequence_len"), "context_length"),
    **dict.fromkeys(("per_device_train_batch_size", "micro_batch_size"), "batch_size_training"),
    **dict.fromkeys(("per_device_eval_batch_size", "eval_batch_size"), "val_batch_size"),
    **dict.fromkeys(("num_train_epochs", "epochs"), "num_epochs"),
    **{f"lora_{name}": f"lora_config.{name}" for name in ("r", "target_modules", "modules_to_save")},
    **{f"peft_{name}": f"lora_config.{name}" for name in ("use_dora", "use_rslora")},
    **{f"wandb_{name}": f"wandb_config.{name}" for name in ("project", "entity", "mode")},
    **{
        f"bnb_4bit_{name}": f"quantization_config.{name}"
        for name in ("quant_type", "compute_dtype", "use_double_quant")
    },
    "use_bnb_nested_quant": "quantization_config.use_double_quant",
    "learning_rate": "lr",
    "use_lora": "use_peft",
    "test_size": "holdout_size",
    "gradient_checkpointing": "activation_checkpointing",
    "activation_offloading": "offload_activations",
    **dict.fromkeys(("context_parallel_size", "sequence_parallel_degree"), "context_parallel"),
    "tiled_mlp": "sequence_tiling",
    "torch_compile": "compile",
    "dataset_text_field": "text_column",
    "dataset_train_split": "train_split",
    "dataset_test_split": "test_split",
    "dataloader_drop_last": "drop_last",
    "save_total_limit": "keep_checkpoints",
    "hub_private_repo": "hub_private",
    "max_completion_length": "max_new_tokens",
    "reward_funcs": "reward",
}


def _switch(on: Values, off: Values | None = None) -> Callable[[Any], Values]:
    def translate(value: Any) -> Values:
        return {} if value == "auto" else on if TypeAdapter(bool).validate_python(value) else off or {}

    return translate


def _one_of(choices: Mapping[str, Values]) -> Callable[[Any], Values]:
    return lambda value: choices[str(value).lower()]


def _clipping(norm: Any) -> Values:
    return {"gradient_clipping": float(norm) > 0} | ({"gradient_clipping_threshold": norm} if float(norm) > 0 else {})


def _dashboards(names: Any) -> Values:
    each = _one_of({"none": {}, "wandb": {"use_wandb": True}, "tensorboard": {"use_tensorboard": True}})
    return {flag: on for name in split_commas(names) or () for flag, on in each(name).items()}


_PACKING = _switch({"batching_strategy": "packing"}, {"batching_strategy": "padding"})
SWITCHES = {
    "bf16": _switch({"mixed_precision": "bf16"}),
    "fp16": _switch({"mixed_precision": "fp16"}),
    "use_cpu": _switch({"device": "cpu"}),
    "load_in_4bit": _switch({"quantization": "4bit"}),
    "load_in_8bit": _switch({"quantization": "8bit"}),
    "packing": _PACKING,
    "sample_packing": _PACKING,
    "lora_target_linear": _switch({"lora_config.target_modules": "all-linear"}),
    "load_best_model_at_end": _switch({"final_model": "best"}),
}
_SCHEDULES = {name: {"lr_scheduler": name} for name in ("linear", "cosine", "constant")}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "AdamW"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "adamw_8bit"),
}
# With what to use for any other value.
_TRANSLATED: dict[str, tuple[Callable[[Any], Values], str]] = {
    **{name: (translate, "Give true or false") for name, translate in SWITCHES.items()},
    "max_steps": (lambda steps: {"max_train_step": max(int(steps), 0)}, "Give a whole number"),
    "max_grad_norm": (_clipping, "Give a number"),
    "val_set_size": (
        lambda size: {"holdout_size": size} if float(size) else {"run_validation": False},
        "Give a number",
    ),
    "report_to": (_dashboards, "There are --use_wandb and --use_tensorboard"),
    "lr_scheduler_type": (
        _one_of(_SCHEDULES | {"constant_with_warmup": _SCHEDULES["constant"]}),
        "--lr_scheduler is step, cosine, linear or constant",
    ),
    "optim": (
        _one_of({theirs: {"optimizer": ours} for theirs, ours in _OPTIMIZERS.items()}),
        "--optimizer is AdamW, anyprecision or adamw_8bit",
    ),
    "adapter": (
        _one_of({"lora": {"use_peft": True}, "qlora": {"use_peft": True, "quantization": "4bit"}}),
        "There are --use_peft and --peft_method",
    ),
}
ACCEPTED = (*RENAMED, *_TRANSLATED)

_AUTOMATIC = "The fast path does that by itself. Leave it out"
_ONLY_ANSWERS = "Only answers are learned. To learn all of a text, give it as --text_column"
DIFFERENT = {
    **dict.fromkeys(
        ("eval_strategy", "evaluation_strategy", "evals_per_epoch", "do_eval"),
        "Each epoch is evaluated. Use --eval_steps N for more, and --run_validation false for none",
    ),
    **dict.fromkeys(
        ("save_strategy", "saves_per_epoch"),
        "Each epoch is saved. Use --save_steps N for more, and --save_model false for none",
    ),
    **dict.fromkeys(("attn_implementation", "flash_attention", "use_liger_kernel", "padding_free"), _AUTOMATIC),
    **dict.fromkeys(
        ("group_by_length", "pad_to_sequence_len", "dataloader_num_workers", "dataset_num_proc"), _AUTOMATIC
    ),
    **dict.fromkeys(("train_on_inputs", "completion_only_loss", "assistant_only_loss"), _ONLY_ANSWERS),
    **dict.fromkeys(("torch_dtype", "dtype"), "Use --model_dtype for the weights, and --mixed_precision to compute in"),
    **dict.fromkeys(("loss_type", "rl"), "Use --objective"),
    **dict.fromkeys(("fsdp", "fsdp_version"), "Use --enable_fsdp, and the --fsdp_config flags"),
    **dict.fromkeys(
        (
            f"{within}{name}.{key}"
            for within in ("", "overrides_of_model_config.", "model_config.")
            for name in ("rope_scaling", "rope_parameters")
            for key in ("type", "rope_type", "factor", "original_max_position_embeddings")
        ),
        "Give the factor alone, as in --rope_scaling 4. The kind of scaling follows from the model",
    ),
    **dict.fromkeys(
        ("batch_size", "train_batch_size", "per_device_batch_size"),
        "Use --global_batch_size for a whole step, or --batch_size_training for each process",
    ),
    **dict.fromkeys(("remove_unused_columns", "eval_accumulation_steps"), "That is not needed. Leave it out"),
    "num_train_steps": "Use --max_steps",
    "max_train_samples": "Use --max_steps to train for less, or give fewer rows",
    "max_eval_samples": "Use --holdout_size, or --max_eval_step",
    "max_prompt_length": "Use --context_length, which counts the answer too",
    "data_seed": "--seed orders the data too",
    "datasets": "Use --dataset, with several joined by commas. Their formats are recognised",
    "metric_for_best_model": "Use --best_metric with a name of --metric, or --final_model best for the loss",
    "logging_strategy": "Use --logging_steps N",
    "run_name": "A run is named after --output_dir",
    "hub_model_id": "Use --push_to_hub NAME, which uploads the result",
    "hub_token": "Run `hf auth login`, or set HF_TOKEN",
    "use_vllm": "Rollouts come from the trained model itself. Leave it out",
    "do_train": "Training is what the command does. Leave it out",
    "rank": "Use --lora_config.r",
    "split": "Use --train_split",
    "patience": "Use --early_stopping_patience",
}


class Implied(str):
    """A value that came along with another flag. It gives way to a config's."""


def in_our_names(values: Mapping[str, Any]) -> Values:
    ours = _in_our_values({name: value for name, value in values.items() if name not in ACCEPTED})
    origins = {name: name for name in ours}
    for theirs in (name for name in values if name in ACCEPTED):
        for name, value in _translated(theirs, values[theirs]).items():
            if name in ours and ours[name] is not value and str(ours[name]).lower() != str(value).lower():
                raise InputError(f"--{theirs} and --{origins[name]} both set --{name}, and differ. Give one of them.")
            ours[name], origins[name] = value, theirs
    # What those tools do by default, where their name was used.
    if origins.get("quantization") in ("load_in_4bit", "adapter") and ours["quantization"] == "4bit":
        ours.setdefault("quantization_config.quant_type", Implied("nf4"))
    if any(str(values.get(name, "auto")) != "auto" for name in ("load_in_4bit", "load_in_8bit")):
        ours.setdefault("quantization", None)
    if origins.get("max_train_step") == "max_steps" and ours["max_train_step"]:
        ours["num_epochs"] = ours["max_train_step"]  # as many as it takes
    if origins.get("batch_size_training", "") in RENAMED:
        ours.setdefault("batching_strategy", Implied("padding"))
    return ours


def _in_our_values(values: Values) -> Values:
    """Where they have our name, and other values for it."""
    if isinstance(optimizer := values.get("optimizer"), str):
        values["optimizer"] = _OPTIMIZERS.get(optimizer, optimizer)
    if str(values.get("push_to_hub")).lower() == "false":
        values["push_to_hub"] = None
    if re.fullmatch(r"0?\.\d+", str(values.get("warmup_steps"))) and "warmup_ratio" not in values:
        values["warmup_ratio"] = values.pop("warmup_steps")
    return values


def _translated(name: str, value: Any) -> Values:
    if name in RENAMED:
        return {RENAMED[name]: value}
    translate, remedy = _TRANSLATED[name]
    try:
        return translate(value)
    except (KeyError, ValueError, TypeError):
        raise InputError(f"--{name} cannot be {value!r}. {remedy}.") from None
