"""Writing rows as CSV or JSONL."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finetune.config.load import check_writable
from finetune.data.formats.prompts import as_data
from finetune.errors import InputError, TrainingError

# A spreadsheet takes these for the start of a formula. A signed number is harmless, and stays a number.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20](?!\d+(\.\d+)?\Z)|\s*[=@]")


def check_new_table(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"--output {path} is neither .csv nor .jsonl. Name it as one of them.")
    if os.path.lexists(path):
        raise InputError(f"--output {path} exists. Remove it, or choose another name.")
    check_writable(path.parent, "output")


@contextmanager
def new_table(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields what writes a row. The file gets its name only when it is whole."""
    partial, is_csv = path.with_name(f"{path.stem}.partial{path.suffix}"), path.suffix.lower() == ".csv"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="", buffering=1) as file:
            table = csv.writer(file, quoting=csv.QUOTE_ALL)

            def write(row: Mapping[str, Any]) -> None:
                if is_csv:
                    table.writerow(_as_text(row.get(column)) for column in columns)
                else:
                    file.write(json.dumps(as_data(row), ensure_ascii=False) + "\n")

            if is_csv:
                table.writerow(map(_as_text, columns))
            yield write
        partial.rename(path)
    except OSError as error:
        raise TrainingError(f"Cannot write {path}: {error.strerror}. The rows so far are in {partial}.") from error


def _as_text(cell: Any) -> str:
    cell = as_data(cell)
    text = "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) else text
