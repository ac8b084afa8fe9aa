"""Log lines on stderr, from the first process only."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

stderr = Console(stderr=True, highlight=False, soft_wrap=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def is_first_process() -> bool:
    """Known from the launcher's environment, before any process group exists."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that data cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not is_first_process():
            return
        prefix = Text("warning: ", "yellow") if record.levelno >= logging.WARNING else Text()
        stderr.print(Text.assemble(prefix, printable(record.getMessage())))


@contextmanager
def muted(up_to: int) -> Iterator[None]:
    """For work that is done again, and has said what it has to say."""
    logger = logging.getLogger("finetune")
    level = logger.level
    logger.setLevel(max(up_to + 1, level))
    try:
        yield
    finally:
        logger.setLevel(level)


def start_logging() -> None:
    logger = logging.getLogger("finetune")
    if not logger.handlers:
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
