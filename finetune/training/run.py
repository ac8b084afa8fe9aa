"""The object that `finetune.prepare` returns."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from finetune.build import BuiltModel
from finetune.config.dataset_names import expanded
from finetune.config.flags import resume_command
from finetune.config.schema import Settings
from finetune.data.loader import BatchLoader
from finetune.data.prompt_format import PromptFormat
from finetune.data.tokenizing.encoder import Encoder
from finetune.errors import InputError, Stopped, TrainingError
from finetune.evaluation.evaluator import Evaluator
from finetune.export.formats import publish_run
from finetune.export.hub import open_repository
from finetune.export.pretrained import save_final_model
from finetune.generation.asking import Asking
from finetune.generation.generator import Generator
from finetune.model.cpu_memory import memory_retained
from finetune.model.loading import quiet_transformers
from finetune.runs.base_model import BaseRecord
from finetune.runs.resuming import bring_best_along, return_to_best
from finetune.tracking.dashboards import dashboards
from finetune.tracking.folder import RunFolder
from finetune.tracking.progress import ProgressDisplay, Results
from finetune.tracking.records import EvalRecord, History, Tracker, tokens_per_second
from finetune.tracking.report import write_report
from finetune.tracking.run_files import TRACE_FOLDER
from finetune.training.advice import advise
from finetune.training.callbacks import Callback, Callbacks
from finetune.training.loop import Loop, Meter, Selection, stop_requests
from finetune.training.profiling import FlopMeter, Profiler

log = logging.getLogger(__name__)


class Run(Asking):
    """A fine-tuning run, ready to train. On several processes, all of them call each method."""

    def __init__(
        self,
        *,
        settings: Settings,
        built: BuiltModel,
        encoder: Encoder,
        prompt_format: PromptFormat,
        loop: Loop,
        history: History,
        generator: Generator,
        evaluator: Evaluator | None,
        eval_dataloader: BatchLoader | None,
        folder: RunFolder,
        description: dict[str, Any],
        evaluator_of: Callable[[Any], Evaluator],
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__(generator, encoder, prompt_format, settings)
        self.model = built.model
        self.tokenizer = encoder.tokenizer
        self.train_dataloader = loop.loader
        self.eval_dataloader = eval_dataloader
        self.optimizer = loop.step.update.optimizer
        self.scheduler = loop.step.scheduler
        self._embeddings_grew = built.embeddings_grew
        self._processor = encoder.vision.processor if encoder.vision else encoder.tokenizer
        self._loop = loop
        self._world = loop.step.world
        self._history = history
        self._evaluator = evaluator
        self._folder = folder
        self._description = description
        self._evaluator_of = evaluator_of
        self._callbacks = callbacks
        self._saved_files: list[str] = []

    def train(self) -> dict[str, Any]:
        """Run the steps that remain, save the model, and return the results.

        On Ctrl-C or SIGTERM it finishes the step, saves a checkpoint and raises a `KeyboardInterrupt`.
        """
        settings, history, world = self._settings, self._history, self._world
        steps = range(history.steps_done + 1, self._loop.cadence.total_steps + 1)
        flop_meters = [FlopMeter(steps, settings.flop_counter_start, world)] if settings.flop_counter else []
        repository = settings.push_to_hub and world.on_main(lambda: open_repository(settings))
        with self._tracked() as trackers, stop_requests(world.size == 1) as signals:
            self._run_steps(steps, trackers, flop_meters, lambda: bool(signals))
            started = time.perf_counter()
            final_step = self._settle_final_model()
            results = {
                **history.epoch_averages(),
                "avg_checkpoint_time": fmean([*self._loop.checkpoints.seconds_stalled, time.perf_counter() - started]),
                "steps": history.steps_done,
                "final_step": final_step,
                "stopped_early": history.steps_done < self._loop.cadence.total_steps,
                "tokens_per_second": tokens_per_second(history.steps),
                **{key: value for meter in flop_meters for key, value in meter.results(history.steps).items()},
                "output_dir": str(self._folder.path),
                **self._final_evaluation(final_step),
            }
        advise(settings, self._loop.cadence.total_steps, results)
        return Results(results | (world.on_main(lambda: self._publish(repository)) if repository else {}))

    def evaluate(self, dataset: Any = None) -> dict[str, Any]:
        """The keys of eval_metrics.json, for the model as it is now. `dataset` stands in for the run's own rows."""
        evaluator = self._evaluator if dataset is None else self._evaluator_of(dataset)
        if evaluator is None:
            raise InputError("This run has no evaluation data. Give eval_dataset, and leave run_validation on.")
        return evaluator.metrics(*evaluator.loss(), evaluator.answers())

    def _publish(self, repository: str) -> dict[str, str]:
        try:
            return {"hub_url": publish_run(self._folder.path, self._saved_files, repository, self._settings)}
        except TrainingError as error:  # the results are still wanted
            log.warning(f"The upload to {repository} failed. The model is saved in {self._folder.path}.")
            return {"upload_error": str(error)}

    def _advance(self, part: float) -> EvalRecord:
        """Train up to this part of the steps, leave a checkpoint, and say how good it would be to end here."""
        history, last = self._history, math.ceil(part * self._loop.cadence.total_steps)
        assert self._evaluator
        with self._tracked() as trackers:
            with stop_requests(self._world.size == 1) as signals:
                self._run_steps(range(history.steps_done + 1, last + 1), trackers, [], lambda: bool(signals), last)
            if any(self._world.gather(bool(signals))):  # it came in the last step
                raise Stopped
            if (latest := history.evaluations.get(history.steps_done)) is None:
                # Kept out of the history, where it would sway early stopping and the best step.
                latest = self._evaluator.record(history.steps_done, lambda: None)
                for tracker in trackers:
                    tracker.record(latest)
        best = history.evaluations[history.best_step] if self._settings.keeps_best and history.best_step else latest
        return replace(min(latest, best, key=lambda record: record.rank), step=history.steps_done)

    @contextmanager
    def _tracked(self) -> Iterator[list[Tracker]]:
        with ExitStack() as stack:
            claim = self._folder.claimed(self._description, self._history)
            attempt = self._world.on_main(lambda: stack.enter_context(claim))
            self._world.on_each(lambda: self._folder.check_shared(attempt))
            trackers: list[Tracker] = []
            shown = dashboards(self._settings, self._folder, self._description, self._history)
            # The other ranks wait here, where a login to wandb may take its time.
            self._world.on_main(lambda: trackers.extend([self._folder, *stack.enter_context(shown)]))
            if self._world.is_main:
                stack.callback(self._write_report)  # also of a run that is stopped or fails
            yield trackers

    def _write_report(self) -> None:
        try:
            write_report([self._folder.path])
        except InputError as error:
            log.warning(f"No report is written. {error}")

    def _run_steps(
        self,
        steps: range,
        trackers: Sequence[Tracker],
        meters: Sequence[Meter],
        stop_requested: Callable[[], bool],
        pause: int | None = None,
    ) -> None:
        settings, history, world, folder = self._settings, self._history, self._world, self._folder.path
        if self._evaluator and not (history.steps_done or history.answers_before):
            history.answers_before = self._evaluator.answers()
        callbacks = Callbacks(self._callbacks, world)
        selection = Selection(settings.early_stopping_patience, settings.keeps_best, pause, callbacks.is_enough)
        if selection.keeps_best and (resumed := settings.resume_from_checkpoint) and resumed != "auto":
            world.on_main(lambda: bring_best_along(expanded(resumed), folder, history))
        total = self._loop.cadence.total_steps
        display = ProgressDisplay(total, history.steps_done, settings.logging_steps)
        with display.shown(), ExitStack() as stack:
            if "kept_memory" not in (settings.disable_optimizations or ()):
                stack.enter_context(memory_retained(world.device))
            if settings.use_profiler:
                traces = expanded(settings.profiler_dir) if settings.profiler_dir else folder / TRACE_FOLDER
                meters = [stack.enter_context(Profiler(steps, traces, world)), *meters]
            finished = self._loop.run(history, selection, [*trackers, display, callbacks], meters, stop_requested)
        if (kernels := self._loop.step.forward.kernels).compiles:
            log.info(f"Compiling took {kernels.seconds_compiling:.0f} s. Later runs find the kernels in the cache.")
        done = history.steps_done
        if not finished:
            when = f"after step {done}, which is saved" if done else "before the first step"
            raise Stopped(f"Stopped {when}. To go on:\n  {resume_command(settings, str(folder))}")
        if done < total and callbacks.have_stopped:
            log.info(f"Stopping after step {done}, as a callback asked.")
        elif done < total and selection.ends_run(history):
            log.info(f"Stopping early after step {done}: no evaluation has improved on step {history.best_step}.")

    def _settle_final_model(self) -> int:
        """Make the final model the one in memory, save it, and return its step."""
        settings, world, folder = self._settings, self._world, self._folder
        step = self._history.steps_done
        if settings.keeps_best:
            step = return_to_best(folder.path, self._history, self._loop.checkpoints.state, world)

        def record(staging: Path) -> None:
            if settings.use_peft:
                BaseRecord.model_validate(self._description["model"]).save(staging)
            self._saved_files = [path.name for path in staging.iterdir()]
            folder.make_room_for_model(self._saved_files)

        if settings.save_model:
            with quiet_transformers():
                save_final_model(
                    self.model,
                    self._processor,
                    self._prompt_format,
                    folder.path,
                    self._embeddings_grew,
                    world,
                    record,
                    settings,
                )
        world.on_main(lambda: folder.record_final_model(step, settings.save_model))
        return step

    def _final_evaluation(self, step: int) -> dict[str, Any]:
        if self._evaluator is None:
            return {}
        answers = self._evaluator.answers()
        final = self._history.evaluations[step]
        after = self._evaluator.metrics(final.eval_loss, final.figures, answers)
        comparison = self._evaluator.comparison(self._history, answers)
        before = (
            {"before": comparison["before"]} if final.figures or self._settings.metric or "classes" in after else {}
        )
        self._world.on_main(lambda: self._folder.write_json("eval_metrics.json", after | before))
        if answers:
            self._world.on_main(lambda: self._folder.write_lines("predictions.jsonl", comparison["answers"]))
        return after | comparison


# For a sweep. As methods, these would be a part of the public interface.
def advance(run: Run, part: float) -> EvalRecord:
    return run._advance(part)  # noqa: SLF001


def history_of(run: Run) -> History:
    return run._history  # noqa: SLF001
