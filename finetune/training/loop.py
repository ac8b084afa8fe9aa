"""The one loop. It is handed built objects, and knows no device, adapter or layout."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Protocol

from finetune.data.loader import BatchLoader
from finetune.errors import TrainingError
from finetune.runs.saving import CheckpointWriter
from finetune.tracking.records import EvalRecord, History, Record, StepRecord, Tracker
from finetune.training.divergence import LossWatch, check_weights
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

    def saves_after(self, step: int, is_last: bool = False) -> bool:
        return (self.save_each_epoch and (is_last or self._ends_epoch(step))) or _is_multiple(step, self.save_steps)

    def _ends_epoch(self, step: int) -> bool:
        return step == self.total_steps or _is_multiple(step, self.steps_per_epoch)


@dataclass(frozen=True)
class Selection:
    """What the evaluations decide. It follows from the history alone, so a resumed run decides the same."""

    patience: int  # 0 never stops
    keeps_best: bool
    pause: int | None = None  # a step after which the run is saved and left
    is_enough: Callable[[], bool] = bool  # by the user's callbacks, and the same on all ranks

    def ends_run(self, history: History) -> bool:
        """Only an evaluated step can be the last."""
        best, evaluated = history.best_step, history.eval_losses
        if not self.patience or best is None or history.steps_done not in evaluated:
            return False
        return sum(step > best for step in evaluated) >= self.patience

    def keeps_latest(self, history: History) -> bool:
        return self.keeps_best and history.best_step == history.steps_done


class Meter(Protocol):
    def measuring(self, step: int) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Loop:
    step: TrainingStep
    loader: BatchLoader
    evaluate: Callable[[int, Callable[[], None]], EvalRecord] | None
    checkpoints: CheckpointWriter
    cadence: Cadence
    read_steps: int  # how many the host may start before it waits for their figures

    def run(
        self,
        history: History,
        selection: Selection,
        trackers: Sequence[Tracker],
        meters: Sequence[Meter],
        stop_requested: Callable[[], bool],
    ) -> bool:
        """Run the steps that `history` does not hold yet. False if it was stopped, after saving a checkpoint."""

        watch = LossWatch(history, self.step.objective.has_falling_loss)

        def report(record: Record) -> None:
            watch.record(record)
            for tracker in (history, *trackers):
                tracker.record(record)

        def save() -> None:
            if history.steps_done:
                check_weights(self.step, self.loader, history, watch, prunes=bool(self.checkpoints.keep))
                self.checkpoints.save(history, prunes=not watch.is_high)

        unread: list[Callable[[], StepRecord]] = []

        def catch_up() -> None:
            reads = unread.copy()
            unread.clear()  # the steps after one that diverged did not happen
            for read in reads:
                report(read())

        def stop_if_asked() -> None:
            # Signals and failed saves reach the ranks at different moments, and all must act at the same point.
            if any(self.step.world.gather(stop_requested() or self.checkpoints.failed)):
                raise _StopAsked

        def evaluate_if_due(is_last: bool = False) -> bool:
            """True if there was an evaluation."""
            done = history.steps_done
            if not self.evaluate or not (is_last or self.cadence.evaluates_after(done)) or done in history.eval_losses:
                return False
            report(self.evaluate(done, stop_if_asked))
            return True

        self.step.rehearse()
        try:
            if evaluate_if_due() and selection.keeps_latest(history):
                save()
            first = started = history.steps_done
            ends = selection.ends_run(history) or started >= (selection.pause or math.inf)
            while started < self.cadence.total_steps and not ends:
                stop_if_asked()
                unread.append(self._measured_step(started, meters))
                started += 1
                pauses = started == selection.pause
                needed = pauses or self.cadence.evaluates_after(started) or self.cadence.saves_after(started)
                if not (needed or started == first + 1 or _is_multiple(started, self.read_steps)):
                    continue
                catch_up()
                evaluated = evaluate_if_due(ends := selection.is_enough())
                ends = ends or pauses or (evaluated and (selection.ends_run(history) or selection.is_enough()))
                due = pauses or self.cadence.saves_after(history.steps_done, is_last=ends)
                if due or (evaluated and selection.keeps_latest(history)):
                    save()
        except _StopAsked:
            # A launcher allows only seconds, so an unfinished evaluation is left to the resumed run.
            catch_up()
            save()
            return False
        except TrainingError:
            catch_up()
            raise
        finally:
            self.checkpoints.wait()
        return True

    def _measured_step(self, index: int, meters: Sequence[Meter]) -> Callable[[], StepRecord]:
        with ExitStack() as stack:
            for meter in meters:
                stack.enter_context(meter.measuring(index + 1))
            return self.step(self.loader, index)


class _StopAsked(Exception):
    pass


def _is_multiple(step: int, period: int) -> bool:
    return bool(period) and step % period == 0


@contextmanager
def stop_requests(second_interrupt_aborts: bool) -> Iterator[list[int]]:
    """Yields the signals received so far.

    Under a launcher, one key press can arrive twice, from the terminal and from the launcher, so it must not abort.
    """
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if second_interrupt_aborts and number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
