"""The user's functions that see each step and evaluation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from finetune.parallel.world import World
from finetune.tracking.records import Record, as_line

Callback = Callable[[dict[str, Any]], Any]


class Callbacks:
    def __init__(self, functions: Sequence[Callback], world: World) -> None:
        self._functions, self._world = functions, world
        self._asked_to_stop = self.have_stopped = False

    def record(self, record: Record) -> None:
        for function in self._functions:
            # Only a truth value counts, since a function that writes or logs may return anything.
            said = function(as_line(record))
            self._asked_to_stop |= isinstance(said, bool | np.bool_) and bool(said)

    def is_enough(self) -> bool:
        """One rank's wish ends the run on all."""
        self.have_stopped = bool(self._functions) and any(self._world.gather(self._asked_to_stop))
        return self.have_stopped
