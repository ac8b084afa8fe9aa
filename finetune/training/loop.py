"""The one loop. It is handed built objects, and knows no device, adapter or layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from finetune.data.loader import BatchLoader
from finetune.tracking.records import EvalRecord, History, Record, Tracker
from finetune.training.step import TrainingStep


@dataclass(frozen=True)
class Cadence:
    """When things happen, in optimizer steps."""

    total_steps: int
    steps_per_epoch: int
    eval_steps: int

    def evaluates_after(self, step: int) -> bool:
        periods = filter(None, (self.steps_per_epoch, self.eval_steps))
        return step == self.total_steps or any(step % period == 0 for period in periods)


def train(
    step: TrainingStep,
    loader: BatchLoader,
    evaluate: Callable[[], float] | None,
    cadence: Cadence,
    history: History,
    trackers: Sequence[Tracker],
) -> None:
    """Run the steps that `history` does not hold yet."""

    def report(record: Record) -> None:
        for tracker in (history, *trackers):
            tracker.record(record)

    def evaluate_if_due() -> None:
        done = history.steps_done
        if evaluate and cadence.evaluates_after(done) and done not in history.eval_losses:
            report(EvalRecord(done, evaluate()))

    evaluate_if_due()
    for index in range(history.steps_done, cadence.total_steps):
        report(step(loader, index))
        evaluate_if_due()
