"""Loading what a run left, or any model, for `evaluate` and `generate`. Each flag is applied, or refused by name."""

import gc
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig

from finetune.adapters.quantization import quantise_trained
from finetune.build import BuiltModel, build_model, check_layout, choose_method
from finetune.config.answer_settings import as_functions
from finetune.config.dataset_names import exists
from finetune.config.flags import flat_values
from finetune.config.load import load_settings, notices, validated
from finetune.config.model_settings import ModelSettings
from finetune.config.roles import Role, flags_with, unused_by
from finetune.config.schema import GROUPS, Settings
from finetune.config.training_settings import ExecutionSettings
from finetune.data.formats.pairs import OWN_TEMPLATE, as_template
from finetune.data.prompt_format import PromptFormat, template_date
from finetune.data.tokenizing.encoder import Encoder
from finetune.errors import InputError
from finetune.model.loading import load_config, tokenizer_and_vision
from finetune.model.precision import Precision, choose_precision, is_gpu_without_bf16, log_precision
from finetune.parallel.world import World, join_world
from finetune.runs.resuming import flags_to_read_as_before
from finetune.runs.stored import StoredRun, open_adapter_on_hub, open_run
from finetune.weights.reading import DcpReader

log = logging.getLogger(__name__)


_COLUMN_FLAGS = {"prompt_column", "response_column", "prompt_template", "messages_column", "text_column"}
_COLUMN_FLAGS |= {"rejected_column", "label_column"}
_COMPUTE = {"mixed_precision", "use_fp16", "quantization_config.compute_dtype"}
_WEIGHTS = {"model_dtype", "fsdp_config.pure_bf16"}


@dataclass(frozen=True)
class Reopened:
    """All that it takes to load the tuned model and its base, one after the other."""

    origin: StoredRun | None  # None for a whole model on the Hub
    settings: Settings  # those that build the tuned model
    base: Settings | None  # and the model that it started from
    precision: Precision
    encoder: Encoder
    world: World

    @property
    def prompt_format(self) -> PromptFormat | None:
        return self.origin.prompt_format if self.origin else None

    @property
    def was_formatted(self) -> bool:
        return bool(self.origin and self.origin.was_formatted)

    @property
    def asking_format(self) -> PromptFormat:
        """A model that no run wrote is asked in its chat template, if it has one."""
        return self.prompt_format or PromptFormat(name="", is_chat=self.encoder.template is not None, stop_tokens=())

    def tuned(self) -> BuiltModel:
        origin = self.origin
        if origin and self.base and (origin.is_checkpoint or self.settings.use_peft):
            origin.check_base(self.base)
        built = self.build(self.settings)
        if origin and origin.is_checkpoint:
            self.world.on_each(lambda: _load_trained(built, DcpReader(origin.path), self.world.device))
        return built

    def build(self, settings: Settings) -> BuiltModel:
        gc.collect()  # the other model must be gone first
        config, tokenizer = _checked_config(settings, self.world), self.encoder.tokenizer
        adapter = choose_method(settings, config)
        if adapter and self.origin and self.origin.is_checkpoint:
            adapter = self.origin.adapter() or adapter
        built = build_model(settings, config, adapter, tokenizer, self.precision, self.world)
        if self.prompt_format:
            self.prompt_format.apply(tokenizer, built.model.generation_config)
        return built


def reopen(checkpoint: str, flags: Mapping[str, Any], compares: bool = False) -> Reopened:
    """`flags` go by their full names, and override the run's settings. `compares`: the base model is wanted too."""
    origin = open_run(checkpoint) if exists(checkpoint) else open_adapter_on_hub(checkpoint)
    refuse_idle_flags(checkpoint, origin, flags, bool(origin and _adapter_base(origin)), compares)
    stored = under_precision_flags(_stored_settings(origin, flags), flags)
    settings, base = _settings(checkpoint, origin, stored, flags)
    builds_on_base = origin if origin and (origin.is_checkpoint or settings.use_peft) else None
    if builds_on_base and "model_name" not in flags:
        builds_on_base.check_base_exists(settings.model_name)
    world = join_world(settings.device, settings.enable_fsdp, settings).for_rows_of(settings.context_length)
    if "bf16" in dtypes_named(stored) and is_gpu_without_bf16(world.device):
        log.warning("The run used bf16, which this GPU does not have, so fp16 takes its place.")
        settings, base = _settings(checkpoint, origin, in_half_precision(stored, "fp16"), flags)
    precision = world.on_main(lambda: choose_precision(settings, world.device))
    if not (origin and origin.run) and settings.weights_dtype == "auto":
        precision = Precision(precision.compute, precision.compute)  # nothing is trained
    log_precision(settings, precision, world.device)
    tokenizer, vision = tokenizer_and_vision(settings, _checked_config(settings, world))
    if builds_on_base:
        builds_on_base.check_tokenizer(settings, is_given="tokenizer_name" in flags)
    for notice in notices(settings, trains=False):
        if notice.split()[0].removeprefix("--") in set(flags) - set(unused_by("evaluate", flags)):
            log.warning(notice)
    saved = origin.prompt_format if origin else None
    if saved and saved.is_chat:
        tokenizer.chat_template = saved.chat_template
    elif saved and settings.chat_template_kwargs and not settings.chat_template:
        raise InputError(f"{checkpoint} was trained without a chat template. Leave out --chat_template_kwargs.")
    encoder = Encoder(tokenizer, settings, template_date(settings.template_date, saved.date if saved else None), vision)
    return Reopened(origin, settings, base, precision, encoder, world)


