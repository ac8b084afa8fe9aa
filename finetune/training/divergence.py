"""Noticing a loss that runs away, and weights that must not be saved."""

import logging
import math
from collections import deque
from statistics import fmean

import torch

from finetune.data.loader import BatchLoader
from finetune.data.micro_batches import Share
from finetune.errors import TrainingError
from finetune.objectives.base import divide_step, passes_of
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import local_part
from finetune.tracking.records import EvalRecord, History, Record
from finetune.training.step import TrainingStep

log = logging.getLogger(__name__)

_GROWTH = 20
_STEPS_AVERAGED = 10
# No working model has such a weight. With it, the norms overflow to zero, and that gives a finite loss.
_LARGEST_WEIGHT = 1e8
_HARMLESS_RATE = 0.05  # AdamW moves a weight by about the rate
_REMEDY = "Lower --lr or add --gradient_clipping."


class LossWatch:
    """Warns once of a loss that is twenty times its lowest, and higher than at the start."""

    def __init__(self, history: History, should_fall: bool = True) -> None:
        self._should_fall = should_fall
        self._recent: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._first: dict[str, float] = {}
        self._lowest: dict[str, float] = {}
        self._is_high: dict[str, bool] = {}
        self._warns = False
        for record in history.records:
            self.record(record)
        self._warns = True

    @property
    def is_high(self) -> bool:
        return any(self._is_high.values())

    def record(self, record: Record) -> None:
        if isinstance(record, EvalRecord):
            self._judge("evaluation loss", record.step, record.eval_loss, record.eval_loss)
        elif record.loss is not None:
            self._recent.append(record.loss)
            self._judge("loss", record.step, record.loss, fmean(self._recent))

    def record_trial(self, step: int, loss: float) -> None:
        """One sample's loss varies too much to be compared with the lowest."""
        first = self._first.get("loss", loss)
        self._note("loss", step, loss, first, is_high=loss > _GROWTH * first > 0 or self._is_high.get("loss", False))

    def _judge(self, kind: str, step: int, loss: float, smoothed: float) -> None:
        first, lowest = self._first.setdefault(kind, loss), self._lowest.get(kind, loss)
        self._lowest[kind] = min(lowest, smoothed)
        self._note(kind, step, loss, lowest, is_high=loss > max(_GROWTH * lowest, first) and lowest > 0)

    def _note(self, kind: str, step: int, loss: float, before: float, is_high: bool) -> None:
        self._is_high[kind] = is_high and self._should_fall
        if self._is_high[kind] and self._warns:
            self._warns = False
            log.warning(f"At step {step} the {kind} has grown twentyfold, from {before:.4g} to {loss:.4g}. {_REMEDY}")


def check_weights(step: TrainingStep, loader: BatchLoader, history: History, watch: LossWatch, prunes: bool) -> None:
    """A step's loss is that of the weights before it, so those after it may be broken unseen.

    They are tried if their checkpoint would replace an earlier one, or if the step was large enough to break them.
    """
    done, world = history.steps_done, step.world
    trained = (local_part(each).detach() for each in step.forward.model.parameters() if each.requires_grad)
    ends = [end.float() for weight in trained if weight.numel() for end in weight.aminmax()]
    is_sound = not ends or bool((torch.stack(ends).abs() < _LARGEST_WEIGHT).all())
    finding = None if all(world.gather(is_sound)) else "have left the range in which a model works"
    is_due = done not in history.eval_losses and (prunes or history.steps[-1].learning_rate > _HARMLESS_RATE)
    if is_due and not finding and (loss := _trial_loss(step, loader, done - 1)) is not None:
        if math.isfinite(loss):
            watch.record_trial(done, loss)
        else:
            finding = f"give a loss of {loss}"
    if finding:
        raise TrainingError(f"After step {done} the weights {finding}, so they are not saved. {_REMEDY}")


def _trial_loss(step: TrainingStep, loader: BatchLoader, index: int) -> float | None:
    """On each rank's shortest group of that step."""
    groups = sorted(loader.share([index]).groups, key=lambda group: sum(len(each.input_ids) for each in group))
    forward, runner = step.forward, step.layout.runner
    # Without rollouts, the prompts alone show whether the model still computes.
    objective = step.objective if step.objective.has_falling_loss else Supervised(step.objective.settings)
    forward.model.eval()
    with torch.no_grad(), forward.active():
        divided = divide_step(Share(groups[:1], 0), objective, forward, runner.passes_wanted, step.world)
        if not divided.count:
            return None
        total = runner.evaluate(passes_of(divided.micro_batches, objective, forward))
    return sum(step.world.gather_over_data(total)) / divided.count
