"""Settings as flags: the names that each answers to, such as `lora_config.r` and `r`, and writing them back."""

import difflib
import os
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from finetune.config.other_names import ACCEPTED, DIFFERENT, RENAMED
from finetune.config.schema import GROUPS, Settings
from finetune.errors import InputError

TOP_LEVEL_GROUP = "train_config"

FIELDS: dict[str, FieldInfo] = {name: field for name, field in Settings.model_fields.items() if name not in GROUPS} | {
    f"{group}.{name}": field for group, section in GROUPS.items() for name, field in section.model_fields.items()
}

_ALIASES = {f"fsdp_config.{name}": name for name in ("mixed_precision", "use_fp16", "checkpoint_type", "optimizer")}


def full_name(typed: str, known: Collection[str] = FIELDS) -> str:
    """The name among `known` that a typed name means. A command knows its own flags, and perhaps the settings."""
    name = typed.replace("-", "_")
    if name in known:
        return name
    if not all(setting in known for setting in FIELDS):
        raise InputError(f"This command has no flag --{typed}. {_suggestion(name, known)}")
    name = name.removeprefix(f"{TOP_LEVEL_GROUP}.")
    name = _ALIASES.get(name, name)
    if name in FIELDS or name in ACCEPTED:
        return name
    if name in DIFFERENT:
        raise InputError(f"There is no setting --{typed}. {DIFFERENT[name]}.")
    for group in GROUPS:
        if f"{group}.{name}" in FIELDS:
            return f"{group}.{name}"
    if name in GROUPS:
        example = next(iter(GROUPS[name].model_fields))
        raise InputError(f"--{name} is a group of settings. Name one of them, as in --{name}.{example}.")
    raise InputError(f"There is no setting --{typed}. {_suggestion(name, [*known, 'config'])}")


def full_names(typed: Iterable[str], known: Collection[str] = FIELDS) -> list[str]:
    """All that are unknown are refused at once."""
    names, refusals = [], []
    for each in typed:
        try:
            names.append(full_name(each, known))
        except InputError as error:
            refusals.append(str(error))
    if refusals:
        raise InputError("\n".join(dict.fromkeys(refusals)))
    return names


def may_stand_alone(name: str, field: FieldInfo) -> bool:
    """Whether the flag, without a value, means true."""
    declared = field.annotation
    return declared is bool or "true" in get_args(declared) or name in ("mixed_precision", "quantization")


def _suggestion(name: str, known: Collection[str]) -> str:
    spellings = {full.rpartition(".")[2]: full for full in known} | {full: full for full in known}
    spellings |= {theirs: ours for theirs, ours in RENAMED.items() if ours in known}
    spellings |= {name: name for name in ACCEPTED if name not in RENAMED and "lr" in known}
    nearest = difflib.get_close_matches(name, spellings, n=1, cutoff=0.7)
    return f"Did you mean --{spellings[nearest[0]]}?" if nearest else "--help all lists the flags."


def flat_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dumped settings under their full names."""
    flat = {name: value for name, value in values.items() if name not in GROUPS}
    return flat | {f"{group}.{name}": value for group in GROUPS for name, value in values.get(group, {}).items()}


def given_values(settings: Settings) -> dict[str, Any]:
    return flat_values(settings.model_dump(exclude_unset=True)) | settings.python_objects


def nested_values(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, _, key = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[key] = value
    return nested


def as_flags(values: Mapping[str, Any]) -> str:
    """For a shell. After an equals sign, a value that starts with a dash is not taken for a flag."""
    typed = {name: as_typed(value) for name, value in values.items()}
    return " ".join(f"--{name}{'=' if text[:1] == '-' else ' '}{shlex.quote(text)}" for name, text in typed.items())


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = list(map(str, value))
        return repr(items) if any("," in item or item != item.strip() for item in items) else ",".join(items)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def resume_command(settings: Settings, output_dir: str) -> str:
    """A command that continues the run. What a config or a launcher said is spelled out, so it needs neither."""
    if settings.python_objects:
        return f"repeat the call with output_dir={output_dir!r}, resume_from_checkpoint='auto'"
    spent = {"deepspeed", "overwrite_output_dir", "dist_checkpoint_root_folder", "dist_checkpoint_folder"}
    given = settings.model_dump(exclude_unset=True, exclude=spent)
    flags = as_flags(flat_values(given) | {"output_dir": output_dir, "resume_from_checkpoint": "auto"})
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    local = int(os.environ.get("LOCAL_WORLD_SIZE", processes))
    if processes == 1:
        program = (
            shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "finetune" else f"{_program('python')} -m finetune"
        )
        return f"{program} {flags}"
    nodes = f" --nnodes {processes // local} --rdzv_backend c10d --rdzv_endpoint HOST:PORT" if local < processes else ""
    return f"{_program('torchrun')} --nproc_per_node {local}{nodes} -m finetune {flags}"


def _program(name: str) -> str:
    """By its whole path, if the environment that is running is not the one on PATH."""
    own = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(own):
        return name
    return shlex.quote(str(own) if own.exists() else sys.executable if name == "python" else name)
