"""Opening a stored run: the folder that holds its trained weights, and what is known of it."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig

from finetune.config.dataset_names import RECIPES, exists, expanded, listed
from finetune.config.flags import FIELDS, flat_values
from finetune.config.roles import Role, flags_with
from finetune.config.schema import LoadingSettings
from finetune.data.prompt_format import FILE_NAME, PromptFormat
from finetune.errors import InputError
from finetune.model.loading import loading
from finetune.parallel.world import World
from finetune.private_apis import optional_file
from finetune.runs.base_model import BaseRecord
from finetune.runs.checkpoints import MANIFEST, TRAINER_STATE, find_checkpoint
from finetune.tracking.folder import FORMAT_VERSION
from finetune.tracking.run_files import (
    ADAPTERS_FILES,
    best_trial,
    checkpoint_path,
    checkpoints_in,
    is_checkpoint,
    read_json,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    path: Path
    is_checkpoint: bool  # otherwise a model or an adapter, as from_pretrained reads it
    run: dict[str, Any]  # as in run.json; empty for a folder that no run wrote
    prompt_format: PromptFormat | None
    records: list[dict[str, Any]]  # the lines of metrics.jsonl that led to these weights

    @property
    def steps(self) -> int:
        return max((record["step"] for record in self.records), default=0)

    @property
    def was_formatted(self) -> bool:
        return bool(self.run.get("settings", {}).get("formatting_func"))

    def settings(self, roles: Role) -> dict[str, Any]:
        """The run's flags with these roles, by their full names, as far as they are not the defaults."""
        values = flat_values(self.run.get("settings", {}))
        if not self.run and (record := self.base):  # an exported adapter
            values = {"rope_scaling": record.rope_scaling}
        return {
            name: value
            for name, value in values.items()
            if name in flags_with(roles)
            and (tuple(value) if isinstance(value, list) else value) != FIELDS[name].default
        }

    def adapter(self) -> PeftConfig | None:
        """As it was trained, with its token rows. The oldest checkpoints have only the settings that led to it."""
        if self.is_checkpoint:
            return PeftConfig.from_peft_type(**self.run["adapter"]) if "adapter" in self.run else None
        if not (self.path / "adapter_config.json").is_file():
            return None
        with loading("adapter", str(self.path)):
            config: PeftConfig = PeftConfig.from_pretrained(str(self.path))
        config.inference_mode = False  # so that what was trained requires a gradient
        return config

    @property
    def base(self) -> BaseRecord | None:
        return BaseRecord.model_validate(self.run["model"]) if self.run else BaseRecord.beside(self.path)

    def check_base_exists(self, name: str) -> None:
        """A folder's name that is left over could pass for a Hub id. `name` is the one that the run stored."""
        adapter = None if self.is_checkpoint else self.adapter()
        places = (self.base and self.base.name, adapter and adapter.base_model_name_or_path, name)
        folder = next((str(place) for place in places if place and str(place).startswith(("/", ".", "~"))), None)
        if folder and not expanded(name).is_dir():
            raise InputError(
                f"{self.path} builds on the model in the folder {folder}, which is missing. "
                "If it has moved, say where with --model_name."
            )

    def check_base(self, base: LoadingSettings) -> None:
        if (record := self.base) and not record.matches_files(base):
            was = self.run["settings"]["model_name"] if self.run else record.name
            raise InputError(
                f"The weights or the config of {base.model_name} differ from those that {self.path} was trained on "
                f"(--model_name {was}). Give a copy of those files as --model_name."
            )

    def check_tokenizer(self, settings: LoadingSettings, is_given: bool) -> None:
        """With another one, the trained weights would stand for other tokens."""
        record, name = self.base, settings.tokenizer_name or settings.model_name
        if is_own := expanded(name).absolute() in (self.path.absolute(), self.path.absolute().parent):
            name = self.run.get("settings", {}).get("tokenizer_name") or settings.model_name
            if not (expanded(name) / "tokenizer_config.json").is_file():
                return
        if record and not record.matches_tokenizer(name, settings):
            finding = f"The tokenizer of {name} differs from the one that {self.path} was trained with."
            if not (is_own or is_given):
                raise InputError(f"{finding} Give a copy of that one as --tokenizer_name.")
            log.warning(f"{finding} The copy that the run saved is used." if is_own else finding)

    def saved_tokenizer(self) -> Path | None:
        """The folder with the run's own tokenizer. A checkpoint has none, but the run's final model may."""
        folder = self.path.absolute().parent if self.is_checkpoint else self.path
        with suppress(InputError, LookupError):
            is_own = not self.is_checkpoint or read_json(folder / "run.json")["data"] == self.run["data"]
            if is_own and (folder / "tokenizer_config.json").is_file():
                return folder
        if "custom_dataset" in listed(self.run.get("settings", {}).get("dataset")):
            log.warning("If the run's custom dataset changed the tokenizer, give the changed one as --tokenizer_name.")
        return None


