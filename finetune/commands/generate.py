"""`finetune generate`: one prompt, a file of them, or a chat."""

import itertools
import json
import logging
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.config.data_settings import DataSettings
from finetune.config.dataset_names import exists, expanded, file_kind
from finetune.config.verb_settings import GenerateSettings
from finetune.data.formats.history import may_be_history
from finetune.data.formats.messages import IMAGE_COLUMNS, holds_messages
from finetune.data.formats.recognition import GEMINI_COLUMN, MESSAGES_COLUMNS, SYSTEM_COLUMNS, TOOLS_COLUMNS
from finetune.data.formats.squad import with_questions_apart
from finetune.data.reading.decoding import TextFile
from finetune.data.reading.files import read_file
from finetune.data.reading.rows import (
    OVERLONG_LINE,
    RECORD_TOO_LONG,
    Malformed,
    Reading,
    Row,
    RowProblem,
    Unusable,
    column_key,
)
from finetune.data.tokenizing.encoder import Question
from finetune.data.writing import check_new_table, new_table
from finetune.errors import InputError
from finetune.generation.asking import warn_if_formatted
from finetune.generation.generator import Generator, Request, prompt_text
from finetune.generation.sampling import Key, Sampling
from finetune.runs.loading import Reopened, reopen
from finetune.tracking.console import counted, is_first_process, printable, stderr
from finetune.tracking.progress import Tally

log = logging.getLogger(__name__)

# For each rank. Among more rows, more have about the same length, and so share a batch with little padding.
_ROWS_AT_ONCE, _ROWS_WITH_IMAGES_AT_ONCE = 512, 32
_OF_TRAINING = {"prompt_template", "response_column", "as_chat", "chat_template"}


def generate(options: GenerateSettings, flags: Mapping[str, Any]) -> None:
    file = flags.get("dataset")
    if file and options.prompt:
        raise InputError("--prompt and --dataset both say what to answer. Give one of them.")
    if file and not (exists(file) and expanded(file).is_file()):
        raise InputError(f"--dataset {file} is not a file. Give a table of prompts, or a text with one on each line.")
    if file and options.images:
        raise InputError("--images goes with --prompt. Name each row's images in a column image.")
    if fixed := sorted(flags.keys() & _OF_TRAINING):
        raise InputError(f"The model is asked as it was trained, so --{fixed[0]} has no effect. Leave it out.")
    if options.output and not file:
        raise InputError("--output is for the rows of --dataset. Give that too; > FILE saves a single answer.")
    if options.output:
        check_new_table(expanded(options.output))
    opened = reopen(options.checkpoint, flags)
    if options.images and not opened.encoder.vision:
        raise InputError("--images needs a vision model. Leave it out.")
    warn_if_formatted(opened.was_formatted)
    asker = _Asker(opened, options)
    if file:
        asker.answer_rows(expanded(file))
    elif options.prompt:
        asker.answer_aloud([options.prompt])
    elif opened.world.size > 1:
        raise InputError("A chat needs one process. Give --prompt or --dataset.")
    else:
        asker.answer_aloud(_typed_lines())


