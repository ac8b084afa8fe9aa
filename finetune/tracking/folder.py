"""A run's folder: whether it may be used, and the records in it."""

import itertools
import json
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.config.dataset_names import exists, expanded, listed, split_function
from finetune.config.flags import flat_values
from finetune.config.load import check_writable
from finetune.config.roles import Role, flags_with
from finetune.config.schema import Settings
from finetune.errors import InputError, TrainingError
from finetune.files import remove_abandoned_staging, remove_folder, write_durably
from finetune.tracking.records import History, Record, StepRecord, as_line
from finetune.tracking.run_files import (
    COMPLETIONS,
    EVENT_FILES,
    RESULTS,
    TRACE_FILES,
    WEIGHTS,
    checkpoints_in,
    data_matching,
    is_checkpoint,
    lines_in,
    matching,
    own_and_foreign,
    recorded_names,
    stored_run,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_MODEL_FILES = ("config.json", "adapter_config.json")
_SECONDS_FOR_SHARED_STORAGE = 60


class RunFolder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        resumed = _resumed_folder(settings)
        self.path = expanded(settings.run_folder) if settings.run_folder else resumed or _new_path(settings)
        # Whether what the folder holds is this run's own past.
        self.continues = resumed is not None and resumed.resolve() == self.path.resolve()
        self.run_id = ""  # set when the folder is claimed, and the same for all attempts of a run
        self._last_seen = self._progress()
        self._described: dict[str, Any] = {}

    def check(self) -> None:
        """Refuse a folder that cannot be written, or not without losing something."""
        check_writable(self.path, "output_dir")
        settings, (own, foreign) = self._settings, own_and_foreign(self.path)
        at_risk = [path.resolve() for path in (*own, *foreign)]
        for flag, path in _input_paths(settings):
            is_model = path.resolve() == self.path.resolve() and not flag.endswith("dataset")
            if is_model or any(map(path.resolve().is_relative_to, at_risk)):
                raise InputError(f"--output_dir holds the files of --{flag}, which would be lost. Choose another.")
        if self.continues:
            return
        if own and not settings.overwrite_output_dir:
            resume = "add --resume_from_checkpoint auto to continue it, " if not settings.resume_from_checkpoint else ""
            raise InputError(
                f"{self.path} already holds a run ({own[0].name}). "
                f"Choose another --output_dir, {resume}or add --overwrite_output_dir to replace it."
            )
        if foreign:
            names = ", ".join(str(path.relative_to(self.path)) for path in foreign[:10])
            raise InputError(
                f"{self.path} already holds a run or a model, or files with such names: {names}. No run of finetune's "
                "wrote them there, so they are never replaced. Choose another --output_dir, or move them away."
            )

    def start_afresh(self) -> None:
        """With no checkpoint to go on from, an attempt that left no result may be repeated in place."""
        has_result = any((self.path / name).exists() for name in (*_MODEL_FILES, "eval_metrics.json"))
        self.continues = self.continues and self._attempt() is not None and not has_result
        self.check()

    @contextmanager
    def claimed(self, description: Mapping[str, Any], history: History) -> Iterator[str]:
        """Hold the folder against other runs, and bring it to the point of `history`. Yields this attempt's id."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Choose another --output_dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from error
        with lock:
            self.check()
            if self.continues and self._progress() != self._last_seen:
                raise InputError(
                    f"Another run has written to {self.path} since this one read it. Start this one again."
                )
            attempt = secrets.token_hex(8)
            self.run_id = (self.continues and self._stored("run_id")) or attempt
            ids = {"run_id": self.run_id, "attempt": attempt}
            with self._writing():
                for leftover in self.path.glob(".checkpoint-*.partial"):
                    shutil.rmtree(leftover)
                remove_abandoned_staging(self.path)
                if not self.continues:
                    self._remove_earlier_run()
                elif history.steps_done < description["plan"]["steps"]:
                    self._retire_results()
                logs = {EVENT_FILES: self._settings.use_tensorboard, TRACE_FILES: self._settings.use_profiler}
                logs[COMPLETIONS] = self._settings.reads_prompts
                earlier = recorded_names(stored_run(self.path)) if self.continues else []
                self._described = {"format_version": FORMAT_VERSION, **ids, **description, "files": earlier}
                self._set_aside_checkpoints(after=history.steps_done)
                self._claim(["run.json", "metrics.jsonl", *filter(logs.get, logs)])
                write_durably(self.path / "metrics.jsonl", "".join(map(_line, history.records)))
                if logs[COMPLETIONS]:
                    kept = (line for line in lines_in(self.path / COMPLETIONS) if line["step"] <= history.steps_done)
                    write_durably(self.path / COMPLETIONS, "".join(json.dumps(line) + "\n" for line in kept))
            self.continues = True
            try:
                yield attempt
            finally:
                self._last_seen = self._progress()

    def check_shared(self, attempt: str) -> None:
        """Every rank writes its shards here, and the first has to find them."""
        if not seen_in_time(lambda: self._attempt() == attempt):
            raise InputError(f"Not all nodes see the same {self.path}. Put --output_dir on shared storage.")

    def record(self, record: Record) -> None:
        with self._writing(), (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_line(record))
        if isinstance(record, StepRecord) and record.completions:
            with self._writing(), (self.path / COMPLETIONS).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps({"step": record.step, **each}) + "\n" for each in record.completions)

    def record_final_model(self, step: int, saved: bool) -> None:
        """The next attempt's run.json lacks this entry, until that attempt has finished too."""
        self._described["final_model"] = {"step": step, "saved": saved}
        with self._writing():
            self._write_description()

    def make_room_for_model(self, names: list[str]) -> None:
        """A resumed run replaces its earlier model, whose shards may have other names."""
        own, _ = own_and_foreign(self.path)
        for stale in matching(self.path, (*_MODEL_FILES, *WEIGHTS)):  # from the first on, it no longer loads
            if stale in own:
                stale.unlink()
        self._claim(names)

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self._write(name, json.dumps(content, indent=2, allow_nan=False) + "\n")

    def write_lines(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def _write(self, name: str, text: str) -> None:
        with self._writing():
            self._claim([name])
            write_durably(self.path / name, text)

    def _claim(self, names: list[str]) -> None:
        """Record files before they are written. What someone else has put in their place is set aside."""
        own = matching(self.path, self._described["files"])
        for path in (self.path / name for name in names):
            if path.exists() and path not in own and not (path.name == "run.json" and stored_run(self.path)):
                log.warning(f"This run did not write {path}, so it is renamed to {_set_aside(path).name}.")
        self._described["files"] = sorted({*self._described["files"], *names})
        self._write_description()

    def _write_description(self) -> None:
        write_durably(self.path / "run.json", json.dumps(self._described, indent=2, allow_nan=False) + "\n")

    def _remove_earlier_run(self) -> None:
        """run.json stays until it is replaced, so that after a kill the rest is still known to be ours."""
        for stale in own_and_foreign(self.path)[0]:
            if stale.name != "run.json":
                remove_folder(stale) if stale.is_dir() and not stale.is_symlink() else stale.unlink()

    def _attempt(self) -> str | None:
        return self._stored("attempt")

    def _stored(self, key: str) -> str | None:
        stored: str | None = stored_run(self.path).get(key)
        return stored

    def _progress(self) -> tuple[str | None, list[int]]:
        return self._attempt(), list(checkpoints_in(self.path))

    def _retire_results(self) -> None:
        for path in set(matching(self.path, RESULTS)) & set(own_and_foreign(self.path)[0]):
            path.unlink()
        if any((self.path / name).exists() for name in _MODEL_FILES):
            log.info(f"The model at the top of {self.path} stays the earlier one until this run saves its own.")

    def _set_aside_checkpoints(self, after: int) -> None:
        """Later checkpoints belong to a future that is now rewritten, and `auto` must not find them."""
        for step, path in checkpoints_in(self.path).items():
            if step > after:
                log.info(f"Renamed {path} to {_set_aside(path).name}. Delete it once it is not needed.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self.path}: {error.strerror}. Checkpoints are intact. If the disk is full, "
                "free some space, and run again with --resume_from_checkpoint auto."
            ) from error


def seen_in_time(is_there: Callable[[], bool]) -> bool:
    """A network file system may take a while to show what another host has written."""
    deadline = time.monotonic() + _SECONDS_FOR_SHARED_STORAGE
    while not is_there():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def _input_paths(settings: Settings) -> Iterator[tuple[str, Path]]:
    """The files and folders that a run reads, each with its flag."""
    values = flat_values(settings.model_dump(mode="json"))
    splits = ("train_split", "test_split") if "grammar_dataset" in values["dataset"] else ()
    named = [(flag, values[flag]) for flag in (*sorted(flags_with(Role.PATH)), *splits, "chat_template", "deepspeed")]
    named.append(("custom_dataset.file", split_function(settings.custom_dataset.file or "")[0]))
    yield from ((flag, expanded(name)) for flag, name in named if name and exists(name))
    for flag in ("dataset", "eval_dataset"):
        for name in listed(values[flag]):
            yield from ((flag, path) for path in ([expanded(name)] if exists(name) else data_matching(name)))


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.superseded{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def _line(record: Record) -> str:
    return json.dumps(as_line(record), allow_nan=False) + "\n"


def _resumed_folder(settings: Settings) -> Path | None:
    request = settings.run_folder if settings.resume_from_checkpoint == "auto" else settings.resume_from_checkpoint
    if request is None:
        return None
    path = expanded(request)
    if settings.resume_from_checkpoint == "auto" or not is_checkpoint(path):
        return path
    # A checkpoint that was copied out of its run lies in a folder that is not ours to write.
    run = path.parent if path.name else path.absolute().parent
    is_output_dir = settings.run_folder and run.resolve() == expanded(settings.run_folder).resolve()
    return run if is_output_dir or (run / "run.json").exists() else None


def _new_path(settings: Settings) -> Path:
    model = expanded(settings.model_name).resolve().name
    return Path("runs", f"{model}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
