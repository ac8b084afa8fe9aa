"""Rows as they come out of a file, each knowing where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    place: str  # "line 12", or "row 12" where a source has no lines
    cells: Mapping[str, Any]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]


def column_key(header: str) -> str:
    """The name under which a column is looked up: ` Dialogue ` is `dialogue`."""
    return header.strip().strip("\ufeff\u200b").casefold()
