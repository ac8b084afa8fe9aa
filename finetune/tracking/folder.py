"""A run's folder: whether it may be used, and the records in it."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.tracking.records import Record

FORMAT_VERSION = 1

# What a run writes. Overwriting removes these and nothing else: a stale adapter_config.json or weight index
# would make `from_pretrained` load the earlier model.
_RUN_FILES = (
    "run.json",
    "metrics.jsonl",
    "eval_metrics.json",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter_config.json",
    "adapter_model.safetensors",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates",
)


class RunFolder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = False
        self.path = Path(settings.output_dir).expanduser() if settings.output_dir else _new_path(settings.model_name)

    def check(self) -> None:
        """Refuse a folder that cannot be written, or not without losing something."""
        existing = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            problem = "is not writable" if existing.is_dir() else "is not a folder"
            raise InputError(f"Cannot write to {self.path}: {existing} {problem}. Choose another --output_dir.")
        settings = self._settings
        inputs = {
            "model_name": settings.model_name,
            "tokenizer_name": settings.tokenizer_name,
        }
        for flag, name in inputs.items():
            if name and self.path.exists() and Path(name).expanduser().resolve() == self.path.resolve():
                raise InputError(f"--output_dir is the folder of --{flag}, which would be lost. Choose another.")
        taken = self._run_files()
        if taken and not settings.overwrite_output_dir:
            raise InputError(
                f"{self.path} already holds a run or a model ({taken[0].name}). "
                "Choose another --output_dir, or add --overwrite_output_dir to replace it."
            )

    @contextmanager
    def claimed(self, description: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder against other runs. The first time, clear it and write run.json."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Choose another --output_dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from error
        with lock:
            if not self._started:
                self.check()
                for stale in self._run_files():
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
                self.write_json("run.json", {"format_version": FORMAT_VERSION, **description})
                self._started = True
            yield

    def record(self, record: Record) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(record), allow_nan=False) + "\n")

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        partial.replace(self.path / name)

    def _run_files(self) -> list[Path]:
        return [path for pattern in _RUN_FILES for path in self.path.glob(pattern)]


def _new_path(model_name: str) -> Path:
    stem = f"{Path(model_name).expanduser().resolve().name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())
