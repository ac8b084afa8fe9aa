"""A source whose rows pass through a function of the user's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from finetune.data.reading.rows import Reading, Row, RowProblem, Table, Unusable, in_source, keyed_row
from finetune.data.sources import Source
from finetune.errors import InputError
from finetune.user_code import failure_of


@dataclass
class Formatted(Source):
    source: Source
    function: Callable[[dict[str, Any]], Any]

    def __post_init__(self) -> None:
        self.sheet, self.encoding, self.column_names = self.source.sheet, self.source.encoding, self.source.column_names

    def content_digest(self) -> None:
        """The function may depend on anything."""

    def tables(self, reading: Reading) -> Iterator[Table]:
        whole = replace(reading, used_columns=lambda columns: set(columns) - {""}, spellings={})
        for table in self.source.tables(whole):
            yield table._replace(rows=(self._formatted(table.name, row, whole, reading) for row in table.rows))

    def _formatted(self, table: str, row: Row, read: Reading, reading: Reading) -> Row:
        if isinstance(row.cells, RowProblem):
            return row
        where = in_source(table, row.place)
        try:
            made = self.function({(read.spellings or {}).get(key, key): cell for key, cell in row.cells.items()})
        except Exception as error:
            raise InputError(f"formatting_func failed on {where}. {failure_of(self.function, error)}") from error
        if made is None:
            return Row(row.place, Unusable("formatting_func returned None"))
        cells = {"text": made} if isinstance(made, str) else {"messages": made} if isinstance(made, list) else made
        if not isinstance(cells, Mapping):
            raise InputError(
                f"formatting_func returned {type(made).__name__} for {where}. Return a dict, such as one with prompt "
                "and completion; a list of messages; a text, all of which is learned; or None to skip the row."
            )
        return keyed_row(row.place, cells.items(), reading)
