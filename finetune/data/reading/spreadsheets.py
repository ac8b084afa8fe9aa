"""Cells under a header, as CSV, TSV and xlsx files hold them when people and spreadsheets save them."""

import csv
import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from finetune.data.reading.decoding import TextFile
from finetune.data.reading.rows import (
    OVERLONG_LINE,
    RECORD_CHARACTERS,
    RECORD_TOO_LONG,
    Malformed,
    Reading,
    Row,
    Unusable,
    check_expansion,
    column_key,
    record_too_long,
)
from finetune.errors import InputError
from finetune.private_apis import sheet_xml

_LAST_ROW = 2**20
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_NO_SEPARATOR = "\uffff"
_HEADER_SEARCH_ROWS = 30


class Header(NamedTuple):
    """Ordered so that the most believable header is the greatest."""

    is_known: bool
    has_several_names: bool
    rows_above: int  # negative
    width: int
    names: list[str]
    spelled: tuple[str, ...] = ()

    @property
    def number(self) -> int:
        return 1 - self.rows_above


def _find_header(rows: Iterable[Sequence[Any]], reading: Reading) -> Header:
    """The first row that names a known format's columns. A title may stand above it."""
    best, widest = Header(False, False, -_HEADER_SEARCH_ROWS - 1, 0, []), 1
    for index, cells in enumerate(rows):
        names = _names(cells)
        width, used = sum(map(bool, names)), reading.used_columns(names)
        # One known name below a row as wide is a cell that happens to say "text".
        is_known = len(used) > 1 or (bool(used) and not best.is_known and (widest == 1 or width > widest))
        if width:
            best = max(best, Header(is_known, width > 1, -index, width, names, tuple(map(str, cells))))
        widest = max(widest, width)
    return best


def _header_of(rows: Iterable[Sequence[Any]], reading: Reading) -> Header:
    """--column_names stand above the first row, in a table that has no known header of its own."""
    header, names = _find_header(rows, reading), list(map(column_key, reading.column_names))
    return (
        Header(True, len(names) > 1, 1, len(names), names, reading.column_names)
        if names and header.names and not header.is_known
        else header
    )


def read_lists(name: str, rows: Iterator[tuple[str, Any]], reading: Reading) -> Iterator[Row]:
    """Rows that are JSON arrays of cells."""
    body = ((place, cells if isinstance(cells, list) else [cells]) for place, cells in rows)
    first = list(itertools.islice(body, _HEADER_SEARCH_ROWS))
    header = _header_of((cells for _, cells in first), reading)
    if header.number > 1:
        reading.remark(f"{name}: the header is in row {header.number}; anything above it is left out.")
    return _grid_rows(name, header, itertools.chain(first[header.number :], body), reading, "Remove the others.")


def _grid_rows(
    name: str, header: Header, body: Iterable[tuple[str, Sequence[Any]]], reading: Reading, overflow_remedy: str
) -> Iterator[Row]:
    names = header.names
    reading.note_names(header.spelled)
    for column in reading.used_columns(names):
        if names.count(column) > 1:
            raise InputError(f"{name}, line {header.number}: two columns are named {column}. Rename one.")
    for place, cells in body:
        if all(map(_is_blank, cells)) and not (cells and reading.keeps_empty_rows):
            continue
        if any(isinstance(cell, str) and OVERLONG_LINE[0] in cell for cell in cells):
            yield Row(place, Malformed(RECORD_TOO_LONG, "Split it."))
        elif header.is_known and not all(map(_is_blank, cells[len(names) :])):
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


def read_csv(file: TextFile, reading: Reading) -> Iterator[Row]:
    """Every cell stays the text that it is."""
    lines = file.first_lines()
    header, separator = header_and_separator(lines, reading)
    if not header.names:
        return
    if any(line.strip(f"{separator} \r\n") for line in lines[: max(header.number - 1, 0)]):
        reading.remark(f"{file.path}: the header is on line {header.number}; the text above it is left out.")
    line = lines[header.number - 1] if header.number else separator * (header.width - 1)
    # A space before a quote marks a file that was typed as `a, "b"`; elsewhere a leading space is data.
    spaced = 0 < line.count(separator) == line.count(f"{separator} ") and not line.startswith(" ")
    stray = _line_of_stray_quote(file, header.number, line.count("\t")) if separator == "\t" else None
    if stray:
        reading.remark(f"{file.path}: each line is a row, so quotes such as the one on line {stray} are text.")
    body = _records(
        file,
        header.number,
        delimiter=separator if separator in line else _NO_SEPARATOR,
        skipinitialspace=spaced and separator != "\t",
        quoting=csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL,
    )
    if stray:
        body = ((place, list(map(_unquoted, cells))) for place, cells in body)
    remedy = f"Put double quotes around a cell that holds {separator!r}."
    yield from _grid_rows(str(file.path), header, body, reading, remedy)


def header_and_separator(lines: list[str], reading: Reading) -> tuple[Header, str]:
    rows = {mark: [_cells(lines[index:], mark) for index in range(len(lines))] for mark in _SEPARATORS}
    headers = {mark: _find_header(rows[mark], reading) for mark in _SEPARATORS}
    separator = max(headers, key=lambda mark: headers[mark][:-1])
    if not headers[separator].is_known:  # the first row may be prose, whose commas separate nothing
        separator = max("\t;|,", key=lambda mark: _regular_rows(rows[mark], len(reading.column_names)))
    return _header_of(rows[separator], reading), separator