class _Asker:
    def __init__(self, opened: Reopened, options: GenerateSettings) -> None:
        self._opened, self._options = opened, options
        self._sampling = Sampling.of(opened.settings, opened.settings.seed)
        self._format = opened.asking_format
        # The run's own names for the columns that have one meaning.
        flagged = {"messages": opened.settings.messages_column, "prompt": opened.settings.prompt_column}
        if not (self._format.prompts or self._format.is_chat):
            flagged["prompt"] = opened.settings.text_column or "text"
        self._meanings = {column_key(column): meaning for meaning, column in flagged.items() if column}
        self._columns = self._format.prompts[-1][1::2] if self._format.prompts else ("prompt",)

    def answer_aloud(self, prompts: Iterator[str] | list[str]) -> None:
        """A chat model remembers the earlier turns."""
        generator, limit = self._generator(), self._opened.settings.max_new_tokens
        history: list[dict[str, str]] = []
        for number, prompt in enumerate(prompts):
            cells = self._cells({"prompt": prompt, "images": self._options.images})
            if self._format.is_chat:
                history.append({"role": "user", "content": self._opened.encoder.user_turn(self._format, cells)})
                cells["messages"] = history
            request = Request(self._opened.encoder.prompt(self._format, cells), Key(number))
            answer = generator.answer(request, limit, self._sampling, _show)
            _show("\n")
            history.append({"role": "assistant", "content": answer or "..."})

    def answer_rows(self, path: Path) -> None:
        spellings: dict[str, str] = {}
        rows = list(_prompt_rows(path, self._read_columns, self._opened.settings, spellings))
        if not rows:
            raise InputError(f"{path} has no rows. Write a prompt on each line, or in the column {self._columns[0]}.")
        lines = self._lines(path, rows, self._bad_rows(path, rows))  # before the model is loaded or anything is printed
        if not (self._options.output and is_first_process()):
            for row, line in zip(rows, lines, strict=True):
                _show(json.dumps({"place": row.place, **line}) + "\n")
            return
        cells = [{} if isinstance(row.cells, RowProblem) else row.cells for row in rows]
        columns = {key: spellings.get(key, key) for own in cells for key in own}
        added = {
            key: _unused_name(key, columns) for key in ("answer", "skipped")[: 1 + self._opened.settings.skip_bad_rows]
        }
        with new_table(output := expanded(self._options.output), [*columns.values(), *added.values()]) as write:
            for own, line in zip(cells, lines, strict=True):
                write({columns[key]: own[key] for key in own} | {name: line.get(key) for key, name in added.items()})
        log.info(f"Wrote {counted(len(rows), 'row')} to {output}, with the answers in the column {added['answer']}.")

    def _lines(self, path: Path, rows: list[Row], skipped: Mapping[int, str]) -> Iterator[dict[str, Any]]:
        opened, generator = self._opened, self._generator()
        tally = Tally(len(rows) - len(skipped), "prompts answered")
        size = opened.world.data_size * (_ROWS_WITH_IMAGES_AT_ONCE if opened.encoder.vision else _ROWS_AT_ONCE)
        for first in range(0, len(rows), size):
            some = range(first, min(first + size, len(rows)))
            usable = [index for index in some if index not in skipped]
            questions = [self._question(path, rows[index]) for index in usable]
            answers = generator.answers(questions, opened.settings.max_new_tokens, self._sampling, usable, tally)
            answered = zip(questions, answers, strict=True)
            for index in some:
                if index in skipped:
                    yield {"prompt": None, "answer": None, "skipped": skipped[index]}
                else:
                    asked, answer = next(answered)
                    yield {"prompt": prompt_text(opened.encoder.tokenizer, asked.tokens), "answer": answer}

    def _read_columns(self, columns: Collection[str]) -> set[str]:
        used = self._used_columns(columns)
        return set(columns) - {""} if used and self._options.output else used

    def _bad_rows(self, path: Path, rows: list[Row]) -> dict[int, str]:
        """Why each cannot be answered, by its index."""
        skips, causes = self._opened.settings.skip_bad_rows, {}
        for index, row in enumerate(rows):
            try:
                self._question(path, row)
            except InputError as error:
                causes[index], where = str(error), f"{path}, {row.place}"
                if not skips or len(causes) == len(rows):
                    way_out = "" if skips else " --skip_bad_rows skips and counts such rows."
                    raise InputError(f"{where}: {error}{way_out}") from None
        if causes:
            places = ", ".join(rows[index].place for index in itertools.islice(causes, 5))
            log.warning(f"{path}: {counted(len(causes), 'row')} skipped, with null as the answer ({places}).")
        return causes

    def _generator(self) -> Generator:
        opened = self._opened
        return Generator(opened.tuned().model, opened.encoder.tokenizer, opened.precision, opened.world)

    def _used_columns(self, columns: Collection[str]) -> set[str]:
        asking = {"prompt", *self._meanings, *MESSAGES_COLUMNS, *([GEMINI_COLUMN] if self._format.is_chat else [])}
        asking.update(*(each[1::2] for each in self._format.prompts))
        beside = {*SYSTEM_COLUMNS, *IMAGE_COLUMNS, *TOOLS_COLUMNS, *filter(may_be_history, columns)}
        return (asking | beside) & set(columns) if asking & set(columns) else set()

    def _question(self, path: Path, row: Row) -> Question:
        if isinstance(row.cells, RowProblem):
            raise InputError(f"{row.cells.cause}. {row.cells.remedy}")
        if not self._used_columns(row.cells):
            raise InputError(f"there is no column {self._columns[0]}. Its columns are: {', '.join(row.cells)}.")
        ignored = set(map(column_key, self._opened.settings.ignore_columns or ()))
        cells = {name: cell for name, cell in row.cells.items() if name not in ignored}
        if (
            self._format.is_chat
            and not self._format.prompts
            and holds_messages(cells.get("prompt"), "user|human|system")
        ):
            cells.setdefault("messages", cells["prompt"])  # as TRL's data has them
        return self._opened.encoder.prompt(self._format, self._cells(cells), path.parent)

    def _cells(self, given: Mapping[str, Any]) -> dict[str, Any]:
        cells = {self._meanings[name]: given[name] for name in given.keys() & self._meanings.keys()} | dict(given)
        if "prompt" in cells and not cells.keys() & set(self._columns):
            if len(set(self._columns)) > 1:
                raise InputError(f"The prompt has the columns {', '.join(self._columns)}. Give them in a --dataset.")
            cells[self._columns[0]] = cells["prompt"]
        if self._options.system and not any(cells.get(name) for name in SYSTEM_COLUMNS):
            cells[SYSTEM_COLUMNS[0]] = self._options.system
        return cells


def _unused_name(name: str, columns: Collection[str]) -> str:
    return _unused_name(f"generated_{name}", columns) if name in columns else name


def _prompt_rows(path: Path, used_columns: Any, settings: DataSettings, spellings: dict[str, str]) -> Iterator[Row]:
    def remark(text: str) -> None:
        stderr.print(printable(text), markup=False)

    if file_kind(path.name) == "text":
        lines = enumerate(TextFile.examine(path, remark, settings.encoding).lines(), 1)
        too_long = Malformed(RECORD_TOO_LONG, "Split it.")
        return (
            Row(f"line {number}", too_long if line == OVERLONG_LINE else {"prompt": line.rstrip("\r\n")})
            for number, line in lines
            if line.strip()
        )
    reading = Reading(used_columns, remark, settings.dataset_config, settings.encoding, spellings=spellings)
    reading = replace(reading, column_names=settings.column_names or (), keeps_empty_rows=settings.skip_bad_rows)
    rows = with_questions_apart(read_file(path, reading), used_columns)
    return (row for row in rows if settings.skip_bad_rows or not isinstance(row.cells, Unusable))


def _typed_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        stderr.print("Type a message, or Ctrl-D to end.")
    while True:
        print(("> " if is_typed else ""), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(text: str) -> None:
    if is_first_process():
        print(printable(text), end="", flush=True)
