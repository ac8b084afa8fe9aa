"""The models that an objective starts from, compares with or learns from. Each may be an earlier run's folder."""

import logging
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from finetune.config.data_settings import FormatSettings
from finetune.config.dataset_names import expanded
from finetune.config.flags import as_typed, given_values, nested_values
from finetune.config.load import changed, validated
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.data.cache import digest, file_digest
from finetune.data.prompt_format import FILE_NAME, PromptFormat
from finetune.errors import InputError
from finetune.model.architectures import sees_images
from finetune.model.loading import load_config, load_tokenizer, loading
from finetune.private_apis import optional_file
from finetune.runs.base_model import BaseRecord, scaling_of_adapter
from finetune.runs.stored import StoredRun, open_run
from finetune.tracking.run_files import is_checkpoint

log = logging.getLogger(__name__)


def starting_from_a_run(settings: Settings) -> tuple[Settings, PromptFormat | None]:
    """Where --model_name is a run's folder: its adapter goes on training, and its chat template stays.

    Also how that run prompted the model.
    """
    if settings.objective == "sft" or (origin := _run_in(settings.model_name)) is None:
        return _scaled_as_its_adapter(settings), None
    given, saved = given_values(settings), origin.prompt_format
    values = _with_adapter(origin)
    if values and (given.get("use_peft") is False or settings.from_peft_checkpoint):
        raise InputError(
            f"{origin.path} holds an adapter, which would go on training. To start other weights from it, "
            "merge it with `finetune export`, and give the result as --model_name."
        )
    if values:
        log.info(
            f"The adapter in {origin.path} goes on training on {values['model_name']}. It keeps its own rank and "
            "targets, whatever --lora_config says."
        )
    if saved and saved.is_chat and not given.keys() & {"as_chat", "chat_template"}:
        values["chat_template"] = saved.chat_template
    own = {name: value for name, value in given.items() if name != "model_name" or "model_name" not in values}
    return _scaled_as_its_adapter(_settings(values | own)), saved


def _scaled_as_its_adapter(settings: Settings) -> Settings:
    adapter = settings.from_peft_checkpoint
    if not adapter or (factor := scaling_of_adapter(adapter)) in (None, settings.rope_scaling):
        return settings
    finding = f"The adapter in {adapter} was trained with --rope_scaling {factor:g}"
    if "rope_scaling" in settings.model_fields_set:
        log.warning(f"{finding}, and now gets {as_typed(settings.rope_scaling)}. Leave the flag out to keep its own.")
        return settings
    log.info(f"{finding}, which this run keeps.")
    return changed(settings, {"rope_scaling": factor})


def reference_settings(settings: Settings) -> Settings:
    """Those that build --reference_model, quantised, scaled and laid out as the trained model is."""
    kept = {name: value for name, value in given_values(settings).items() if name.startswith("quantization")}
    kept |= {"rope_scaling": settings.rope_scaling} if settings.rope_scaling else {}
    return _another(settings, str(settings.reference_model), kept)


def teacher_settings(settings: Settings) -> Settings:
    """It is never split as the student is, since its family may not allow that. FSDP shards it over all processes."""
    layout: dict[str, Any] = {"enable_fsdp": settings.shards_model, "tensor_parallel": 1, "pipeline_parallel": 1}
    if settings.teacher_quantization:
        layout |= {"quantization": settings.teacher_quantization, "quantization_config.quant_type": "nf4"}
    if settings.teacher_quantization == "8bit" and settings.shards_model:
        raise InputError("A teacher in 8 bits cannot be sharded. Give --teacher_quantization 4bit.")
    return _another(settings, str(settings.teacher_model), layout)


def checked_config(other: Settings, flag: str, tokenizer: PreTrainedTokenizerBase) -> PretrainedConfig:
    """Of a model that has to read and score the trained one's tokens."""
    config, theirs = load_config(other), load_tokenizer(other)
    if sees_images(config):
        raise InputError(f"--{flag} {other.model_name} is a vision model. Give one that reads text alone.")
    padding = {tokenizer.pad_token, theirs.pad_token} - (tokenizer.get_vocab().keys() & theirs.get_vocab().keys())
    differing = {token for token, _ in tokenizer.get_vocab().items() ^ theirs.get_vocab().items()} - padding
    if differing:
        raise InputError(
            f"--{flag} {other.model_name} has another vocabulary: {len(differing):,} tokens differ, such as "
            f"{min(differing)!r}. Give a model that has the same tokenizer, and leave out --add_tokens."
        )
    return config


def weights_identity(settings: Settings, record: BaseRecord) -> str:
    """Changes with any weight that the model starts with."""
    parts = [str(record.weights), *record.tokenizers[-1:]]
    if settings.quantization:
        options = settings.quantization_config
        parts += [settings.quantization, options.quant_type, str(options.use_double_quant)]
    if settings.rope_scaling:
        parts.append(f"rope_scaling {settings.rope_scaling}")
    if adapter := settings.from_peft_checkpoint:
        with loading("adapter", adapter):
            names = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
            files = (optional_file(str(expanded(adapter)), name) for name in names)
            parts += [file_digest(Path(file)) for file in files if file]
    return digest(parts)


def _run_in(name: str) -> StoredRun | None:
    folder = expanded(name)
    is_saved = any((folder / marker).is_file() for marker in ("config.json", "adapter_config.json"))
    has_begun = is_checkpoint(folder) or ((folder / "run.json").is_file() and not is_saved)
    if not (has_begun or (is_saved and any((folder / own).is_file() for own in ("adapter_config.json", FILE_NAME)))):
        return None
    if has_begun or (origin := open_run(name)).is_checkpoint:
        raise InputError(f"{name} is not a finished run's model. Resume the run, or export it, and give the result.")
    return origin


def _with_adapter(origin: StoredRun) -> dict[str, Any]:
    if (adapter := origin.adapter()) is None:
        return {}
    base = str(adapter.base_model_name_or_path)
    origin.check_base_exists(base)
    stored = origin.settings(Role.MODEL | Role.TOKENIZER)
    kept = {name: stored[name] for name in stored if name.startswith(("quantization", "tokenizer_name", "parse_"))}
    kept |= {name: stored[name] for name in stored.keys() & {"rope_scaling"}}
    kept |= {"revision": adapter.revision} if adapter.revision else {}
    return kept | {"model_name": base, "use_peft": True, "from_peft_checkpoint": str(origin.path)}


def _another(settings: Settings, name: str, changes: dict[str, Any]) -> Settings:
    dropped = flags_with(Role.MODEL) | {"offload_embeddings", "activation_checkpointing", *FormatSettings.model_fields}
    values = {key: value for key, value in given_values(settings).items() if key not in dropped} | {"model_name": name}
    values |= _with_adapter(origin) if (origin := _run_in(name)) else {}
    return _settings(values | changes, trains=False)


def _settings(values: dict[str, Any], trains: bool = True) -> Settings:
    return validated(Settings, nested_values(values), {"trains": trains})
