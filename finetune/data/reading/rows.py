"""Rows as they come out of a source, and the limits on their size."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from finetune.errors import InputError

# Far above real data, so that a damaged or hostile file is refused instead of filling the memory.
RECORD_CHARACTERS = 2**24
NESTING = 64
MESSAGES = 2000
EXPANSION = 400
EXPANSION_ALLOWANCE = 2**27  # up to this many bytes, any ratio is fine

RECORD_TOO_LONG = f"the record has more than {RECORD_CHARACTERS:,} characters"
OVERLONG_LINE = "\ufdd7\n"  # stands for such a line. Unicode keeps this character out of text
NESTED_TOO_DEEPLY = f"the record is nested too deeply, more than {NESTING} levels"


class RowProblem(Exception):
    """Why a row is not used. The cause is the same for all rows of its kind, so that they can be counted together."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class Unusable(RowProblem):
    """There is nothing to learn from the row. It is skipped and counted."""


class Malformed(RowProblem):
    """The row stops the run, unless --skip_bad_rows is given."""


class Row(NamedTuple):
    place: str  # "line 12", or "row 12" where a source has no lines
    cells: Mapping[str, Any] | RowProblem


class Table(NamedTuple):
    name: str
    rows: Iterator[Row]
    folder: Path = Path()  # what its images' paths are relative to


@dataclass(frozen=True)
class Reading:
    """What a reader needs from its caller."""

    # Those of these columns that would be learned from. None of them, if they make no known format.
    used_columns: Callable[[Collection[str]], set[str]]
    # Says something about the source as a whole. Not logged at once, since a cached start has to say it too.
    remark: Callable[[str], None]
    sheet: str | None = None
    encoding: str | None = None  # None: detect it
    # Is told the encoding in which each text file is read.
    note_encoding: Callable[[str], None] = lambda _: None
    column_names: tuple[str, ...] = ()  # for a table that has no header
    keeps_empty_rows: bool = False  # those that have cells, all of them blank
    spellings: dict[str, str] | None = None  # is filled with each column's name as the source writes it

    def note_names(self, names: Iterable[Any]) -> None:
        if self.spellings is not None:
            for name in names:
                self.spellings.setdefault(column_key(name), _trimmed(name))


def in_source(source: str, place: str) -> str:
    """A place in a source of several files names its own."""
    return f"{source}, {place}" if place.startswith(("line ", "row ")) else place


def column_key(header: object) -> str:
    """The name under which a column is looked up: ` Dialogue ` is `dialogue`."""
    return _trimmed(header).casefold()


def _trimmed(header: object) -> str:
    return str(header).strip().strip("\ufeff\u200b").strip()


def is_message(value: Any) -> bool:
    keys = set(map(column_key, value)) if isinstance(value, Mapping) else set()
    has_content = bool(keys & {"content", "value", "text", "message", "tool_calls", "candidates"})
    return (
        "parts" in keys or ("role" in keys and (has_content or len(keys) == 1)) or ("from" in keys and "value" in keys)
    )


def keyed_row(place: str, pairs: Collection[tuple[Any, Any]], reading: Reading) -> Row:
    cells = {column_key(name): cell for name, cell in pairs}
    reading.note_names(name for name, _ in pairs)
    if len(cells) < len(pairs):
        used = reading.used_columns(cells)
        for name, cell in pairs:
            kept = cells[key := column_key(name)]
            if key in used and cell is not kept and not (isinstance(cell, str) and cell == str(kept)):
                return Row(place, Malformed(f"{key} is given twice", "Keep one."))
    return Row(place, cells)


def record_too_long(
    path: Path, line: int, remedy: str = "Split it, or close the quote that is left open."
) -> InputError:
    return InputError(f"{path}, line {line}: {RECORD_TOO_LONG}. {remedy}")


def check_expansion(path: Path, unpacked_bytes: int, packed_bytes: int | None = None) -> None:
    if unpacked_bytes > EXPANSION_ALLOWANCE and unpacked_bytes > EXPANSION * (packed_bytes or path.stat().st_size):
        raise InputError(
            f"{path} unpacks to more than {EXPANSION} times its size, which real data does not. "
            "If you trust it, save it uncompressed as CSV or JSONL."
        )
