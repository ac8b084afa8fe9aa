"""Streaming a source's rows into samples, with an account of every row."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from finetune.data.cache import SourceReport
from finetune.data.formats.examples import Asked, Conversation, Example, Judged
from finetune.data.formats.feedback import Verdicts
from finetune.data.formats.messages import IMAGE_COLUMNS, HistoryFormat, MessagesFormat, with_pictures
from finetune.data.formats.pairs import PairFormat
from finetune.data.formats.preferences import PreferenceFormat, PreferenceRecogniser
from finetune.data.formats.prompts import PromptsFormat, PromptsRecogniser
from finetune.data.formats.recognition import Format, Recogniser
from finetune.data.formats.squad import with_questions_apart
from finetune.data.images import AT_PATH
from finetune.data.reading.rows import (
    Malformed,
    Reading,
    Row,
    RowProblem,
    Table,
    Unusable,
    in_source,
)
from finetune.data.samples import Placed, record_batch
from finetune.data.sources import Source
from finetune.data.tokenizing.encoder import Encoder
from finetune.data.tokenizing.tokens import Encoded, attempt
from finetune.errors import InputError
from finetune.tracking.console import printable

log = logging.getLogger(__name__)

_ROWS_TO_RECOGNISE = 1000
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 2048, 2**22
_OTHER_CELL_SIZE = 1000
_SECONDS_BETWEEN_NEWS = 15
_COLUMNS_KEPT, _COLUMNS_NAMED = 10_000, 30

AnyRecogniser = Recogniser | PreferenceRecogniser | PromptsRecogniser
AnyFormat = Format | PreferenceFormat | PromptsFormat


class _Pending(NamedTuple):
    place: str
    example: Example | RowProblem


class Conversion:
    def __init__(self, source: Source, recogniser: AnyRecogniser, encoder: Encoder, skips_bad_rows: bool) -> None:
        self._source, self._encoder = source, encoder
        self._recogniser: Any = recogniser  # each kind is handed back only its own formats
        self._skips_bad_rows = skips_bad_rows
        self._report = SourceReport(source=source.name)
        self._units = itertools.count()
        self._special = set(encoder.tokenizer.get_added_vocab().values())
        self._special_seen: set[int] = set()
        self._stops_seen: set[int] = set()

    def run(self, write: Callable[[pa.RecordBatch], None]) -> SourceReport:
        report, source = self._report, self._source
        reading = Reading(
            self._recogniser.used_columns,
            report.remarks.append,
            source.sheet,
            source.encoding,
            report.encodings.append,
            source.column_names,
            spellings=self._recogniser.spellings if isinstance(self._recogniser, PromptsRecogniser) else None,
        )
        last_news, is_empty = time.monotonic(), True
        for chunk in _chunks(pending for table in source.tables(reading) for pending in self._examples(table)):
            if placed := list(self._samples(chunk)):
                write(record_batch(placed))
                is_empty = False
            if time.monotonic() > last_news + _SECONDS_BETWEEN_NEWS:
                log.info(f"{source.name}: {report.rows_read:,} rows tokenized so far.")
                last_news = time.monotonic()
        if is_empty:
            raise InputError(_nothing_usable(report))
        report.special_tokens, report.stop_tokens = sorted(self._special_seen), sorted(self._stops_seen & self._special)
        return report

    def _examples(self, table: Table) -> Iterator[_Pending]:
        report, prefix = self._report, "" if table.name == self._source.name else f"{table.name}, "
        found: AnyFormat | None = None
        columns: dict[str, None] = {}
        recogniser, verdicts, all_rows = (
            self._recogniser,
            Verdicts(table.name),
            with_questions_apart(table.rows, self._recogniser.used_columns),
        )
        while rows := _next_rows(all_rows):
            before = [column for column in columns if column not in recogniser.ignored]
            columns |= {column: None for _, cells in rows if not isinstance(cells, RowProblem) for column in cells}
            kept = [column for column in columns if column not in recogniser.ignored]
            if len(kept) < len(columns):
                rows = [Row(place, _without(cells, recogniser.ignored)) for place, cells in rows]
            readable = [row.cells for row in rows if not isinstance(row.cells, RowProblem)]
            if found:
                found = recogniser.widened(table.name, found, readable, before, kept)
            elif readable:
                found = recogniser.recognise(table.name, readable, kept)
                self._note_format(table.name, found)
            if found and not isinstance(found, PromptsFormat):
                others = [column for column in kept if column not in found.columns]
                # A text's label is a class, if it has one.
                is_text = not isinstance(found, PairFormat | MessagesFormat | PreferenceFormat)
                others = [column for column in others if "kto" in column or not is_text]
                verdicts.check(rows, others, found.answer, isinstance(found, MessagesFormat))
            example = partial(self._example, found, table.folder)
            for place, cells in rows:
                yield _Pending(prefix + place, cells if isinstance(cells, RowProblem) else attempt(example, cells))
            columns = dict(itertools.islice(columns.items(), _COLUMNS_KEPT))
        if found is None and prefix:
            report.remarks.append(f"{table.name} has no rows to read.")
        if isinstance(found, PromptsFormat):  # the rewards get all that is not ignored
            used = columns.keys() - recogniser.ignored - set(IMAGE_COLUMNS)
            remark = found.remark([column for column in columns if column in used])
            report.remarks += [remark] if remark and remark not in report.remarks else []
        else:
            used = recogniser.columns_of(found) if found else set()
        unused = [printable(column[:40]) for column in columns if column and column not in used]
        report.unused_columns = list(dict.fromkeys(report.unused_columns + unused))[:_COLUMNS_NAMED]

    def _note_format(self, table: str, found: AnyFormat) -> None:
        try:
            prompt_format = self._encoder.prompt_format(found)
        except InputError as error:
            if isinstance(found, HistoryFormat):
                raise InputError(f"{table} has earlier turns in {found.history}, so it is chat. {error}") from None
            raise
        if prompt_format not in self._report.formats:
            self._report.formats.append(prompt_format)

    def _example(self, found: AnyFormat | None, folder: Path, cells: Mapping[str, Any]) -> Example:
        assert found is not None
        example = found.example(cells)
        if self._encoder.vision and isinstance(example, Conversation):
            try:
                example = with_pictures(example, cells, folder)
            except Malformed:
                self._report.reads_other_files = True  # the image may be there next time
                raise
            self._report.reads_other_files |= any(image.entry.startswith(AT_PATH) for image in example.images)
        return example

    def _samples(self, chunk: list[_Pending]) -> Iterator[Placed]:
        report = self._report
        encoded = iter(self._encoder.encode([example for _, example in chunk if not isinstance(example, RowProblem)]))
        for place, example in chunk:
            outcome = example if isinstance(example, RowProblem) else next(encoded)
            report.rows_read += 1
            if isinstance(outcome, RowProblem):
                self._skip_or_stop(place, outcome)
                continue
            first = example.sides[0] if isinstance(example, Judged) else example
            if isinstance(first, Asked):
                first = first.prompt
            self._note(place, outcome, is_chat=isinstance(first, Conversation))
            unit = next(self._units)
            for sample in outcome.samples:
                yield Placed(sample, place, report.rows_read, next(self._units) if outcome.is_document else unit)

    def _skip_or_stop(self, place: str, problem: RowProblem) -> None:
        is_bad = isinstance(problem, Malformed)
        if not (isinstance(problem, Unusable) or (is_bad and self._skips_bad_rows)):
            way_out = " --skip_bad_rows skips and counts such rows." if is_bad else ""
            raise InputError(f"{in_source(self._source.name, place)}: {problem.cause}. {problem.remedy}{way_out}")
        self._report.skipped.setdefault(printable(problem.cause), []).append(place)

    def _note(self, place: str, encoded: Encoded, is_chat: bool) -> None:
        if encoded.shortened:
            self._report.shortened.setdefault(encoded.shortened, []).append(place)
        for note in encoded.notes:
            self._report.noted.setdefault(note, []).append(place)
        for tokens, targets, *_ in (each for own in encoded.samples for each in (own, own.rival) if each and is_chat):
            self._special_seen |= self._special.intersection(tokens)
            self._stops_seen.update(tokens[stop - 1] for stop in targets[1::2])


def _without(cells: Mapping[str, Any] | RowProblem, ignored: frozenset[str]) -> Mapping[str, Any] | RowProblem:
    return cells if isinstance(cells, RowProblem) else {key: cells[key] for key in cells if key not in ignored}


def _next_rows(rows: Iterator[Row]) -> list[Row]:
    taken, size = [], 0
    for row in itertools.islice(rows, _ROWS_TO_RECOGNISE):
        taken.append(row)
        cells = () if isinstance(row.cells, RowProblem) else row.cells.values()
        size += sum(
            len(cell) if isinstance(cell, str | bytes) else _OTHER_CELL_SIZE for cell in cells if cell is not None
        )
        if size > _CHARACTERS_AT_ONCE:
            break
    return taken


def _chunks(pending: Iterator[_Pending]) -> Iterator[list[_Pending]]:
    chunk, size = [], 0
    for item in pending:
        chunk.append(item)
        size += 0 if isinstance(item.example, RowProblem) else item.example.size
        if len(chunk) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _nothing_usable(report: SourceReport) -> str:
    if not report.rows_read:
        return f"{report.source} has no rows. A table needs a line of column names, and rows below it."
    reasons = "; ".join(f"{reason} ({places[0]})" for reason, places in list(report.skipped.items())[:5])
    remedy = "Raise --context_length." if "--context_length" in reasons else "Check the columns and their cells."
    return f"{report.source} has no usable row: {reasons}. {remedy}"
