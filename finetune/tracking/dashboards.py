"""Sending the records to wandb and TensorBoard. Each is imported only when asked for, and neither can end training."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from finetune.config.schema import Settings
from finetune.config.training_settings import WandbSettings
from finetune.errors import first_line
from finetune.tracking.folder import RunFolder
from finetune.tracking.records import EvalRecord, History, Record, StepRecord, Tracker, with_perplexity
from finetune.tracking.run_files import EVENT_FILES

log = logging.getLogger(__name__)

_OF_A_COMPLETION = ("kind", "place", "prompt", "completion", "reward", "truncated")


@contextmanager
def dashboards(
    settings: Settings, folder: RunFolder, description: Mapping[str, Any], history: History
) -> Iterator[list[Tracker]]:
    wanted: dict[str, Callable[[], _Dashboard]] = {}
    if settings.use_wandb:
        wanted["wandb"] = lambda: _Wandb(settings.wandb_config, folder, description["settings"])
    if settings.use_tensorboard:
        wanted["TensorBoard"] = lambda: _TensorBoard(folder.path, history)
    with ExitStack() as stack:
        yield [stack.enter_context(_Guarded(name, start)) for name, start in wanted.items()]


def _scalars(record: Record) -> dict[str, float]:
    """Under llama-cookbook's names, where it has one."""
    if isinstance(record, EvalRecord):
        scores = with_perplexity(record.eval_loss, record.figures)
        scores |= {} if record.eval_score is None else {"eval_score": record.eval_score}
        return {key.replace("_", "/", 1): value for key, value in scores.items()}
    values = {
        "epoch": record.epoch,
        "loss": record.loss,
        "learning_rate": record.learning_rate,
        "grad_norm": record.grad_norm,
        "tokens_per_second": record.tokens / record.seconds,
        **record.figures,
    }
    return {f"train/{name}": value for name, value in values.items() if value is not None}


class _Dashboard(Tracker, Protocol):
    def close(self, finished: bool) -> None: ...


class _Wandb:
    def __init__(self, options: WandbSettings, folder: RunFolder, settings: dict[str, Any]) -> None:
        import wandb

        self._table = wandb.Table
        self._run = wandb.init(
            **options.model_dump(exclude_defaults=True),
            id=os.environ.get("WANDB_RUN_ID") or folder.run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or folder.path.resolve().name,
            dir=folder.path,
            config=settings,
            reinit="create_new",  # a notebook's own run is left alone
            settings=wandb.Settings(console="off"),
        )
        # wandb's own step cannot go back, and a resumed run may.
        self._run.define_metric("*", step_metric="train/step")

    def record(self, record: Record) -> None:
        logged: dict[str, Any] = {"train/step": record.step, **_scalars(record)}
        if isinstance(record, StepRecord) and record.completions:
            rows = [[record.step, *map(each.get, _OF_A_COMPLETION)] for each in record.completions]
            logged["train/completions"] = self._table(columns=["step", *_OF_A_COMPLETION], data=rows)
        self._run.log(logged)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class _TensorBoard:
    """The events are written anew from the history, so that each step stands once after a resume."""

    def __init__(self, folder: Path, history: History) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        for earlier in folder.glob(EVENT_FILES):
            earlier.unlink()
        path = folder / EVENT_FILES.replace("*", f"{time.time():.6f}")
        path.parent.mkdir(exist_ok=True)
        self._event = Event
        self._writer = RecordWriter(path.open("wb", buffering=0))
        self._write(file_version="brain.Event:2")
        for record in history.records:
            self.record(record)

    def record(self, record: Record) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(record).items()]
        self._write(step=record.step, summary={"value": values})

    def close(self, finished: bool) -> None:
        self._writer.close()

    def _write(self, **content: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **content).SerializeToString())


class _Guarded:
    """A dashboard that is given up at its first failure."""

    def __init__(self, name: str, start: Callable[[], _Dashboard]) -> None:
        self._name = name
        self._dashboard: _Dashboard | None = None
        with self._guard():
            self._dashboard = start()

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._dashboard:
            with self._guard():
                self._dashboard.close(finished=error_type is None)

    def record(self, record: Record) -> None:
        if self._dashboard:
            with self._guard():
                self._dashboard.record(record)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"{self._name} failed, and the run goes on without it: {first_line(error)}")
            failed, self._dashboard = self._dashboard, None
            if failed:
                with suppress(Exception):
                    failed.close(finished=False)
