"""Scores of single samples, their means, and how sure a difference between two models is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune.grading.metrics import AnswerScores
from finetune.tracking.records import with_perplexity

Floats = NDArray[np.float64]

_RESAMPLES = 2000


def summary(loss: float, figures: Mapping[str, float], of_answers: AnswerScores) -> dict[str, Any]:
    """The keys of eval_metrics.json."""
    return with_perplexity(loss, figures) | of_answers.summary()


@dataclass(frozen=True)
class Scores:
    losses: Floats  # each sample's, summed over its targets
    targets: Floats  # what that is divided by
    answers: list[str] = field(default_factory=list)
    of_answers: AnswerScores = field(default_factory=lambda: AnswerScores({}, {}))
    figures: dict[str, float] = field(default_factory=dict)  # the objective's
    of_rows: dict[str, Floats] = field(default_factory=dict)  # the same for each sample, and NaN where it has none

    def summary(self) -> dict[str, Any]:
        return summary(float(self.losses.sum() / self.targets.sum()), self.figures, self.of_answers)


def differences(tuned: Scores, base: Scores, seed: int) -> dict[str, dict[str, float]]:
    """Tuned minus base, with a 95% interval from resampling the samples, each with both of its scores."""
    found = {}
    if np.array_equal(tuned.targets, base.targets):  # a reward may apply to one model's answer, and not to the other's
        counted = tuned.targets > 0
        found["eval_loss"] = _interval((tuned.losses - base.losses)[counted], tuned.targets[counted], seed)
    for kind, scores in (tuned.of_rows | tuned.of_answers.each).items():
        changes = np.subtract(scores, (base.of_rows | base.of_answers.each).get(kind, np.nan))
        if len(changes := changes[~np.isnan(changes)]):
            found[kind] = _interval(changes, np.ones_like(changes), seed)
    return found


def _interval(changes: Floats, weights: Floats, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(changes), size=len(changes)) for _ in range(_RESAMPLES))
    low, high = np.percentile([changes[drawn].sum() / weights[drawn].sum() for drawn in draws], [2.5, 97.5])
    value = float(changes.sum() / weights.sum())
    return {"value": value, "low": float(low), "high": float(high), "samples": len(changes)}
