"""Signs of life from an evaluation, which can take as long as the training."""

import logging
from datetime import timedelta
from time import monotonic

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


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
