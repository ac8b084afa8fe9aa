"""Rows as they come out of a source."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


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


def in_source(source: str, place: str) -> str:
    """A place in a source of several files names its own."""
    return f"{source}, {place}" if place.startswith(("line ", "row ")) else place


def column_key(header: object) -> str:
    """The name under which a column is looked up: ` Dialogue ` is `dialogue`."""
    return str(header).strip().strip("\ufeff\u200b").strip().casefold()


def keyed_row(place: str, pairs: Collection[tuple[Any, Any]], reading: Reading) -> Row:
    cells = {column_key(name): cell for name, cell in pairs}
    if len(cells) < len(pairs):
        used = reading.used_columns(cells)
        for name, cell in pairs:
            kept = cells[key := column_key(name)]
            if key in used and cell is not kept and not (isinstance(cell, str) and cell == str(kept)):
                return Row(place, Malformed(f"{key} is given twice", "Keep one."))
    return Row(place, cells)
