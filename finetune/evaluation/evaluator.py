"""Scoring a model on a run's evaluation data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from finetune.config.schema import Settings
from finetune.data.encoding.encoder import Question
from finetune.data.encoding.vision import Media, at_positions
from finetune.data.loader import BatchLoader
from finetune.data.samples import Samples
from finetune.evaluation.generation import Generator
from finetune.evaluation.loss import evaluation_loss
from finetune.evaluation.metrics import answer_scores, summary
from finetune.model.scorers import Scorer
from finetune.parallel.layout import Runner
from finetune.parallel.world import World
from finetune.tracking.records import History


@dataclass(frozen=True)
class Evaluator:
    scorer: Scorer
    runner: Runner
    generator: Generator
    loader: BatchLoader
    settings: Settings
    world: World

    def loss(self, between_chunks: Callable[[], None] = lambda: None) -> float:
        """`between_chunks` may raise, to give the evaluation up."""
        limit = self.settings.max_eval_step
        return evaluation_loss(self.scorer, self.runner, self.loader, limit, self.world, between_chunks)

    def answers(self) -> list[str]:
        """The model's answers to the first `generation_samples` rows."""
        asked = range(len(self._prompts_and_references()))
        questions = [question_of(self.loader.dataset, index, self.loader.media(index)) for index in asked]
        return self.generator.answers(questions, self.settings.max_new_tokens)

    def metrics(self, loss: float, answers: list[str]) -> dict[str, float]:
        """The content of eval_metrics.json."""
        references = [self.generator.text(reference) for _, reference in self._prompts_and_references()]
        return summary(loss, answer_scores(answers, references))

    def comparison(self, history: History, answers: list[str]) -> dict[str, Any]:
        """The untrained model's scores and answers beside these. A run resumed with other rows may have none."""
        text = self.generator.text
        rows = [
            {"prompt": text(prompt), "reference": text(reference), "after": answer}
            for (prompt, reference), answer in zip(self._prompts_and_references(), answers, strict=True)
        ]
        before = history.answers_before[: len(rows)] if len(history.answers_before) >= len(rows) else []
        for row, answer in zip(rows, before, strict=False):
            row["before"] = answer
        return {
            "before": self.metrics(history.eval_losses[0], before) if 0 in history.eval_losses else {},
            "answers": rows,
        }

    def _prompts_and_references(self) -> list[tuple[list[int], list[int]]]:
        samples = self.loader.dataset
        return [samples.prompt_and_answer(i) for i in range(min(self.settings.generation_samples, len(samples)))]


def question_of(samples: Samples, index: int, media: Media) -> Question:
    prompt, _ = samples.prompt_and_answer(index)
    return Question(prompt, at_positions(media, slice(len(prompt))))