def _settings(
    checkpoint: str, origin: StoredRun | None, stored: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[Settings, Settings | None]:
    values = {**stored, **flags, "run_validation": True}
    if values.get("packing_style") != "concat":  # no other way of batching changes the samples
        values["batching_strategy"] = "padding"
    values["enable_fsdp"] = values.get("enable_fsdp") or "fsdp_config.dcp_path" in values
    tuned, base = _models(checkpoint, origin, values, flags)
    return load_settings(tuned, trains=False), base and load_settings(base, trains=False)


def _load_trained(built: BuiltModel, reader: DcpReader, device: torch.device) -> None:
    names, weights = built.layout.borrowed, built.model.named_parameters()
    reader.load_into({f"model.{names.get(name, name)}": each.detach() for name, each in weights if each.requires_grad})
    quantise_trained(built.model, reader, device)


def _stored_settings(origin: StoredRun | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that decide the model and what it is asked. How the run was executed does not matter here."""
    roles = Role.MODEL | Role.SCORING
    if not flags.keys() & {"dataset", "eval_dataset"}:
        roles |= Role.SOURCE
    values = origin.settings(roles) if origin else {}
    if origin and origin.run:
        as_before = flags_to_read_as_before(origin.run)
        values |= {name: as_before[name] for name in as_before if Role.SOURCE in roles or name != "ignore_columns"}
    if flags.get("model_name", values.get("model_name")) != values.get("model_name"):
        values.pop("revision", None)
    if "reward" in flags and len(as_functions(flags["reward"])) != len(values.get("reward_weights", ())):
        values.pop("reward_weights", None)
    if flags.keys() & _COLUMN_FLAGS:
        values = {name: value for name, value in values.items() if name not in _COLUMN_FLAGS}
    has_settings = origin and origin.run.get("settings")
    saved = origin.prompt_format if origin else None
    if (
        saved
        and saved.name == OWN_TEMPLATE
        and not (has_settings or flags.keys() & {"prompt_template", "prompt_column"})
    ):
        values["prompt_template"] = as_template(saved.prompts[0])  # an export has no settings
    return values | ({"as_chat": True} if saved and saved.is_chat else {})


def _models(
    checkpoint: str, origin: StoredRun | None, values: dict[str, Any], flags: Mapping[str, Any]
) -> tuple[dict[str, Any], Any]:
    """The settings of the tuned model, and of its base if there is one."""
    first_adapter = values.get("from_peft_checkpoint")
    plain = {name: value for name, value in values.items() if name not in flags_with(Role.MODEL)}
    plain |= {name: flags[name] for name in flags.keys() & {"tokenizer_name", "revision"}}
    plain |= {name: value for name, value in values.items() if name.startswith(("quantization", "rope_scaling"))}
    if origin and "tokenizer_name" not in flags and (tokenizer := origin.saved_tokenizer()):
        values = values | {"tokenizer_name": str(tokenizer)}
    if origin and (adapter_base := _adapter_base(origin)):
        values = {"model_name": adapter_base} | values | {"use_peft": True, "from_peft_checkpoint": str(origin.path)}
        if "model_name" not in flags and (revision := getattr(origin.adapter(), "revision", None)):
            values = {"revision": revision} | values
    shared = values.keys() & {"model_name", "revision", "tokenizer_name", "fsdp_config.dcp_path"}
    base = plain | {name: values[name] for name in shared} if "model_name" in values else None
    if base and first_adapter and origin and _compares_with_start(origin):
        base |= {"use_peft": True, "from_peft_checkpoint": first_adapter}
    if origin and (origin.is_checkpoint or adapter_base):
        return values, base
    return plain | {"model_name": str(origin.path) if origin else checkpoint}, base


def _compares_with_start(origin: StoredRun) -> bool:
    """A supervised run is compared with the model under its first adapter. The others' reference has that adapter."""
    return "objective" in origin.settings(Role.SCORING)


def _adapter_base(origin: StoredRun) -> str | None:
    adapter = None if origin.is_checkpoint else origin.adapter()
    return str(adapter.base_model_name_or_path) if adapter else None


def _checked_config(settings: Settings, world: World) -> PretrainedConfig:
    config = load_config(settings)
    check_layout(settings, config, world)
    return config


def under_precision_flags(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings, without those that would contradict or outweigh a dtype that the flags give."""
    replaced = {name for group in (_COMPUTE, _WEIGHTS) if flags.keys() & group for name in group}
    given = {name: _parsed(name, flags[name]) for name in flags.keys() & replaced}
    if {given[name] for name in given.keys() & _COMPUTE} & {"no", "fp32"}:
        replaced |= _WEIGHTS  # 16-bit weights would be computed in their own dtype
    kept = {name: value for name, value in stored.items() if name not in replaced}
    halves = dtypes_named(given) & {"bf16", "fp16"}
    return in_half_precision(kept, min(halves)) if halves else kept


def dtypes_named(values: Mapping[str, Any]) -> set[str]:
    switches = {"use_fp16": "fp16", "fsdp_config.pure_bf16": "bf16"}
    return {switches.get(name, values[name]) for name in _COMPUTE | _WEIGHTS if values.get(name)}


def in_half_precision(stored: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """The stored settings, with this 16-bit dtype wherever they name one."""
    values = dict(stored)
    for group, name in ((_COMPUTE, "mixed_precision"), (_WEIGHTS, "model_dtype")):
        if dtypes_named({each: values[each] for each in values.keys() & group}) & {"bf16", "fp16"}:
            values = {each: value for each, value in values.items() if each not in group} | {name: dtype}
    return values


def refuse_idle_flags(
    checkpoint: str, origin: StoredRun | None, flags: Mapping[str, Any], is_adapter: bool, compares: bool
) -> None:
    """Model flags that would change nothing. One that repeats the run's own value is in effect already."""
    stored = flat_values(origin.run.get("settings", {})) if origin else {}
    stored = {"use_peft": is_adapter} | stored
    is_checkpoint = bool(origin and origin.is_checkpoint)
    idle = {
        name: f"Leave it out: it says how to train, and {checkpoint} is used as it was saved."
        for name in flags
        if name in flags_with(Role.METHOD)
    }
    reads_first_adapter = is_checkpoint or (origin and _compares_with_start(origin))
    if not (reads_first_adapter and stored.get("from_peft_checkpoint")):
        idle["from_peft_checkpoint"] = "Give the adapter's folder as --checkpoint, and its base as --model_name."
    if not (is_adapter or is_checkpoint or (compares and (flags.get("model_name") or stored.get("model_name")))):
        whole = f"Leave it out: {checkpoint} holds all of its weights, and no base model is compared with it."
        idle |= dict.fromkeys(("model_name", "fsdp_config.dcp_path"), whole)
    is_unscaled = "rope_scaling" in flags and not _parsed("rope_scaling", flags["rope_scaling"])
    if is_unscaled and stored.get("rope_scaling") and not (is_adapter or is_checkpoint):
        idle["rope_scaling"] = f"Leave it out: the scaling is part of the config that {checkpoint} was saved with."
    if _parsed("quantization", flags.get("quantization", stored.get("quantization"))) != "4bit":
        idle |= {name: "Add --quantization 4bit." for name in flags if name.startswith("quantization_config.")}
    for name in flags:
        if name in idle and (name not in stored or _parsed(name, flags[name]) != stored[name]):
            raise InputError(f"--{name} has no effect here. {idle[name]}")


def _parsed(name: str, value: Any) -> Any:
    """A flag's value as a run would store it."""
    group, _, key = name.rpartition(".")
    section = GROUPS.get(group) or (ModelSettings if key in ModelSettings.model_fields else ExecutionSettings)
    required = {"model_name": "any"} if section is ModelSettings else {}
    return validated(section, required | {key: value}).model_dump(mode="json")[key]
