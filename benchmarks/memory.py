"""The peak of a process's anonymous memory, on Linux. Pages of a mapped file belong to the page cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Peak:
    before: int
    total: int

    @property
    def growth(self) -> int:
        return self.total - self.before


def _allocated() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@contextmanager
def peak_allocation() -> Iterator[Peak]:
    peak, done = Peak(_allocated(), 0), threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            peak.total = max(peak.total, _allocated())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak.total = max(peak.total, _allocated())
