"""The one loop. It is handed built objects, and knows no device, adapter or layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from finetune.checkpoints.writer import CheckpointWriter
from finetune.data.loader import BatchLoader
from finetune.tracking.records import EvalRecord, History, Record, Tracker
from finetune.training.step import TrainingStep


@dataclass(frozen=True)
class Cadence:
    """When things happen, in optimizer steps."""

    total_steps: int
    steps_per_epoch: int
    eval_steps: int
    save_steps: int
    save_each_epoch: bool

    def evaluates_after(self, step: int) -> bool:
        return self._ends_epoch(step) or _is_multiple(step, self.eval_steps)

    def saves_after(self, step: int) -> bool:
        return (self.save_each_epoch and self._ends_epoch(step)) or _is_multiple(step, self.save_steps)

    def _ends_epoch(self, step: int) -> bool:
        return step == self.total_steps or _is_multiple(step, self.steps_per_epoch)


@dataclass(frozen=True)
class Loop:
    step: TrainingStep
    loader: BatchLoader
    evaluate: Callable[[Callable[[], None]], float] | None
    checkpoints: CheckpointWriter
    cadence: Cadence

    def run(self, history: History, trackers: Sequence[Tracker], stop_requested: Callable[[], bool]) -> bool:
        """Run the steps that `history` does not hold yet. False if it was stopped, after saving a checkpoint."""

        def report(record: Record) -> None:
            for tracker in (history, *trackers):
                tracker.record(record)

        def stop_if_asked() -> None:
            # Signals and failed saves reach the ranks at different moments, and all must act at the same point.
            if any(self.step.world.gather(stop_requested() or self.checkpoints.failed)):
                raise _StopAsked

        def evaluate_if_due() -> None:
            done = history.steps_done
            if self.evaluate and self.cadence.evaluates_after(done) and done not in history.eval_losses:
                report(EvalRecord(done, self.evaluate(stop_if_asked)))

        self.step.rehearse()
        try:
            evaluate_if_due()
            for index in range(history.steps_done, self.cadence.total_steps):
                stop_if_asked()
                report(self.step(self.loader, index))
                evaluate_if_due()
                if self.cadence.saves_after(index + 1):
                    self.checkpoints.save(history)
        except _StopAsked:
            # A launcher allows only seconds, so an unfinished evaluation is left to the resumed run.
            self.checkpoints.save(history)
            return False
        finally:
            self.checkpoints.wait()
        return True


class _StopAsked(Exception):
    pass


def _is_multiple(step: int, period: int) -> bool:
    return bool(period) and step % period == 0
