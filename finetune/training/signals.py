"""Turning SIGTERM and Ctrl-C into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
