"""`--use_profiler`: a trace of a few steps, from each process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from torch.profiler import profile, record_function

from finetune.errors import first_line
from finetune.parallel.world import World

log = logging.getLogger(__name__)

_STEPS_SKIPPED, _STEPS_TRACED = 3, 3


class Profiler:
    """Of a run that is too short to skip its first steps, the last ones are traced."""

    def __init__(self, steps: range, folder: Path, world: World) -> None:
        self._steps = steps[: _STEPS_SKIPPED + _STEPS_TRACED][-_STEPS_TRACED:]
        self._folder = folder
        self._rank = world.rank
        self._running: profile | None = None
        self._started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write()
        if not self._started:
            log.warning("--use_profiler wrote no trace, since the run ended before the steps to trace.")

    @contextmanager
    def measuring(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._started:
            self._running, self._started = profile(record_shapes=True, profile_memory=True), True
            self._running.start()
        with record_function(f"step {step}"):
            yield
        if step + 1 not in self._steps:
            self._write()

    def _write(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        running.stop()
        path = self._folder / f"rank{self._rank}.step{self._steps[0]}.pt.trace.json"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")  # torch reports a file that it cannot open only in its own log
            running.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            log.warning(f"Cannot write the trace {path}: {first_line(error)}. Choose another --profiler_dir.")
        else:
            log.info(f"Wrote the trace {path}.")
