"""Cells under a header, as delimited text and spreadsheets hold them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from finetune.data.reading.rows import Malformed, Reading, Row, Unusable, column_key
from finetune.errors import InputError

HEADER_SEARCH_ROWS = 30


class Header(NamedTuple):
    """Ordered so that the most believable header is the greatest."""

    is_known: bool
    has_several_names: bool
    rows_above: int  # negative
    width: int
    names: list[str]

    @property
    def number(self) -> int:
        return 1 - self.rows_above


def find_header(rows: Iterable[Sequence[Any]], reading: Reading) -> Header:
    """The first row that names a known format's columns. A title may stand above it."""
    best, widest = Header(False, False, -HEADER_SEARCH_ROWS - 1, 0, []), 1
    for index, cells in enumerate(rows):
        names = _names(cells)
        width, used = sum(map(bool, names)), reading.used_columns(names)
        # One known name below a row as wide is a cell that happens to say "text".
        is_known = len(used) > 1 or (bool(used) and not best.is_known and (widest == 1 or width > widest))
        if width:
            best = max(best, Header(is_known, width > 1, -index, width, names))
        widest = max(widest, width)
    return best


def grid_rows(
    name: str, header: Header, body: Iterable[tuple[str, Sequence[Any]]], reading: Reading, overflow_remedy: str
) -> Iterator[Row]:
    names = header.names
    for column in reading.used_columns(names):
        if names.count(column) > 1:
            raise InputError(f"{name}, line {header.number}: two columns are named {column}. Rename one.")
    for place, cells in body:
        if all(map(_is_blank, cells)):
            continue
        if header.is_known and not all(map(_is_blank, cells[len(names) :])):
            yield Row(place, Malformed(f"{len(cells)} cells under {len(names)} column names", overflow_remedy))
        elif len(str(cells[0])) < 200 and _names(cells[:1]) == _names(names[:1]) and _names(cells) == names:
            yield Row(place, Unusable("it repeats the header"))
        else:
            yield Row(place, dict(zip(names, [*cells, *[None] * (len(names) - len(cells))], strict=False)))


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and (not cell or cell.isspace()))


def _names(cells: Sequence[Any]) -> list[str]:
    """Column names, without the empty ones that trailing separators make."""
    names = ["" if cell is None else column_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
