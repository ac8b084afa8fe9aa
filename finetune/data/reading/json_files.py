"""Reading JSON and JSON Lines, whichever of the two a file really holds."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from finetune.data.reading.decoding import TextFile
from finetune.data.reading.json_stream import DECODER, SPACE, JsonStream, RepeatedKeys
from finetune.data.reading.limits import NESTED_TOO_DEEPLY
from finetune.data.reading.rows import Malformed, Reading, Row, column_key, keyed_row
from finetune.errors import InputError


def read_json(file: TextFile, reading: Reading) -> Iterator[Row]:
    """The objects of a file: one after another, in an array, or in an array under one key."""
    if is_json_lines(file.first_lines()):
        for number, line in enumerate(file.lines(), 1):
            for value in _values_in(line):
                yield _row(f"line {number}", value, reading)
        return
    key = _key_of_rows(file, reading)
    with file.open() as text:
        stream = JsonStream(text, file.path)
        if key is not None:
            for name in stream.keys():  # noqa: SIM118
                if name == key:
                    yield from _array_rows(stream, reading)
                else:
                    _skim(stream)
        while first := stream.peek():
            yield from _array_rows(stream, reading) if first == "[" else _object_rows(stream, reading)


def is_json_lines(lines: list[str]) -> bool:
    """Then each line stands alone, and a bad one can be skipped."""
    filled = [line for line in lines if line.strip()]
    if len(filled) < 2 or filled[0].lstrip().startswith("[") or filled[0].rstrip().endswith(("[", "{")):
        return False
    starts = [line for line in filled if line.startswith("{")] or filled[:1]
    return any(all(isinstance(value, dict) for value in _values_in(line)) for line in starts)


def _values_in(line: str) -> list[Any]:
    values, end = [], 0
    try:
        while (start := SPACE.match(line, end).end()) < len(line):  # type: ignore[union-attr]
            value, end = DECODER.raw_decode(line, start)
            values.append(value)
    except json.JSONDecodeError as error:
        cause = f"invalid JSON ({error.msg.removesuffix(' starting at')})"
        return [Malformed(cause, f"Correct it at column {error.pos + 1}, or remove the row.")]
    except RecursionError:
        return [Malformed(NESTED_TOO_DEEPLY, "Remove it.")]
    except ValueError:
        return [Malformed("invalid JSON (a number has thousands of digits)", "Put it in quotes.")]
    return values


def _row(place: str, value: Any, reading: Reading) -> Row:
    if isinstance(value, Malformed):
        return Row(place, value)
    if not isinstance(value, dict):
        return Row(place, Malformed("this is not a JSON object", 'Write each row as {"column": "text"}.'))
    return keyed_row(place, value.pairs if isinstance(value, RepeatedKeys) else value.items(), reading)


def _array_rows(stream: JsonStream, reading: Reading) -> Iterator[Row]:
    first_line = stream.line
    for number, _ in enumerate(stream.entries("[]"), 1):
        place = f"row {number}" if stream.line == first_line else f"row {number} at line {stream.line}"
        yield _row(place, stream.value(), reading)


def _object_rows(stream: JsonStream, reading: Reading) -> Iterator[Row]:
    place, value = f"line {stream.line}", stream.value()
    rows = _whole_table(value, reading) if isinstance(value, dict) and value else None
    if rows is None:
        yield _row(place, value, reading)
    for number, row in enumerate(rows or (), 1):
        yield _row(f"row {number}", row, reading)


def _whole_table(value: dict[str, Any], reading: Reading) -> list[Any] | None:
    """The rows of an object that holds them all: by column or by index, as pandas and `to_dict` write them."""
    members = list(value.values())
    if all(isinstance(member, dict) and member.keys() == members[0].keys() for member in members):
        if reading.used_columns(set(map(column_key, members[0]))):
            return members
        return [{name: column[index] for name, column in value.items()} for index in members[0]]
    is_columns = all(isinstance(member, list) and len(member) == len(members[0]) for member in members)
    if is_columns and any(member and isinstance(member[0], str) for member in members):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*members, strict=True)]
    return None


def _key_of_rows(file: TextFile, reading: Reading) -> str | None:
    """The key under which a file that is one object holds its rows."""
    with file.open() as text:
        stream = JsonStream(text, file.path)
        if stream.peek() != "{":
            return None
        firsts = {key: _skim(stream) for key in stream.keys()}  # noqa: SIM118
        if stream.peek():
            return None
    arrays = {key: set(map(column_key, first)) for key, first in firsts.items() if isinstance(first, dict)}
    keys = [key for key, names in arrays.items() if reading.used_columns(names) and not names & {"role", "from"}]
    if not keys and not reading.used_columns(set(map(column_key, firsts))):
        keys = list(arrays)
    if len(keys) > 1:
        raise InputError(
            f"{file.path} holds several arrays of rows ({', '.join(keys)}). Save each in a file of its own."
        )
    if keys and len(firsts) > 1:
        others = ", ".join(repr(key[:40]) for key in itertools.islice((key for key in firsts if key != keys[0]), 10))
        reading.remark(f"{file.path}: the rows are those under {keys[0]!r}. Not read: {others}.")
    return next(iter(keys), None)


def _skim(stream: JsonStream) -> Any:
    """Pass over a value, and return its first item if it is an array."""
    if stream.peek() != "[":
        stream.value()
        return None
    items = (stream.value() for _ in stream.entries("[]"))
    first = list(itertools.islice(items, 1))
    for _ in items:
        pass
    return first[0] if first else None
