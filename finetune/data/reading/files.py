"""Choosing the reader for a file, by what it holds and then by its name."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from finetune.config.sources import FILE_KINDS, file_kind
from finetune.data.reading.columnar import read_arrow, read_parquet
from finetune.data.reading.csv_files import header_and_separator, read_csv
from finetune.data.reading.decoding import TextFile
from finetune.data.reading.json_files import is_json_lines, read_json
from finetune.data.reading.rows import Reading, Row
from finetune.data.reading.xlsx_files import read_xlsx
from finetune.errors import InputError, first_line

_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\x00": "arrow", b"PK\x03\x04": "xlsx"}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_BINARY_READERS = {"parquet": read_parquet, "arrow": read_arrow, "xlsx": read_xlsx}
_DOCUMENT_CHARACTERS = 2**20


def read_file(path: Path, reading: Reading) -> Iterator[Row]:
    kind = file_kind(path.name)
    try:
        with path.open("rb") as file:
            start = file.read(8)
        kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), kind)
        if start.startswith(_OLD_OFFICE):
            raise InputError(f"{path} is an old or password-protected Office file. Save it as plain xlsx or CSV.")
        if kind is None:
            raise InputError(f"Cannot tell how to read {path}. Save it as one of: {', '.join(FILE_KINDS)}.")
        if kind in _BINARY_READERS:
            yield from _BINARY_READERS[kind](path, reading)
        else:
            yield from _text_rows(TextFile.examine(path, reading.remark), kind, reading)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # gzip, zip, XML and Arrow each fail in ways of their own
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, OSError) and error.errno:
        return InputError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.")
    return InputError(
        f"Cannot read {path}: {first_line(error)}\nIt is damaged, or not what its name says. Save or download it again."
    )


def _text_rows(file: TextFile, kind: str, reading: Reading) -> Iterator[Row]:
    lines = file.first_lines()
    if kind == "text" and ".md" not in file.path.suffixes:
        # Excel's "Unicode text" is a table, whose name ends in .txt.
        header = header_and_separator(lines[:1], reading)[0]
        is_json = "".join(lines).lstrip().startswith("{") and is_json_lines(lines)
        kind = "json" if is_json else "csv" if header.is_known and header.width > 1 else kind
    return {"csv": read_csv, "json": read_json, "text": _read_document}[kind](file, reading)


def _read_document(file: TextFile, _: Reading) -> Iterator[Row]:
    """The file is one document, however its lines and its end were saved. A very long one is divided."""
    line, text = 1, ""
    with replace(file, converts_line_ends=True).open() as stream:
        while more := stream.read(_DOCUMENT_CHARACTERS):
            text += more
            if len(text) > _DOCUMENT_CHARACTERS:
                breaks = ((mark, text.rfind(mark, 1, _DOCUMENT_CHARACTERS)) for mark in ("\n\n", "\n", " "))
                end = next((at + len(mark) for mark, at in breaks if at > _DOCUMENT_CHARACTERS // 2), len(text))
                yield Row(f"line {line}", {"text": text[:end]})
                line, text = line + text.count("\n", 0, end), text[end:]
    if text.strip():
        yield Row(f"line {line}", {"text": text.rstrip()})
