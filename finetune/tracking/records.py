"""What the loop reports. Each record is one line of metrics.jsonl."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from statistics import fmean
from typing import Any, Protocol


@dataclass(frozen=True)
class StepRecord:
    step: int
    epoch: int
    loss: float | None  # None if the step had no target token
    learning_rate: float
    grad_norm: float | None  # None if no update was made
    tokens: int
    target_tokens: int
    seconds: float
    figures: Mapping[str, float] = field(default_factory=dict)  # that only some runs have, such as the experts' load
    completions: Sequence[Mapping[str, Any]] = field(default=(), compare=False)  # lines of completions.jsonl


@dataclass(frozen=True)
class EvalRecord:
    step: int
    eval_loss: float
    figures: Mapping[str, float] = field(default_factory=dict)
    eval_score: float | None = None  # by --best_metric

    @property
    def rank(self) -> tuple[float, float]:
        """The lower, the better."""
        return (math.inf if self.eval_score is None else -self.eval_score), self.eval_loss


Record = StepRecord | EvalRecord


def as_line(record: Record) -> dict[str, Any]:
    line = asdict(record)
    figures = line.pop("figures")
    line.pop("completions", None)
    if line.get("eval_score", 0) is None:
        del line["eval_score"]
    return {**line, **figures}


def from_line(line: Mapping[str, Any]) -> Record:
    kind = EvalRecord if "eval_loss" in line else StepRecord
    own = {each.name for each in fields(kind)}
    figures = {name: value for name, value in line.items() if name not in own}
    return kind(**{name: line[name] for name in line if name in own}, figures=figures)


class Tracker(Protocol):
    def record(self, record: Record) -> None: ...


@dataclass
class History:
    """The records of a run so far."""

    records: list[Record] = field(default_factory=list)
    steps_done: int = 0
    answers_before: list[str] = field(default_factory=list)  # the untrained model's

    def copy(self) -> "History":
        return replace(self, records=list(self.records))

    def record(self, record: Record) -> None:
        self.records.append(record)
        self.steps_done = record.step

    @property
    def steps(self) -> list[StepRecord]:
        return [record for record in self.records if isinstance(record, StepRecord)]

    @property
    def eval_losses(self) -> dict[int, float]:
        return {step: record.eval_loss for step, record in self.evaluations.items()}

    @property
    def evaluations(self) -> dict[int, EvalRecord]:
        return {record.step: record for record in self.records if isinstance(record, EvalRecord)}

    @property
    def steps_from_best(self) -> list[int]:
        """The evaluated steps, the best first, and the earlier of equals. The untrained model is not among them."""
        evaluations = self.evaluations
        return sorted(filter(None, evaluations), key=lambda step: evaluations[step].rank)

    @property
    def best_step(self) -> int | None:
        return next(iter(self.steps_from_best), None)

    def epoch_averages(self) -> dict[str, float]:
        """llama-cookbook's results: means over the epochs, each covering the steps that ran."""
        epochs: dict[int, list[StepRecord]] = {}
        for step in self.steps:
            epochs.setdefault(step.epoch, []).append(step)
        eval_losses = self.eval_losses
        losses = {
            "train": [loss for steps in epochs.values() if (loss := mean_loss(steps)) is not None],
            "eval": [eval_losses[steps[-1].step] for steps in epochs.values() if steps[-1].step in eval_losses],
        }
        averages = {"avg_epoch_time": fmean(sum(step.seconds for step in steps) for steps in epochs.values())}
        for split, per_epoch in losses.items():
            if per_epoch:
                averages[f"avg_{split}_loss"] = fmean(per_epoch)
                averages[f"avg_{split}_prep"] = fmean(map(perplexity, per_epoch))
        return averages


def history_digest(records: Iterable[Mapping[str, Any]]) -> str:
    """Names the weights that these lines of metrics.jsonl led to. No two runs time their steps alike."""
    return hashlib.sha256(str([record["seconds"] for record in records if "seconds" in record]).encode()).hexdigest()


def mean_loss(steps: Sequence[StepRecord]) -> float | None:
    """The loss per target token over these steps."""
    targets = sum(step.target_tokens for step in steps)
    return sum((step.loss or 0.0) * step.target_tokens for step in steps) / targets if targets else None


def tokens_per_second(steps: Sequence[StepRecord]) -> float:
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)


def with_perplexity(loss: float, figures: Mapping[str, float]) -> dict[str, float]:
    """An objective that has figures of its own has a loss that is no cross-entropy."""
    return {"eval_loss": loss, **(figures or {"eval_perplexity": perplexity(loss)})}


def perplexity(loss: float) -> float:
    # Capped short of overflow: JSON has no infinity.
    return math.exp(min(loss, 700))
