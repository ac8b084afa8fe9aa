"""What a run's folder says, whether or not the run has finished."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.errors import InputError, first_line
from finetune.tracking.folder import FORMAT_VERSION

_ANSWERS_SHOWN = 30


@dataclass(frozen=True)
class StoredRun:
    name: str
    description: dict[str, Any]  # run.json
    steps: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    final: dict[str, Any]  # eval_metrics.json
    comparison: dict[str, Any]  # the newest result of `finetune evaluate`
    answers: list[dict[str, Any]]


def read_run(folder: Path, name: str) -> StoredRun:
    try:
        description = dict(json.loads((folder / "run.json").read_bytes()))
    except FileNotFoundError:
        raise InputError(f"{folder} has no run.json. Give the --output_dir of a run.") from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {folder / 'run.json'}: {first_line(error)}. Use an intact copy.") from error
    if description.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder / 'run.json'} is not in format {FORMAT_VERSION}. Upgrade finetune to read it.")
    records = list(_lines(folder / "metrics.jsonl"))
    # An evaluation from before the run was resumed or replaced is of another model.
    began = (folder / "run.json").stat().st_mtime
    later = [path for path in sorted(folder.glob("evaluations/*/evaluation.json")) if path.stat().st_mtime >= began]
    comparison = _object(later[-1]) if later else {}
    source = later[-1].parent if comparison.get("generated") else folder
    answers = [row for row in _lines(source / "predictions.jsonl") if "after" in row][:_ANSWERS_SHOWN]
    return StoredRun(
        name=name,
        description=description,
        steps=[record for record in records if "learning_rate" in record],
        evaluations=[record for record in records if "eval_loss" in record],
        final=_object(folder / "eval_metrics.json"),
        comparison=comparison,
        answers=answers,
    )


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    """A kill may have cut the last line short."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        yield from map(json.loads, file)


def _object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
