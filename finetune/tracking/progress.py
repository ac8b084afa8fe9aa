"""Progress: a bar on a terminal or in a notebook, and plain log lines elsewhere."""

import html
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from time import monotonic
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from finetune.errors import InputError
from finetune.tracking.console import is_first_process, stderr
from finetune.tracking.records import EvalRecord, Record, StepRecord, mean_loss, perplexity, tokens_per_second
from finetune.tracking.report import report_html
from finetune.tracking.views import summary_text

log = logging.getLogger(__name__)


_SECONDS_BETWEEN_LINES = 20


_SECONDS_BETWEEN_UPDATES = 0.5


class ProgressDisplay:
    def __init__(self, total_steps: int, steps_done: int, logging_steps: int) -> None:
        self._total_steps = total_steps
        self._first_step = steps_done + 1
        self._logging_steps = logging_steps
        self._recent: deque[StepRecord] = deque(maxlen=logging_steps)
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=stderr,
            disable=not (is_first_process() and stderr.is_interactive and not stderr.is_jupyter),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._inline = InlineBar(total_steps) if is_first_process() and stderr.is_jupyter else None
        self._task = self._bar.add_task("", total=total_steps, completed=steps_done)

    @contextmanager
    def shown(self) -> Iterator["ProgressDisplay"]:
        if self._bar.disable:
            yield self
        else:
            with self._bar:
                yield self

    def record(self, record: Record) -> None:
        if isinstance(record, EvalRecord):
            loss = record.eval_loss
            others = _rewards(record.figures, "eval_") if record.figures else f"perplexity {perplexity(loss):.2f}"
            others += "" if record.eval_score is None else f"  metric {record.eval_score:.4g}"
            first = "" if "eval_reward" in record.figures else f"loss {loss:.4f}  "
            log.info(f"step {record.step}/{self._total_steps}  eval {first}{others}".rstrip())
            return
        self._recent.append(record)
        status = self._status(record)
        self._bar.update(self._task, completed=record.step, description=status)
        due = record.step % self._logging_steps == 0 or record.step in (self._first_step, self._total_steps)
        if self._inline:
            self._inline.update(record.step, status)
        elif self._bar.disable and due:
            log.info(f"step {record.step}/{self._total_steps}  {status}")

    def _status(self, last: StepRecord) -> str:
        loss = mean_loss(self._recent)
        left = timedelta(seconds=round(fmean(step.seconds for step in self._recent) * (self._total_steps - last.step)))
        load = f"busiest expert {busiest:.1f}x  " if (busiest := last.figures.get("busiest_expert")) else ""
        progress = f"loss {'-' if loss is None else f'{loss:.4f}'}  {_rewards(last.figures)}"
        if rewarded := [step.figures for step in self._recent if "reward" in step.figures]:
            progress = _rewards(
                {name: fmean(each[name] for each in rewarded) for name in ("reward", "completion_length")}
            )
        return f"epoch {last.epoch}  {progress}{load}{tokens_per_second(self._recent):,.0f} tokens/s  {left} left"


def _rewards(figures: Mapping[str, float], prefix: str = "") -> str:
    shown = {"reward_accuracy": "accuracy {:.0%}  ", "reward_margin": "margin {:.3f}  "}
    shown |= {"reward": "reward {:.3f}  ", "completion_length": "length {:.1f}  "}
    return "".join(text.format(figures[prefix + key]) for key, text in shown.items() if prefix + key in figures)


class Tally:
    """Says now and then how much is done. Short work says nothing."""

    def __init__(self, total: int, what: str) -> None:
        self._total, self._what, self._done = total, what, 0
        self._started = self._said = monotonic()

    def add(self, count: int) -> None:
        self._done, now = self._done + count, monotonic()
        if now - self._said >= _SECONDS_BETWEEN_LINES and self._done < self._total:
            self._said = now
            so_far = timedelta(seconds=round(now - self._started))
            log.info(f"{self._done:,}/{self._total:,} {self._what} in {so_far}")


class InlineBar:
    def __init__(self, total: int) -> None:
        self._total = total
        self._handle: Any = None
        self._next_update = 0.0

    def update(self, done: int, status: str) -> None:
        from IPython.display import display

        if time.monotonic() < self._next_update and done < self._total:
            return
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        text = f"step {done}/{self._total}  {status}"
        bar = f'<progress value="{done}" max="{self._total}"></progress> <code>{html.escape(text)}</code>'
        bundle = {"text/html": bar, "text/plain": text}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


class Results(dict[str, Any]):
    def _repr_html_(self) -> str | None:
        try:
            curves = report_html([self["output_dir"]], curves_only=True)
        except InputError:  # the folder is gone, and the notebook shows the dict
            return None
        return f"<pre>{html.escape(summary_text(self))}</pre>{curves}"
