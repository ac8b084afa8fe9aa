"""Reading delimited text as spreadsheets and people save it. Every cell stays the text it is."""

import csv
import io
import itertools
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from finetune.data.decoding import read_text
from finetune.data.rows import Row, Table, column_key
from finetune.errors import InputError

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 30


def read_csv(path: Path, wanted: Collection[str]) -> Table:
    """The rows below the header, which is the first row that names the `wanted` columns."""
    text = read_text(path)
    with _long_cells_allowed():
        separator, header_line, header, spaced = _find_header(text, wanted)
        for name in wanted:
            if header.count(name) > 1:
                raise InputError(f"{path}, line {header_line}: two columns are named {name}. Rename one.")
        if header_line > 1 and "".join(text.split("\n", header_line)[: header_line - 1]).strip():
            log.info(f"{path}: the header is on line {header_line}; the text above it is left out.")
        body = itertools.islice(io.StringIO(text, newline=""), header_line - 1, None)
        reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
        rows = []
        line = header_line
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]) and set(wanted) <= set(header):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells under {len(header)} column names. "
                        f"Put double quotes around a cell that holds {separator!r}."
                    )
                # The header may stand again where files were joined.
                if any(cell.strip() for cell in cells) and _names(cells) != header:
                    rows.append(Row(f"line {line}", dict(itertools.zip_longest(header, cells[: len(header)]))))
                line = header_line + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: the quotes in this row do not pair up ({error}). "
                "Close each quoted cell, and double any quote inside it."
            ) from error
    return Table(str(path), rows)


def _find_header(text: str, wanted: Collection[str]) -> tuple[str, int, list[str], bool]:
    """The separator, the header's line and names, and whether a space follows each separator."""
    lines = list(itertools.islice(io.StringIO(text, newline=""), _HEADER_SEARCH_ROWS))
    best = (",", 1, [""], False)
    best_score = (0, 0, 0)
    for (number, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
        with suppress(csv.Error):
            names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            score = (len(set(wanted) & set(names)), -number, len(names))
            if len(names) > (number > 1) and (score > best_score or best_score == (0, 0, 0)):
                # A space before a quote marks a file that was typed as `a, "b"`; elsewhere a leading space is data.
                spaced = line.count(separator) == line.count(f"{separator} ") and not line.startswith(" ")
                best, best_score = (separator, number, names, spaced), score
    return best


def _names(cells: list[str]) -> list[str]:
    """Column names, without the empty ones that trailing separators make."""
    names = [column_key(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    previous = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
