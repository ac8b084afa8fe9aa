"""The object that `finetune.prepare` returns."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from finetune.config.schema import Settings
from finetune.data.encoding import Encoder
from finetune.data.loader import BatchLoader
from finetune.errors import InputError
from finetune.evaluation.generation import Generator, rouge
from finetune.evaluation.loss import evaluation_loss
from finetune.export.final_model import save_final_model
from finetune.tracking.folder import RunFolder
from finetune.tracking.progress import ProgressDisplay
from finetune.tracking.records import History, Tracker, perplexity, tokens_per_second
from finetune.training.allocator import memory_retained
from finetune.training.loop import Cadence, train
from finetune.training.step import TrainingStep

log = logging.getLogger(__name__)


class Run:
    """A fine-tuning run, ready to train."""

    def __init__(
        self,
        *,
        settings: Settings,
        encoder: Encoder,
        train_dataloader: BatchLoader,
        eval_dataloader: BatchLoader | None,
        step: TrainingStep,
        cadence: Cadence,
        generator: Generator,
        folder: RunFolder,
        description: dict[str, Any],
        embeddings_grew: bool,
    ) -> None:
        self.model = step.scorer.model
        self.tokenizer = encoder.tokenizer
        self.train_dataloader = train_dataloader
        self.eval_dataloader = eval_dataloader
        self.optimizer = step.optimizer
        self.scheduler = step.scheduler
        self._settings = settings
        self._encoder = encoder
        self._step = step
        self._world = step.world
        self._cadence = cadence
        self._generator = generator
        self._folder = folder
        self._description = description
        self._embeddings_grew = embeddings_grew
        self._history = History()
        self._answers_before: list[str] = []

    def train(self) -> dict[str, Any]:
        """Run the steps that remain, save the model, and return the results."""
        history, cadence = self._history, self._cadence
        with self._recorded() as trackers, memory_retained(self._world.device):
            if not history.steps_done:
                self._answers_before = self._answers()
            display = ProgressDisplay(cadence.total_steps, history.steps_done, self._settings.logging_steps)
            with display.shown():
                evaluate = self._eval_loss if self.eval_dataloader else None
                train(self._step, self.train_dataloader, evaluate, cadence, history, [*trackers, display])
            started = time.perf_counter()
            if self._settings.save_model:
                self._world.on_main(self._save)
            return {
                **history.epoch_averages(),
                "avg_checkpoint_time": time.perf_counter() - started,
                "steps": history.steps_done,
                "tokens_per_second": tokens_per_second(history.steps),
                "output_dir": str(self._folder.path),
                **self._before_and_after(),
            }

    def evaluate(self) -> dict[str, float]:
        """The keys of eval_metrics.json, for the model as it is now."""
        return self._metrics(self._eval_loss(), self._answers())

    def generate(self, prompt: str, max_new_tokens: int | None = None) -> str:
        """The model's greedy answer to a dialogue, which is put into the prompt format of training."""
        limit = max_new_tokens or self._settings.max_new_tokens
        return self._generator.answers(self._encoder.prompts([prompt]), limit)[0]

    @contextmanager
    def _recorded(self) -> Iterator[list[Tracker]]:
        with ExitStack() as stack:
            self._world.on_main(lambda: stack.enter_context(self._folder.claimed(self._description)))
            yield [self._folder] if self._world.is_main else []

    def _save(self) -> None:
        save_final_model(self.model, self.tokenizer, self._folder.path, self._embeddings_grew)

    def _eval_loss(self) -> float:
        if self.eval_dataloader is None:
            raise InputError("This run has no evaluation data. Give eval_dataset, and leave run_validation on.")
        return evaluation_loss(self._step.scorer, self.eval_dataloader, self._settings.max_eval_step, self._world)

    def _questions(self) -> list[tuple[list[int], list[int]]]:
        if self.eval_dataloader is None:
            return []
        samples = self.eval_dataloader.dataset
        return [samples.prompt_and_answer(i) for i in range(min(self._settings.generation_samples, len(samples)))]

    def _answers(self) -> list[str]:
        return self._generator.answers([prompt for prompt, _ in self._questions()], self._settings.max_new_tokens)

    def _metrics(self, loss: float, answers: list[str]) -> dict[str, float]:
        metrics = {"eval_loss": loss, "eval_perplexity": perplexity(loss)}
        if answers:
            metrics |= rouge(answers, [self._generator.text(reference) for _, reference in self._questions()])
        return metrics

    def _before_and_after(self) -> dict[str, Any]:
        losses = self._history.eval_losses
        if not losses:
            return {}
        answers = self._answers()
        after = self._metrics(losses[self._history.steps_done], answers)
        self._world.on_main(lambda: self._folder.write_json("eval_metrics.json", after))
        if after["eval_loss"] > losses[0]:
            log.warning("The evaluation loss is higher than before training. Try a lower --lr or fewer --num_epochs.")
        text = self._generator.text
        compared = [
            {"prompt": text(prompt), "reference": text(reference), "before": before, "after": answer}
            for (prompt, reference), before, answer in zip(
                self._questions(), self._answers_before, answers, strict=True
            )
        ]
        return {**after, "before": self._metrics(losses[0], self._answers_before), "answers": compared}
