"""The object that `finetune.prepare` returns."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

from finetune.config.command_line import resume_command
from finetune.config.schema import Settings
from finetune.errors import InputError, Stopped
from finetune.evaluation.evaluator import Evaluator
from finetune.evaluation.generation import Generator
from finetune.export.final_model import save_final_model
from finetune.model.building import BuiltModel
from finetune.model.hub import quiet_transformers
from finetune.run.inputs import Inputs
from finetune.tracking.folder import RunFolder
from finetune.tracking.progress import ProgressDisplay
from finetune.tracking.records import History, Tracker, tokens_per_second
from finetune.training.allocator import memory_retained
from finetune.training.loop import Loop
from finetune.training.signals import stop_requests

log = logging.getLogger(__name__)


class Run:
    """A fine-tuning run, ready to train. On several processes, all of them call each method."""

    def __init__(
        self,
        *,
        settings: Settings,
        built: BuiltModel,
        inputs: Inputs,
        loop: Loop,
        history: History,
        generator: Generator,
        evaluator: Evaluator | None,
        folder: RunFolder,
        description: dict[str, Any],
    ) -> None:
        self.model = built.model
        self.tokenizer = inputs.tokenizer
        self.train_dataloader = loop.loader
        self.eval_dataloader = evaluator.loader if evaluator else None
        self.optimizer = loop.step.optimizer
        self.scheduler = loop.step.scheduler
        self._settings = settings
        self._embeddings_grew = built.embeddings_grew
        self._encoder = inputs.encoder
        self._processor = inputs.processor
        self._prompt_format = inputs.prompt_format
        self._loop = loop
        self._world = loop.step.world
        self._history = history
        self._generator = generator
        self._evaluator = evaluator
        self._folder = folder
        self._description = description

    def train(self) -> dict[str, Any]:
        """Run the steps that remain, save the model, and return the results.

        On Ctrl-C or SIGTERM it finishes the step, saves a checkpoint and raises a `KeyboardInterrupt`.
        """
        history, world = self._history, self._world
        with self._tracked() as trackers, stop_requests(world.size == 1) as signals:
            if self._evaluator and not history.steps_done:
                history.answers_before = self._evaluator.answers()
            display = ProgressDisplay(self._loop.cadence.total_steps, history.steps_done, self._settings.logging_steps)
            with display.shown(), memory_retained(world.device):
                finished = self._loop.run(history, [*trackers, display], lambda: bool(signals))
            if not finished:
                command = resume_command(self._settings, str(self._folder.path))
                when = (
                    f"after step {history.steps_done}, which is saved"
                    if history.steps_done
                    else "before the first step"
                )
                raise Stopped(f"Stopped {when}. To go on:\n  {command}")
            started = time.perf_counter()
            if self._settings.save_model:
                with quiet_transformers():
                    save_final_model(
                        self.model,
                        self._processor,
                        self._prompt_format,
                        self._folder.path,
                        self._embeddings_grew,
                        world,
                    )
            return {
                **history.epoch_averages(),
                "avg_checkpoint_time": fmean([*self._loop.checkpoints.seconds_stalled, time.perf_counter() - started]),
                "steps": history.steps_done,
                "tokens_per_second": tokens_per_second(history.steps),
                "output_dir": str(self._folder.path),
                **self._final_evaluation(),
            }

    def evaluate(self) -> dict[str, float]:
        """The keys of eval_metrics.json, for the model as it is now."""
        if self._evaluator is None:
            raise InputError("This run has no evaluation data. Give eval_dataset, and leave run_validation on.")
        return self._evaluator.metrics(self._evaluator.loss(), self._evaluator.answers())

    def generate(self, prompt: str | Mapping[str, Any] | Sequence[Any], max_new_tokens: int | None = None) -> str:
        """The model's greedy answer to a text, a row's cells or a list of messages, asked as in training."""
        limit = max_new_tokens or self._settings.max_new_tokens
        return self._generator.answers([self._encoder.prompt(self._prompt_format, prompt)], limit)[0]

    @contextmanager
    def _tracked(self) -> Iterator[list[Tracker]]:
        with ExitStack() as stack:
            claim = self._folder.claimed(self._description, self._history)
            attempt = self._world.on_main(lambda: stack.enter_context(claim))
            self._world.on_each(lambda: self._folder.check_shared(attempt))
            yield [self._folder] if self._world.is_main else []

    def _final_evaluation(self) -> dict[str, Any]:
        if self._evaluator is None:
            return {}
        answers = self._evaluator.answers()
        after = self._evaluator.metrics(self._history.eval_losses[self._history.steps_done], answers)
        self._world.on_main(lambda: self._folder.write_json("eval_metrics.json", after))
        comparison = self._evaluator.comparison(self._history, answers)
        if after["eval_loss"] > comparison["before"].get("eval_loss", after["eval_loss"]):
            log.warning("The evaluation loss is higher than before training. Try a lower --lr or fewer --num_epochs.")
        return after | comparison
