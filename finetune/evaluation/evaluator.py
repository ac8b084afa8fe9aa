"""Scoring a model on held-out samples."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from finetune.config.training_settings import EvaluationSettings
from finetune.data.loader import BatchLoader, in_runs, segments_of
from finetune.data.micro_batches import Group, Segment, cut_by_budget
from finetune.data.samples import Samples
from finetune.data.schedule import Span
from finetune.data.tokenizing.vision import Media
from finetune.errors import TrainingError
from finetune.evaluation.answering import HeldOutAnswers
from finetune.evaluation.metrics import Floats, summary
from finetune.forward.base import Forward
from finetune.objectives.base import Figures, Objective, divide_step, passes_of
from finetune.objectives.scoring import SequenceScorer
from finetune.parallel.layout import Runner
from finetune.parallel.world import World
from finetune.tracking.progress import Tally
from finetune.tracking.records import EvalRecord, History

_SAMPLES_AT_ONCE = 32


class HeldOutLoss(Protocol):
    def __call__(self, between_chunks: Callable[[], None] = ...) -> tuple[float, Figures]:
        """Also the objective's figures. `between_chunks` may raise, to give the evaluation up."""


@dataclass(frozen=True)
class ObjectiveLoss:
    objective: Objective
    forward: Forward
    runner: Runner
    loader: BatchLoader
    steps: range
    world: World

    def loss(self, between_chunks: Callable[[], None] = lambda: None) -> tuple[float, Figures]:
        forward, objective, world = self.forward, self.objective, self.world
        total, count, sums, tally = 0.0, 0, [], Tally(len(self.steps), "batches evaluated")
        objective.begin(self.loader, self.steps, SequenceScorer(forward, self.runner, world))
        forward.model.eval()
        with torch.no_grad(), forward.active():
            for some in in_runs(self.steps):
                between_chunks()
                divided = divide_step(self.loader.share(some), objective, forward, self.runner.passes_wanted, world)
                total += self.runner.evaluate(passes_of(divided.micro_batches, objective, forward))
                count += divided.count
                sums.append(objective.own_sums(world.device))
                tally.add(len(some))
        if not count:
            raise TrainingError("The evaluated rows hold no target token. Raise --max_eval_step or --context_length.")
        loss = sum(world.gather_over_data(total)) / count
        if not math.isfinite(loss):
            raise TrainingError(
                f"The evaluation loss is {loss}. Before step 1, that means damaged weights or an fp16 overflow: "
                "try --mixed_precision no. Later, lower --lr or add --gradient_clipping."
            )
        figures = objective.figures(torch.stack(sums).sum(0), world)()
        return loss, {f"eval_{name}": value for name, value in figures.items()}


@dataclass(frozen=True)
class Evaluator:
    loss: HeldOutLoss
    answering: HeldOutAnswers

    def answers(self) -> list[str]:
        return self.answering.answers()

    def record(self, step: int, between_chunks: Callable[[], None], known: list[str] | None = None) -> EvalRecord:
        """`known` has the model's answers, if it has given them already."""
        rows = self.answering.rows
        loss, figures = self.loss(between_chunks)
        if rows.metrics.best_key is None:
            return EvalRecord(step, loss, figures)
        answers, key = known or self.answers(), rows.metrics.best_key
        # Once, since a user's function may not give all ranks the same, and they have to decide alike.
        score = self.answering.generator.world.on_main(lambda: rows.scores(answers).summary().get(key))
        return EvalRecord(step, loss, figures, score)

    def metrics(self, loss: float, figures: Mapping[str, float], answers: list[str]) -> dict[str, Any]:
        """The content of eval_metrics.json."""
        return summary(loss, figures, self.answering.rows.scores(answers))

    def comparison(self, history: History, answers: list[str]) -> dict[str, Any]:
        """The untrained model's scores and answers beside these. A run resumed with other rows may have none."""
        rows = [self.answering.rows.row(index) | {"after": answer} for index, answer in enumerate(answers)]
        before = history.answers_before[: len(rows)] if len(history.answers_before) >= len(rows) else []
        for row, answer in zip(rows, before, strict=False):
            row["before"] = answer
        first = history.evaluations.get(0)
        return {"before": self.metrics(first.eval_loss, first.figures, before) if first else {}, "answers": rows}


def evaluated_steps(loader: BatchLoader, settings: EvaluationSettings) -> range:
    """Each is one batch."""
    return range(loader.schedule.steps_per_epoch)[: settings.max_eval_step or None]


def sample_losses(
    forward: Forward, samples: Samples, media: Callable[[int], Media], longest: int, device: torch.device
) -> tuple[Floats, Floats]:
    """Each sample's summed loss, and its number of targets. Every rank computes all of them."""
    losses, targets = np.zeros(len(samples)), samples.column("target_count").astype(np.float64)
    tally = Tally(len(samples), "samples scored")
    forward.model.eval()
    with torch.no_grad(), forward.active():
        for first in range(0, len(samples), _SAMPLES_AT_ONCE):
            indices = range(first, min(first + _SAMPLES_AT_ONCE, len(samples)))
            groups = [group for index in indices for group in _pieces(samples, index, media(index), longest)]
            for segments in cut_by_budget(groups, forward.token_budget * forward.ranks, 1, forward.least_saving):
                for segment, log_prob in zip(segments, _sequence_log_probs(forward, segments, device), strict=True):
                    losses[segment.sample] -= log_prob
            tally.add(len(indices))
    if not np.isfinite(losses).all():
        where = samples.where(int(np.isfinite(losses).argmin()))
        raise TrainingError(f"The loss of {where} is not finite. Try --mixed_precision no, or an earlier checkpoint.")
    return losses, targets


def _sequence_log_probs(forward: Forward, segments: list[Segment], device: torch.device) -> list[float]:
    batch = forward.micro_batch(segments, device)
    of_tokens = forward.log_probs(batch).cpu().double()[: sum(batch.target_counts)]
    if len(segments) > 1 and not of_tokens.isfinite().all():  # a NaN passes through attention's mask to other samples
        return [_sequence_log_probs(forward, [segment], device)[0] for segment in segments]
    return [float(own.sum()) for own in of_tokens.split(batch.target_counts)]


def _pieces(samples: Samples, index: int, media: Media, longest: int) -> list[Group]:
    """Only concat packing leaves a sample longer than the context."""
    length = int(samples.lengths[index])
    spans = (Span(index, start, min(start + longest, length)) for start in range(0, length, longest))
    return [group for span in spans if (group := segments_of(samples, span, media))]
