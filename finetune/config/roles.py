"""What each flag means when a stored run is resumed, evaluated, asked or exported, and which commands use it."""

from collections.abc import Iterable
from enum import Flag, auto

from finetune.config.answer_settings import RewardSettings, SamplingSettings
from finetune.config.data_settings import RECIPE_GROUPS, DataSettings, FormatSettings
from finetune.config.flags import FIELDS
from finetune.config.model_settings import MODEL_GROUPS, ModelSettings
from finetune.config.training_settings import (
    CheckpointSettings,
    DistributedSettings,
    HubSettings,
    OptimisationSettings,
    OutputSettings,
    TrackingSettings,
)


class Role(Flag):
    """A flag without a role says only how one command runs, and is never read back."""

    MODEL = auto()  # which model was trained
    METHOD = auto()  # how it was trained, which `evaluate` and `generate` cannot change
    TOKENIZER = auto()  # how its tokenizer and processor are loaded
    SOURCE = auto()  # where the rows come from
    SCORING = auto()  # how rows become samples, and how the model scores and answers them
    FIXED = auto()  # with another value, step k would be other samples or the saved tensors would mean something else
    UPDATE = auto()  # how the steps were computed, which a resumed run may change
    AFTER_START = auto()  # the loaded model and its evaluation before the first step do not depend on it
    PATH = auto()  # relative to the folder in which the run began


def _of_groups(*groups: str) -> set[str]:
    return {name for name in FIELDS if name.partition(".")[0] in groups}


_ADAPTER = {"use_peft", "peft_method", *_of_groups("lora_config", "llama_adapter_config")}
_METHOD = {"add_tokens", "freeze_layers", "num_freeze_layers", "freeze_LLM_only", *_ADAPTER}
_ROWS = {"seed", "context_length", "batching_strategy", "packing_style"}
_DTYPES = {"mixed_precision", "use_fp16", "model_dtype", "fsdp_config.pure_bf16"}
_OF_ROWS_LOSS = {"objective", "beta", "margin", "reference_model"}
_OTHER_MODELS = {"reference_model", "teacher_model"}
_REWARDS = {*RewardSettings.model_fields} - {"num_generations"}
_CODE = {"custom_dataset.file", "formatting_func"}
_CACHE = {"cache_dir", "cache_size"}
_QUANTIZATION = {"quantization", "quantization_config.quant_type", "quantization_config.use_double_quant"}

_FLAGS = {
    # A stored run never chooses code to run, so `trust_remote_code` and the flags of `_CODE` have no role.
    # Of its rewards and metrics, only the built-in ones are taken.
    Role.MODEL: {*ModelSettings.model_fields, *_of_groups(*MODEL_GROUPS), "fsdp_config.dcp_path"}
    - {"trust_remote_code"},
    Role.SOURCE: {*DataSettings.model_fields, *_of_groups(*RECIPE_GROUPS)} - {*_CACHE, *_CODE},
    Role.METHOD: _METHOD,
    Role.TOKENIZER: {"parse_special_tokens", "split_images"},
    # The saved template stands for `chat_template`, whose file may be gone, and holds its arguments.
    Role.SCORING: {
        *FormatSettings.model_fields,
        *_ROWS,
        *_DTYPES,
        *_OF_ROWS_LOSS,
        *_REWARDS,
        "max_new_tokens",
        "generation_samples",
        "metric",
    }
    - {"chat_template", "chat_template_kwargs"},
    Role.FIXED: {*_ROWS, *_METHOD, *_QUANTIZATION, "objective", "drop_last", "from_peft_checkpoint", "rope_scaling"}
    - {"lora_config.lora_dropout"},
    Role.UPDATE: {
        *(
            name
            for section in (OptimisationSettings, RewardSettings, SamplingSettings)
            for name in section.model_fields
        ),
        *_DTYPES,
        "lora_config.lora_dropout",
    },
    Role.AFTER_START: {
        *OutputSettings.model_fields,
        *CheckpointSettings.model_fields,
        *("lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optimizer", "lr_scheduler", "gamma"),
        *("warmup_steps", "warmup_ratio", "gradient_clipping", "gradient_clipping_threshold"),
        *("num_epochs", "max_train_step", "batch_size_training", "gradient_accumulation_steps", "global_batch_size"),
        *("eval_steps", "early_stopping_patience", "final_model"),
    },
    Role.PATH: {
        *("model_name", "tokenizer_name", "from_peft_checkpoint", "fsdp_config.dcp_path", "dataset", "eval_dataset"),
        *_OTHER_MODELS,
        *(name for name in FIELDS if name.endswith("data_path")),
        *("grammar_dataset.train_split", "grammar_dataset.test_split"),
    },
}


def flags_with(roles: Role) -> set[str]:
    """The full names of the flags that have any of these roles."""
    return {name for role in roles for name in _FLAGS[role]}


_LOADING = {
    *flags_with(Role.MODEL | Role.TOKENIZER),
    *DistributedSettings.model_fields,
    *_of_groups("fsdp_config") - {"fsdp_config.fsdp_activation_checkpointing"},
    *_DTYPES,
    *("trust_remote_code", "device", "offload_embeddings", "max_new_tokens", "seed"),
    *SamplingSettings.model_fields,
}
_SCORING = {
    *flags_with(Role.SOURCE | Role.SCORING) - {"dataset_weights"},
    *_CACHE,
    *_CODE,
    *("chat_template", "chat_template_kwargs", "max_eval_step", "val_batch_size", "output_dir"),
    *("fast_path", "micro_batch_tokens", "sequence_tiling", "share_prefixes", "disable_optimizations"),
}
_ASKING_ROWS = {"dataset", "dataset_config", "encoding", "column_names", "skip_bad_rows", "ignore_columns"}
_ASKING = {*FormatSettings.model_fields} - {"long_rows", "ignore_columns", "rejected_column", "label_column"}
_NOT_PLANNED = {
    *{*OutputSettings.model_fields, *CheckpointSettings.model_fields} - {"save_model", "save_steps"},
    *TrackingSettings.model_fields,
    *HubSettings.model_fields,
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
    *_of_groups("wandb_config"),
    *("lr", "weight_decay", "lr_scheduler", "gamma", "gradient_clipping", "gradient_clipping_threshold"),
    *("margin", "distill_temperature", "distill_weight"),
    *("eval_steps", "early_stopping_patience", "final_model", "generation_samples"),
    *SamplingSettings.model_fields,
}


def unused_by(verb: str, given: Iterable[str]) -> list[str]:
    """Those of train's flags that change nothing in another command."""
    given = list(given)
    used = {
        "plan": {*FIELDS, "config"} - _NOT_PLANNED,
        "evaluate": _LOADING | _SCORING,
        "generate": _LOADING | _ASKING | (_ASKING_ROWS if "dataset" in given else set()),
    }
    return [name for name in given if name not in used[verb]]
