"""What an encoder makes of a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from finetune.data.reading.rows import RowProblem, Unusable

T = TypeVar("T")
R = TypeVar("R")

SPELLS_A_TOKEN = "with a special token spelled out, which is read as plain text (see --parse_special_tokens)"
PROMPT_SHORTENED = "with the prompt shortened to fit --context_length"
NO_ROOM = "the answer leaves no room for a prompt in --context_length"


class Sample(NamedTuple):
    tokens: list[int]
    targets: list[int]  # the start and the stop of each stretch that carries loss; never position 0
    media: tuple[bytes, ...] = ()  # as images.py stores them


class Encoded(NamedTuple):
    samples: list[Sample]
    notes: tuple[str, ...] = ()
    shortened: str | None = None
    is_document: bool = False  # its samples share no tokens, and may be held out one by one


class TooLong(RowProblem):
    """Stops the run, also with --skip_bad_rows."""


@dataclass(frozen=True)
class Limit:
    tokens: int | None
    long_rows: str

    def admits(self, samples: Iterable[Sample]) -> bool:
        return self.tokens is None or all(len(sample.tokens) <= self.tokens for sample in samples)

    def room_to_shorten(self) -> int:
        """Called for a row that is too long."""
        if self.long_rows == "skip":
            raise Unusable("longer than --context_length")
        if self.long_rows == "refuse":
            raise TooLong(
                f"the row has more than {self.tokens:,} tokens", "Raise --context_length, or give --long_rows shorten."
            )
        assert self.tokens is not None
        return self.tokens


def attempt(action: Callable[[T], R], argument: T) -> R | RowProblem:
    try:
        return action(argument)
    except RowProblem as problem:
        return problem.with_traceback(None)


def longest_fitting(build: Callable[[int], T | None], too_long: int, room: int) -> T:
    """`build(characters)` for the most characters at which it gives a result.

    Text is cut, not tokens, so that what stands around it is tokenized as it always is.
    """
    best, fits = None, 0
    while too_long - fits > 1:
        # Growing from a guess keeps a huge cell from being tokenized again and again.
        middle = min((fits + too_long) // 2, 2 * fits + 8 * max(room, 1))
        if (built := build(middle)) is None:
            too_long = middle
        else:
            fits, best = middle, built
    if best is None:
        raise Unusable(NO_ROOM)
    return best
