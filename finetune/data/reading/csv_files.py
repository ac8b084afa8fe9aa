"""Reading delimited text as spreadsheets and people save it. Every cell stays the text it is."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from finetune.data.reading.decoding import TextFile
from finetune.data.reading.grids import Header, find_header, grid_rows
from finetune.data.reading.limits import RECORD_CHARACTERS, record_too_long
from finetune.data.reading.rows import Reading, Row
from finetune.errors import InputError

_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_NO_SEPARATOR = "\uffff"


def read_csv(file: TextFile, reading: Reading) -> Iterator[Row]:
    lines = file.first_lines()
    header, separator = header_and_separator(lines, reading)
    if not header.names:
        return
    if any(line.strip(f"{separator} \r\n") for line in lines[: header.number - 1]):
        reading.remark(f"{file.path}: the header is on line {header.number}; the text above it is left out.")
    line = lines[header.number - 1]
    # A space before a quote marks a file that was typed as `a, "b"`; elsewhere a leading space is data.
    spaced = 0 < line.count(separator) == line.count(f"{separator} ") and not line.startswith(" ")
    if separator == "\t" and _is_a_row_a_line(file, header.number, line.count("\t")):
        body = _tabbed_records(file, header.number, reading)
    else:
        body = _records(file, header.number, separator if separator in line else _NO_SEPARATOR, spaced)
    remedy = f"Put double quotes around a cell that holds {separator!r}."
    yield from grid_rows(str(file.path), header, body, reading, remedy)


def header_and_separator(lines: list[str], reading: Reading) -> tuple[Header, str]:
    headers = {
        mark: find_header((_cells(lines[index:], mark) for index in range(len(lines))), reading) for mark in _SEPARATORS
    }
    separator = max(headers, key=lambda mark: headers[mark][:-1])
    return headers[separator], separator


def _cells(lines: list[str], separator: str) -> list[str]:
    """Of the row that starts on the first line."""
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _is_a_row_a_line(file: TextFile, header_line: int, tabs: int) -> bool:
    lines = itertools.islice(file.lines(), header_line, None)
    return all(line.count("\t") == tabs for line in lines if line.strip())


def _tabbed_records(file: TextFile, header_line: int, reading: Reading) -> Iterator[tuple[str, list[str]]]:
    """Many programs write tab-separated cells as they are, so a quote that does not enclose its cell is text."""
    has_remarked = False
    for number, line in itertools.islice(enumerate(file.lines(), 1), header_line, None):
        cells = line.rstrip("\r\n").split("\t")
        if not has_remarked and any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells):
            reading.remark(f"{file.path}: each line is a row, so quotes such as the one on line {number} are text.")
            has_remarked = True
        yield f"line {number}", [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _records(file: TextFile, header_line: int, separator: str, spaced: bool) -> Iterator[tuple[str, list[str]]]:
    line, size = header_line, 0

    def counted_lines() -> Iterator[str]:
        nonlocal size
        for text in itertools.islice(file.lines(), header_line - 1, None):
            size += len(text)
            if size > RECORD_CHARACTERS:
                raise record_too_long(file.path, line)
            yield text

    reader = csv.reader(counted_lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        with _long_cells_allowed():
            for cells in reader:
                if line > header_line:
                    yield f"line {line}", cells
                line, size = header_line + reader.line_num, 0
    except csv.Error as error:
        # Where the next row starts is unknown, so this one cannot be skipped.
        raise InputError(
            f"{file.path}, line {line}: the quotes in this row do not pair up. "
            "Put double quotes around the whole cell, and double any quote inside it."
        ) from error


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    previous = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        if previous != 2**31 - 1:  # else another reader is at work, and puts the limit back itself
            csv.field_size_limit(previous)