def _regular_rows(rows: list[list[str]], width: int) -> tuple[int, int]:
    """How many have the commonest width, and how many the one that is expected."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0), widths[width]


def _cells(lines: list[str], separator: str) -> list[str]:
    """Of the row that starts on the first line."""
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _line_of_stray_quote(file: TextFile, header_line: int, tabs: int) -> int | None:
    """Many programs write tab-separated cells as they are, so where each line is a row, an open quote is text."""
    found = None
    for number, line in itertools.islice(enumerate(file.lines(), 1), header_line, None):
        cells = line.rstrip("\r\n").split("\t")
        if line.strip() and line != OVERLONG_LINE and len(cells) != tabs + 1:
            return None
        if not found and any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
            found = number
    return found


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _records(file: TextFile, header_line: int, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    first, quote = max(header_line, 1), None if dialect["quoting"] == csv.QUOTE_NONE else '"'
    reader = csv.reader(itertools.islice(file.lines(quote), first - 1, None), strict=True, **dialect)
    line, previous_limit = first, csv.field_size_limit(RECORD_CHARACTERS)
    try:
        for cells in reader:
            if line > header_line:
                yield f"line {line}", cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise record_too_long(file.path, line) from error
        # Where the next row starts is unknown, so this one cannot be skipped.
        raise InputError(
            f"{file.path}, line {line}: the quotes in this row do not pair up. "
            "Put double quotes around the whole cell, and double any quote inside it."
        ) from error
    finally:
        if previous_limit != RECORD_CHARACTERS:  # else another reader is at work, and puts the limit back itself
            csv.field_size_limit(previous_limit)


def read_xlsx(path: Path, reading: Reading) -> Iterator[Row]:
    import openpyxl  # slow to import

    with zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(member.file_size for member in archive.infolist()))
        if "[Content_Types].xml" not in archive.namelist():
            raise InputError(f"{path} is a zip archive, not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")
    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            sheets = {sheet.title: sheet for sheet in openpyxl.load_workbook(file, True, data_only=True).worksheets}
        headers = {
            title: _header_of(itertools.islice(_values(sheet), _HEADER_SEARCH_ROWS), reading)
            for title, sheet in sheets.items()
        }
        title = _chosen_sheet(path, {title: header for title, header in headers.items() if header.names}, reading)
        if title is None:
            return
        header = headers[title]
        if header.number > 1:
            reading.remark(f"{path}: the header is in row {header.number}; anything above it is left out.")
        numbered = itertools.islice(_with_merged_cells(sheets[title]), header.number, None)
        # A note beside the table is no sign of damage here, as it is in a CSV file.
        body = ((f"row {number}", cells[: len(header.names)]) for number, cells in numbered)
        yield from _grid_rows(str(path), header, body, reading, "")


def _chosen_sheet(path: Path, headers: dict[str, Header], reading: Reading) -> str | None:
    known = [title for title, header in headers.items() if header.is_known] or list(headers)[:1]
    if reading.sheet in headers:
        return reading.sheet
    if reading.sheet or len(known) > 1:
        raise InputError(f"{path} has the sheets {', '.join(headers)}. Choose one with --dataset_config.")
    if len(headers) > 1:
        reading.remark(f"{path}: of the sheets {', '.join(headers)}, only {known[0]} is read.")
    return next(iter(known), None)


def _values(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    for cells in itertools.islice(sheet.iter_rows(), _LAST_ROW):
        yield [_shown(cell) for cell in cells]


def _with_merged_cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The numbered rows. A cell that is merged over several rows belongs to each."""
    from openpyxl.utils import range_boundaries

    # The streaming reader does not report merges, which stand after the cells.
    last_rows: dict[int, dict[int, int]] = {}
    with sheet_xml(sheet) as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                if column and first:  # not a whole row or column
                    last_rows.setdefault(first, {})[column - 1] = last
            element.clear()
    carried: dict[int, tuple[int, Any]] = {}
    for number, cells in enumerate(_values(sheet), 1):
        carried = {column: merge for column, merge in carried.items() if merge[0] >= number}
        for column, (_, value) in carried.items() if any(cell is not None for cell in cells) else ():
            cells += [None] * (column + 1 - len(cells))
            cells[column] = value
        starting = last_rows.get(number, {}).items()
        carried |= {column: (last, cells[column]) for column, last in starting if column < len(cells)}
        yield number, cells


def _shown(cell: Any) -> Any:
    """What the spreadsheet shows, for the plainest number formats. An error such as #N/A is no value."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return None
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n")  # Excel's spelling of CRLF
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if type(value) not in (int, float):
        return value
    if digits := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        width, exact = len(digits[0]) - len(digits[3]), decimal.Decimal(f"{value:.15g}") * (100 if digits[3] else 1)
        with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
            return f"{exact:0{width}.{len(digits[2] or '')}f}{digits[3]}"
    return f"{value:.15g}" if isinstance(value, float) else value