def open_run(request: str) -> StoredRun:
    """A run's folder gives its final model, or its newest complete checkpoint if that is further on.

    A sweep's folder stands for its best trial.
    """
    path = best_trial(expanded(request)) or expanded(request)
    if is_checkpoint(path):
        return _checkpoint(path)
    markers = [path / name for name in ("adapter_config.json", "config.json") if (path / name).is_file()]
    if not markers and not checkpoints_in(path):
        raise InputError(f"{path} holds no model and no checkpoint. Give a run's folder, or one of its checkpoints.")
    final = read_json(path / "run.json").get("final_model") if (path / "run.json").exists() else None
    if final and final["saved"] and markers:
        saved = _saved_model(path)
        return replace(saved, records=[record for record in saved.records if record["step"] <= final["step"]])
    outdated = f"The model at the top of {path} is from before the run was resumed, so a checkpoint is taken."
    if final and checkpoint_path(path, final["step"]).exists():
        if markers:
            log.warning(outdated)
        is_newest = final["step"] == max(checkpoints_in(path))  # then a damaged one is passed over
        return _checkpoint(path if is_newest else checkpoint_path(path, final["step"]), final["step"])
    if not markers:
        return _checkpoint(path)
    saved = _saved_model(path)
    if _is_outdated(saved, markers[0]):
        log.warning(outdated)
        return _checkpoint(path)
    return saved


def open_adapter_on_hub(name: str) -> StoredRun | None:
    """None for a whole model, which is loaded by its name."""
    with loading("model", name):
        if optional_file(name, "config.json") or not (config := optional_file(name, "adapter_config.json")):
            return None
        for file in ADAPTERS_FILES:  # they land beside it
            optional_file(name, file)
    return _saved_model(Path(config).parent)


def _checkpoint(path: Path, final_step: int | None = None) -> StoredRun:
    found = find_checkpoint(str(path), path, World(0, 1, torch.device("cpu")))
    assert found is not None
    run = _with_paths_from_here(found.manifest.run)
    if found.path != path and found.manifest.step < (final_step or run["plan"]["steps"]):
        log.warning(
            f"The run has not finished: {found.path} is at step {found.manifest.step} of {run['plan']['steps']}."
        )
    prompt_format = PromptFormat.of(run["data"]["prompt_format"], found.path / MANIFEST)
    return StoredRun(found.path, True, run, prompt_format, read_json(found.path / TRAINER_STATE)["log_history"])


def _saved_model(path: Path) -> StoredRun:
    run = _with_paths_from_here(read_json(path / "run.json")) if (path / "run.json").exists() else {}
    if run and run.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path / 'run.json'} is not in format {FORMAT_VERSION}. Upgrade finetune to read it.")
    prompt_format = None
    if (path / FILE_NAME).exists():
        prompt_format = PromptFormat.of(read_json(path / FILE_NAME), path / FILE_NAME)
    elif run:
        prompt_format = PromptFormat.of(run["data"]["prompt_format"], path / "run.json")
    records = []
    with suppress(OSError, ValueError):  # a kill may have cut the last line short
        for line in (path / "metrics.jsonl").read_bytes().splitlines() if run else ():
            records.append(json.loads(line))
    return StoredRun(path, False, run, prompt_format, records)


def _with_paths_from_here(run: dict[str, Any]) -> dict[str, Any]:
    """The run's relative paths start where it ran. If nothing is there any more, they may have moved along with it."""
    home = Path(run.get("working_directory", ""))
    if home.absolute() == Path.cwd() or "settings" not in run:
        return run

    def from_here(name: str) -> str:
        return str(home / name) if name not in RECIPES and exists(str(home / name)) else name

    def moved(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(f"{name}.{key}".lstrip("."), each) for key, each in value.items()}
        is_path = name in flags_with(Role.PATH) and isinstance(value, str)
        return ",".join(map(from_here, value.split(","))) if is_path else value

    return run | {"settings": moved("", run["settings"])}


def _is_outdated(saved: StoredRun, marker: Path) -> bool:
    """A resumed run leaves the earlier model in place until it has saved its own."""
    checkpoints = checkpoints_in(saved.path)
    if not saved.run or not checkpoints:
        return False
    planned = saved.run["plan"]["steps"]
    if saved.records and saved.steps < planned:
        return True
    last = checkpoints.get(planned, saved.path) / MANIFEST
    return last.exists() and last.stat().st_mtime > marker.stat().st_mtime
