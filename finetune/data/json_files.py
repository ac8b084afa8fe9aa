"""Reading JSON and JSON Lines, whichever of the two a file really holds."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from finetune.data.decoding import read_text
from finetune.data.rows import Row, Table, column_key
from finetune.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")


class _Object(dict[str, Any]):
    """A JSON object under its column keys, which remembers the keys that stood twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated: set[str] = set()
        for name, value in pairs:
            key = column_key(name)
            if self.setdefault(key, value) != value:
                self.repeated.add(key)


# Numbers keep their spelling: the answer 1.50 is not 1.5. NaN is how pandas writes a missing value.
_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_json(path: Path, wanted: Collection[str]) -> Table:
    """The objects of a file: one after another, in an array, or in an array under one key."""
    values = list(_top_level_values(path, read_text(path)))
    if len(values) == 1 and (array := _array_of_rows(path, values[0][1], wanted)) is not None:
        values = [(f"row {number}", value) for number, value in enumerate(array, 1)]
    for place, value in values:
        if not isinstance(value, _Object):
            raise InputError(f'{path}, {place}: this is not a JSON object. Write each row as {{"column": "text"}}.')
        if repeated := value.repeated & set(wanted):
            raise InputError(f"{path}, {place}: {min(repeated)} is given twice. Keep one.")
    return Table(str(path), [Row(place, value) for place, value in values])


def _top_level_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    line, position, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        position = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed line of JSONL is noticed only where the next one starts.
            unclosed = text[start] == "{" and error.colno == 1 and error.lineno > line and text[start + 1] != "\n"
            place = f"line {line}" if unclosed else f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{path}, {place}: invalid JSON ({error.msg}). Correct or remove that row.") from error
        except RecursionError:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply. Remove that row.") from None
        yield f"line {line}", value


def _array_of_rows(path: Path, value: Any, wanted: Collection[str]) -> list[Any] | None:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or set(wanted) & set(value):
        return None
    arrays = {key: item for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)}
    if len(arrays) > 1:
        raise InputError(f"{path} holds several arrays of rows ({', '.join(arrays)}). Save each in a file of its own.")
    return next(iter(arrays.values()), None)
