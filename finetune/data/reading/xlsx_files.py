"""Reading a workbook's sheet."""

import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.data.reading.grids import HEADER_SEARCH_ROWS, Header, find_header, grid_rows
from finetune.data.reading.limits import check_expansion
from finetune.data.reading.rows import Reading, Row
from finetune.errors import InputError

_LAST_ROW = 2**20
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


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
            title: find_header(itertools.islice(_values(sheet), HEADER_SEARCH_ROWS), reading)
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
        yield from grid_rows(str(path), header, body, reading, "")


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
    references, text = set(), b""
    with sheet._get_source() as source:
        while block := source.read(2**20):
            text = text[-100:] + block
            references.update(_MERGE.findall(text))
    last_rows: dict[int, dict[int, int]] = {}
    for column, first, _, last in (range_boundaries(reference.decode()) for reference in references):
        last_rows.setdefault(first, {})[column - 1] = last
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
