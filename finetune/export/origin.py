"""From `--checkpoint` to the folder that holds the trained weights, and what is known of their run."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoints.finding import find_checkpoint
from finetune.checkpoints.manifest import MANIFEST, TRAINER_STATE
from finetune.config.sources import RECIPES, exists, expanded, listed
from finetune.data.prompt_format import FILE_NAME, PromptFormat
from finetune.errors import InputError, first_line
from finetune.parallel.world import World
from finetune.tracking.folder import FORMAT_VERSION, checkpoint_path, checkpoints_in, is_checkpoint

log = logging.getLogger(__name__)

_PATHS = {"model_name", "tokenizer_name", "from_peft_checkpoint", "dcp_path", "dataset", "eval_dataset", "data_path"}


@dataclass(frozen=True)
class Origin:
    path: Path
    is_checkpoint: bool  # otherwise a model or an adapter, as from_pretrained reads it
    run: dict[str, Any]  # as in run.json; empty for a folder that no run wrote
    prompt_format: PromptFormat | None
    records: list[dict[str, Any]]  # the lines of metrics.jsonl that led to these weights

    @property
    def steps(self) -> int:
        return max((record["step"] for record in self.records), default=0)

    def saved_tokenizer(self) -> Path | None:
        """The folder with the run's own tokenizer. A checkpoint has none, but the run's final model may."""
        folder = self.path.absolute().parent if self.is_checkpoint else self.path
        with suppress(InputError, LookupError):
            is_own = not self.is_checkpoint or _read_json(folder / "run.json")["data"] == self.run["data"]
            if is_own and (folder / "tokenizer_config.json").is_file():
                return folder
        if "custom_dataset" in listed(self.run.get("settings", {}).get("dataset")):
            log.warning("If the run's custom dataset changed the tokenizer, give the changed one as --tokenizer_name.")
        return None


def find_origin(request: str) -> Origin:
    """A run's folder gives its final model, or its newest complete checkpoint if that is further on."""
    path = expanded(request)
    if is_checkpoint(path):
        return _checkpoint(path)
    markers = [path / name for name in ("adapter_config.json", "config.json") if (path / name).is_file()]
    if not markers and not checkpoints_in(path):
        raise InputError(f"{path} holds no model and no checkpoint. Give a run's folder, or one of its checkpoints.")
    final = _read_json(path / "run.json").get("final_model") if (path / "run.json").exists() else None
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


def _checkpoint(path: Path, final_step: int | None = None) -> Origin:
    found = find_checkpoint(str(path), path, World(0, 1, torch.device("cpu")))
    assert found is not None
    run = _with_paths_from_here(found.manifest.run)
    if found.path != path and found.manifest.step < (final_step or run["plan"]["steps"]):
        log.warning(
            f"The run has not finished: {found.path} is at step {found.manifest.step} of {run['plan']['steps']}."
        )
    prompt_format = PromptFormat.of(run["data"]["prompt_format"], found.path / MANIFEST)
    return Origin(found.path, True, run, prompt_format, _read_json(found.path / TRAINER_STATE)["log_history"])


def _saved_model(path: Path) -> Origin:
    run = _with_paths_from_here(_read_json(path / "run.json")) if (path / "run.json").exists() else {}
    if run and run.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path / 'run.json'} is not in format {FORMAT_VERSION}. Upgrade finetune to read it.")
    prompt_format = None
    if (path / FILE_NAME).exists():
        prompt_format = PromptFormat.of(_read_json(path / FILE_NAME), path / FILE_NAME)
    elif run:
        prompt_format = PromptFormat.of(run["data"]["prompt_format"], path / "run.json")
    records = []
    with suppress(OSError, ValueError):  # a kill may have cut the last line short
        for line in (path / "metrics.jsonl").read_bytes().splitlines() if run else ():
            records.append(json.loads(line))
    return Origin(path, False, run, prompt_format, records)


def _with_paths_from_here(run: dict[str, Any]) -> dict[str, Any]:
    """The run's relative paths start where it ran. If nothing is there any more, they may have moved along with it."""
    home = Path(run.get("working_directory", ""))
    if home.absolute() == Path.cwd() or "settings" not in run:
        return run

    def from_here(name: str) -> str:
        return str(home / name) if name not in RECIPES and exists(str(home / name)) else name

    def moved(values: dict[str, Any], group: str = "") -> dict[str, Any]:
        groups = {key: moved(value, key) for key, value in values.items() if isinstance(value, dict)}
        names = {"train_split", "test_split"} if group == "grammar_dataset" else _PATHS
        paths = {key: values[key] for key in values.keys() & names if isinstance(values[key], str)}
        return values | groups | {key: ",".join(map(from_here, value.split(","))) for key, value in paths.items()}

    return run | {"settings": moved(run["settings"])}


def _is_outdated(saved: Origin, marker: Path) -> bool:
    """A resumed run leaves the earlier model in place until it has saved its own."""
    checkpoints = checkpoints_in(saved.path)
    if not saved.run or not checkpoints:
        return False
    planned = saved.run["plan"]["steps"]
    if saved.records and saved.steps < planned:
        return True
    last = checkpoints.get(planned, saved.path) / MANIFEST
    return last.exists() and last.stat().st_mtime > marker.stat().st_mtime


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Use an intact copy.") from error
