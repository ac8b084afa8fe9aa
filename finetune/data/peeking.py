"""What the first rows of the first source show, before any is tokenized: the objective, and what to learn from them."""

import itertools
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from finetune.config.dataset_names import name_of
from finetune.config.schema import SampleSettings
from finetune.data.formats.advice import guessed_flags, labelled_text, missing_header
from finetune.data.formats.examples import Pair
from finetune.data.formats.feedback import Verdicts, is_feedback
from finetune.data.formats.messages import HistoryFormat, MessagesFormat
from finetune.data.formats.pairs import GLUED, PairFormat, TextFormat
from finetune.data.formats.preferences import PreferenceFormat, PreferenceRecogniser
from finetune.data.formats.prompts import PromptsRecogniser
from finetune.data.formats.recognition import Recogniser, Rows
from finetune.data.formats.squad import with_questions_apart
from finetune.data.formatting import Formatted
from finetune.data.locating import locate
from finetune.data.reading.rows import Reading, Row, RowProblem, column_key
from finetune.data.tokenizing.tokens import attempt
from finetune.errors import InputError
from finetune.grading.functions import load_function

ROWS_SEEN = 1000


class Peek(NamedTuple):
    rows: int = ROWS_SEEN  # at most that
    kind: Literal["pairs", "conversations", "text", "unknown"] = "unknown"
    objective: str = "sft"
    flags: dict[str, str] | None = None  # for columns that make no known format
    glued: tuple[str, str] | None = None  # a prompt's and an answer's column, if nothing would set them apart


def peek(settings: SampleSettings) -> Peek:
    """What cannot be read twice, or only by running a custom dataset, is not looked at."""
    entry = settings.sources[0]
    if name_of(entry) == "custom_dataset" or hasattr(entry, "__next__"):
        return Peek()
    located = locate(entry, settings, lambda: None, for_evaluation=False)  # type: ignore[arg-type,return-value]
    source = located.train()
    if settings.formatting_func:
        source = Formatted(source.name, source, load_function(settings.formatting_func, "formatting_func"))
    used = (
        PromptsRecogniser(settings) if settings.reads_prompts else PreferenceRecogniser(settings, "kto")
    ).used_columns
    reading = Reading(used, lambda _: None, source.sheet, source.encoding, column_names=source.column_names)
    read = (row for table in source.tables(reading) for row in with_questions_apart(table.rows, used))
    rows = [row.cells for row in itertools.islice(read, ROWS_SEEN) if not isinstance(row.cells, RowProblem)]
    ignored = set(map(column_key, settings.ignore_columns or ()))
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key not in ignored]
    count = ROWS_SEEN if located.validation or len(settings.sources) > 1 else len(rows)
    return _recognised(settings, source.name, rows, columns)._replace(rows=count) if rows else Peek()


def _recognised(settings: SampleSettings, table: str, rows: Rows, columns: list[str]) -> Peek:
    is_open = "objective" not in settings.model_fields_set
    for objective in ("sft", "dpo", "kto") if is_open else (settings.objective,):
        own = settings.model_copy(update={"objective": objective})
        recogniser: Any = PreferenceRecogniser(own, objective) if own.reads_preferences else Recogniser(own)
        with suppress(InputError):
            found = (PromptsRecogniser(own) if own.reads_prompts else recogniser).recognise(table, rows, columns)
            inner = getattr(found, "supervised", found)
            if objective == "sft" and isinstance(found, PairFormat | MessagesFormat):
                others, is_chat = set(columns) - found.columns, isinstance(found, MessagesFormat)
                Verdicts(table).check([Row("", row) for row in rows], others, found.answer, is_chat)
            if isinstance(inner, MessagesFormat | HistoryFormat):
                return Peek(kind="conversations", objective=objective)
            if isinstance(found, TextFormat) and not settings.text_column and (flags := labelled_text(columns, rows)):
                return Peek(kind="pairs", flags=flags)
            if not isinstance(inner, PairFormat):
                return Peek(kind="text", objective=objective)
            kind: Any = "text" if getattr(found, "is_implicit", False) else "pairs"
            return Peek(kind=kind, objective=objective, glued=_glued(found, rows) if kind == "pairs" else None)
    is_unclear = missing_header(table, columns, rows) or any(is_feedback(key) and "label" not in key for key in columns)
    if is_unclear or settings.reads_preferences or settings.reads_prompts or settings.prompt_template:
        return Peek()  # reading it will say why
    named = (column and column_key(column) for column in (settings.prompt_column, settings.response_column))
    flags = guessed_flags(columns, rows, *named).flags
    kinds: dict[str, Any] = {"messages_column": "conversations", "text_column": "text", "prompt_column": "pairs"}
    return Peek(kind=next((kinds[flag] for flag in flags if flag in kinds), "unknown"), flags=flags)


def _glued(found: Any, rows: Rows) -> tuple[str, str] | None:
    """Of a pair's format, alone or inside that of preferences."""
    if not isinstance(found, PairFormat | PreferenceFormat):
        return None
    pair: Any = getattr(found, "supervised", found)
    examples = [attempt(pair.example, {**row, pair.answer: row.get(found.answer)}) for row in rows]
    is_common = 2 * sum(isinstance(each, Pair) and GLUED in each.notes for each in examples) > len(rows)
    return (pair.prompts[-1][1], found.answer) if is_common and len(pair.prompts[-1]) == 3 else None
