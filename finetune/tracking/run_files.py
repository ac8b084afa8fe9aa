"""Which files in a folder a run wrote. Only those may be deleted, and none of them is data."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from finetune.config.dataset_names import expanded, glob_matches
from finetune.errors import InputError, first_line

EVENT_FILES = "tensorboard/events.out.tfevents.*"
TRACE_FOLDER = "profile"
TRACE_FILES = f"{TRACE_FOLDER}/rank*.pt.trace.json"
SWEEP = "sweep.json"
COMPLETIONS = "completions.jsonl"
RESULTS = ("eval_metrics.json", "predictions.jsonl")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")

_WHOLE_MODEL = ("config.json", *WEIGHTS)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "base_model.json")
_BESIDE_WEIGHTS = (
    *("generation_config.json", "prompt_format.json", "processor_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"),
)
ADAPTERS_FILES = (*_ADAPTER, *_BESIDE_WEIGHTS[:-1], "adapter_model.bin", "special_tokens_map.json", "added_tokens.json")
# transformers 4 wrote these, and `from_pretrained` would mix them into a model of ours.
_STILL_READ = (
    *("added_tokens.json", "special_tokens_map.json", "merges.txt", "vocab.json", "tokenizer.model"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
)
_RESERVED = (
    *("run.json", "metrics.jsonl", *RESULTS, *_WHOLE_MODEL, *_ADAPTER, *_BESIDE_WEIGHTS, *_STILL_READ),
    *(EVENT_FILES, TRACE_FILES),
)
_WRITTEN_LATER = ("report.html", "evaluations", "wandb", "tensorboard", TRACE_FOLDER)
_CHECKPOINT_NAME = re.compile(r"checkpoint-([1-9][0-9]*)")
_IN_A_CHECKPOINT = re.compile(r"checkpoint\.json|trainer_state\.json|\.metadata|__\d+_\d+\.distcp|\.DS_Store")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    named = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and path.is_dir()))


def is_checkpoint(path: Path) -> bool:
    """Also true of one that is renamed, or damaged."""
    return (path / "checkpoint.json").exists() or bool(
        _CHECKPOINT_NAME.fullmatch(path.name) and not (path / "run.json").exists()
    )


def is_only_a_checkpoint(path: Path) -> bool:
    """One of ours, perhaps damaged, into which nothing else was put."""
    names = {each.name for each in path.iterdir()} if path.is_dir() and not path.is_symlink() else set()
    is_ours = "checkpoint.json" in names or {".metadata", "trainer_state.json"} <= names
    return is_ours and all(map(_IN_A_CHECKPOINT.fullmatch, names))


def stored_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json, if that is ours and readable."""
    with suppress(OSError, ValueError, TypeError):
        run = dict(json.loads((folder / "run.json").read_bytes()))
        if {"format_version", "settings", "plan"} <= run.keys():
            return run
    return {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Use an intact copy.") from error


def best_trial(folder: Path) -> Path | None:
    """None unless it is a sweep's folder."""
    if not (folder / SWEEP).is_file():
        return None
    if not (best := read_json(folder / SWEEP).get("best")):
        raise InputError(f"The sweep in {folder} has not finished. Repeat its command, or give one of its trials.")
    return folder / Path(best).name


def lines_in(path: Path) -> Iterator[dict[str, Any]]:
    """A kill may have cut the last line short."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        yield from map(json.loads, file)


def recorded_names(run: dict[str, Any]) -> list[str]:
    """Names and patterns. The first release listed none, but its settings say what it wrote."""
    if not run or "files" in run:
        return list(run.get("files", ()))
    settings = run["settings"]
    model = (*(_ADAPTER if settings.get("use_peft") else _WHOLE_MODEL), *_BESIDE_WEIGHTS)
    by_setting = {
        "save_model": model,
        "run_validation": RESULTS[:1],
        "generation_samples": RESULTS[1:],
        "use_tensorboard": (EVENT_FILES,),
        "use_profiler": (TRACE_FILES,),
    }
    return ["run.json", "metrics.jsonl", *(name for key in by_setting if settings.get(key) for name in by_setting[key])]


def matching(folder: Path, names: Iterable[str]) -> list[Path]:
    """A damaged record cannot name anything outside its folder."""
    inside = (name for name in names if Path(name).name == name != ".." or name in (EVENT_FILES, TRACE_FILES))
    return list(dict.fromkeys(path for name in inside if name for path in sorted(folder.glob(name))))


def own_and_foreign(folder: Path) -> tuple[list[Path], list[Path]]:
    """What a run of ours wrote here, and what has such a name and came from elsewhere."""
    checkpoints = [*checkpoints_in(folder).values(), *sorted(folder.glob("checkpoint-*.superseded*"))]
    own = matching(folder, recorded_names(stored_run(folder))) + list(filter(is_only_a_checkpoint, checkpoints))
    return own, [path for path in (*matching(folder, _RESERVED), *checkpoints_in(folder).values()) if path not in own]


def without_results(paths: list[Path], root: Path) -> list[Path]:
    """Runs, exports and evaluations below `root` are left out whole. If `root` holds a run, only its files are."""
    run = stored_run(root)
    own = [*recorded_names(run), *_WRITTEN_LATER, "checkpoint-*"] if run else []

    @functools.cache
    def holds_results(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        is_evaluation = all((folder / name).is_file() for name in ("evaluation.json", "predictions.jsonl"))
        is_model = any((folder / name).is_file() for name in ("prompt_format.json", "checkpoint.json", SWEEP))
        return is_evaluation or is_model or bool(stored_run(folder)) or holds_results(folder.parent)

    def is_own(path: Path) -> bool:
        return path.is_relative_to(root) and any(fnmatchcase(path.relative_to(root).parts[0], name) for name in own)

    return [path for path in paths if not (holds_results(path.parent) or is_own(path))]


def data_matching(pattern: str) -> list[Path]:
    """A pattern that matches nothing but the results of runs means those."""
    root = Path(*itertools.takewhile(lambda part: not set(part) & set("*?["), expanded(pattern).parts))
    matches = glob_matches(pattern)
    return without_results(matches, root) or matches
