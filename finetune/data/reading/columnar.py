"""Reading Parquet and Arrow files, and the tables that Python holds."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from finetune.data.reading.limits import check_expansion
from finetune.data.reading.rows import Malformed, Reading, Row, column_key, keyed_row

_ROWS_AT_ONCE = 256
_MEDIA = ("Image", "Audio", "Video", "Pdf")


def read_parquet(path: Path, reading: Reading) -> Iterator[Row]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, sum(group.total_byte_size for group in groups))
        yield from _batch_rows(_bounded(path, file.iter_batches(_ROWS_AT_ONCE)), reading)


def read_arrow(path: Path, reading: Reading) -> Iterator[Row]:
    with pa.memory_map(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = iter(pa.ipc.open_stream(file))
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _batch_rows(_bounded(path, batches), reading)


def read_dataset(dataset: Any, reading: Reading) -> Iterator[Row]:
    """A `datasets.Dataset`. Images and sound are left undecoded."""
    media = [name for name, feature in dataset.features.items() if type(feature).__name__ in _MEDIA]
    dataset = dataset.remove_columns(media) if media else dataset
    batches = (dataset if dataset.format["type"] == "custom" else dataset.with_format(None)).iter(_ROWS_AT_ONCE)
    return read_mappings((_without_nulls(row) for columns in batches for row in transposed(columns)), reading)


def read_frame(frame: Any, reading: Reading) -> Iterator[Row]:
    import pandas

    def plain(cell: Any) -> Any:
        if isinstance(cell, np.ndarray):  # a list that came through Arrow
            return _without_nulls(cell)
        return None if cell is pandas.NA or cell is pandas.NaT else cell

    for number, cells in enumerate(frame.itertuples(index=False, name=None), 1):
        yield keyed_row(f"row {number}", list(zip(frame.columns, map(plain, cells), strict=True)), reading)


def read_mappings(rows: Iterable[Any], reading: Reading) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            yield keyed_row(f"row {number}", row.items(), reading)
        else:
            yield Row(f"row {number}", Malformed(f"this is a {type(row).__name__}", "Give each row as a dict."))


def transposed(columns: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, cells, strict=True)) for cells in itertools.zip_longest(*columns.values()))


def _bounded(path: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        # Each on its own, since a column that repeats one system prompt is stored once and is real data.
        check_expansion(path, batch.nbytes)
        batch.validate(full=True)  # damaged offsets would crash the process
        yield from (batch.slice(first, _ROWS_AT_ONCE) for first in range(0, len(batch), _ROWS_AT_ONCE))


def _batch_rows(batches: Iterable[pa.RecordBatch], reading: Reading) -> Iterator[Row]:
    numbers = itertools.count(1)
    for batch in batches:
        used = reading.used_columns([column_key(name) for name in batch.schema.names])
        columns = [
            _cells(column) if column_key(name) in used else [None] * len(batch)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        ]
        for cells in zip(*columns, strict=True):
            yield keyed_row(f"row {next(numbers)}", list(zip(batch.schema.names, cells, strict=True)), reading)


def _cells(column: pa.Array) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    if isinstance(column.type, pa.JsonType):
        return [cell and json.loads(cell) for cell in cells]
    return _without_nulls(cells) if pa.types.is_nested(column.type) else cells


def _without_nulls(value: Any, top: bool = True) -> Any:
    """Arrow gives every object in a column the keys of all, so one tool call would get another's arguments."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nulls(item, False) for key, item in value.items() if top or item is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        return [_without_nulls(item, False) for item in value]
    return value
