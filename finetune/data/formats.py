"""Recognising a table's columns, and taking each row's prompt and answer out of them."""

import json
from dataclasses import dataclass

from finetune.data.report import SourceReport
from finetune.data.rows import Row, Table
from finetune.errors import InputError


@dataclass(frozen=True)
class PromptFormat:
    """A prompt is `instruction + content + cue`, joined and never formatted, so braces in the content stay text."""

    content_column: str
    answer_column: str
    instruction: str
    cue: str

    @property
    def columns(self) -> tuple[str, str]:
        return self.content_column, self.answer_column


SUMMARY_FORMAT = PromptFormat("dialogue", "summary", "Summarize this dialog:\n", "\n---\nSummary:\n")


@dataclass(frozen=True)
class Example:
    place: str
    content: str
    answer: str


def examples_of(table: Table, prompt_format: PromptFormat, report: SourceReport) -> list[Example]:
    """The rows that have both a prompt and an answer. The others go into the report."""
    if not table.rows:
        raise InputError(
            f"{table.name} has no rows. It needs the columns {' and '.join(prompt_format.columns)}, and a row of them."
        )
    found = dict.fromkeys(column for row in table.rows for column in row.cells)
    if missing := [column for column in prompt_format.columns if column not in found]:
        listed = ", ".join(repr(column[:40]) for column in list(found)[:20])
        raise InputError(
            f"{table.name} has no column {' or '.join(missing)}. Its columns are: {listed}. "
            f"Name the two to learn from {' and '.join(prompt_format.columns)}."
        )
    examples = []
    for row in table.rows:
        texts = {column: _text(table, row, column) for column in prompt_format.columns}
        if blank := [column for column, text in texts.items() if not text.strip()]:
            report.skip(f"no {blank[0]}", row.place)
        else:
            examples.append(Example(row.place, *texts.values()))
    return examples


def _text(table: Table, row: Row, column: str) -> str:
    cell = row.cells.get(column)
    if cell is None:
        return ""
    if isinstance(cell, bool | int | float):
        return json.dumps(cell)
    if not isinstance(cell, str):
        kind = "a list" if isinstance(cell, list) else "an object"
        raise InputError(f"{table.name}, {row.place}: {column} is {kind}. Write it as one piece of text.")
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{table.name}, {row.place}: {column} holds half of a character ({cell[error.start]!a}), "
            "as when an emoji is cut. Remove it."
        ) from error
    return cell
