"""Rows that only ask. The prompt is read as in supervised training, and every column goes to the rewards."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from finetune.config.data_settings import FormatSettings
from finetune.data.formats.advice import listed_columns, missing_header
from finetune.data.formats.examples import Asked, Conversation, Pair
from finetune.data.formats.history import may_be_history
from finetune.data.formats.messages import HistoryFormat, MessageReader, MessagesFormat, holds_messages
from finetune.data.formats.pairs import KNOWN_PAIRS, OWN_TEMPLATE, VERBATIM, PairFormat, first_of, users_prompt
from finetune.data.formats.recognition import (
    ANSWERS,
    ASKS,
    GEMINI_COLUMN,
    MESSAGES_COLUMNS,
    SYSTEM_COLUMNS,
    TOOLS_COLUMNS,
    Recogniser,
    Rows,
    first_cell,
)
from finetune.data.formats.squad import ANSWER_COLUMNS, answers_in
from finetune.data.reading.rows import NESTED_TOO_DEEPLY, Malformed, Unusable, column_key
from finetune.errors import InputError

_PROMPT = VERBATIM.asks[0]
_RIGHT_ANSWERS = ("answer", "ground_truth", "solution")  # beside these, a response is some model's attempt


@dataclass(frozen=True)
class PromptsFormat:
    supervised: PairFormat | MessagesFormat
    answer: str | None  # the column that the rewards get under that name
    holds_answers: bool  # whether a conversation's last turn may be one
    spellings: Mapping[str, str]  # of the columns' names, as the source has them

    @property
    def name(self) -> str:
        return OWN_TEMPLATE if self.supervised.name == OWN_TEMPLATE else "prompts"

    def remark(self, columns: Collection[str]) -> str | None:
        """Says what becomes of the columns beside the prompt, unless their names do."""
        found = self.supervised
        asked = found.columns - {found.answer} if isinstance(found, PairFormat) else found.columns
        unseen = [key for key in columns if key not in (*asked, self.answer, "")]
        said = [f"Rewards get {self.answer} as the answer."] * (self.answer not in (None, "answer"))
        said += [f"Only rewards see these columns, and the model does not: {listed_columns(unseen)}."] * bool(unseen)
        return " ".join(said) or None

    def example(self, cells: Mapping[str, Any]) -> Asked:
        asked, answer = self._prompt_and_answer(cells)
        if self.answer in ANSWER_COLUMNS and not _is_plain_list(cells.get(self.answer)):
            answer = answers_in(cells, self.answer, may_be_json=False)
        elif self.answer and cells.get(self.answer) is not None:
            answer = cells[self.answer]
        columns = {self.spellings.get(key, key): cell for key, cell in cells.items() if key and key != _PROMPT}
        columns |= {"answer": answer} if self.answer or answer is not None else {}
        as_text = asked if isinstance(asked, Pair) else asked.pair
        columns[_PROMPT] = as_text.question if as_text else [turn.message for turn in asked.turns]  # type: ignore[union-attr]
        try:
            return Asked(asked, json.dumps(as_data(columns)))
        except RecursionError:
            raise Malformed(NESTED_TOO_DEEPLY, "Remove it.") from None

    def _prompt_and_answer(self, cells: Mapping[str, Any]) -> tuple[Pair | Conversation, Any]:
        found, answer = self.supervised, None
        if isinstance(found, PairFormat):
            if any(holds_messages(cells.get(key)) for key in found.prompts[0][1::2]):
                raise Malformed("the prompt is a list of messages, and the first is text", "Write all in one way.")
            pair = found.asking(cells)
            if not found.is_chat:
                return pair, None
            talk = pair.as_conversation()
            if isinstance(found, HistoryFormat):
                turns = found.reader.with_history(talk.turns, cells, found.history)
                talk = talk if turns is talk.turns else Conversation(turns, notes=talk.notes)
        else:
            talk = found.asking(cells)
        if talk.turns[-1].role == "assistant" and not self.holds_answers:
            raise Malformed("the prompt ends with the assistant's turn", "End it with the user's.")
        turns = list(talk.turns)
        while turns and turns[-1].role == "assistant":
            last = turns.pop()
            answer = answer or last.content or None
        if all(turn.role == "system" for turn in turns):
            raise Unusable("no turn to answer")
        return replace(talk, turns=[turn._replace(trained=False) for turn in turns]), answer


def _is_plain_list(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(each, str | int | float) for each in cell)


def as_data(cell: Any) -> Any:
    """What JSON can hold. Anything else, such as a date, becomes its text."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, Mapping):
        return {str(key): as_data(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple | set | frozenset):
        return list(map(as_data, cell if isinstance(cell, list | tuple) else sorted(cell, key=repr)))
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)


class PromptsRecogniser:
    """Answers the calls of a `Recogniser`."""

    def __init__(self, settings: FormatSettings) -> None:
        self._flags = {
            flag: column_key(column)
            for flag in ("prompt_column", "response_column", "messages_column")
            if (column := getattr(settings, flag))
        }
        template = settings.prompt_template
        self._template = users_prompt(template, self._flags.get("prompt_column")) if template else None
        self._is_chat, self._supervised = settings.asks_for_chat, Recogniser(settings)
        self.ignored = self._supervised.ignored
        self.spellings: dict[str, str] = {}

    def used_columns(self, columns: Collection[str]) -> set[str]:
        kept = set(columns) - self.ignored - {""}
        return kept if self._ask(kept) else set()

    def recognise(self, table: str, rows: Rows, columns: list[str]) -> PromptsFormat:
        listed = f"Its columns are: {listed_columns(columns)}."
        slots = [("prompt_template", column) for column in (self._template or ())[1::2]]
        for flag, column in (*self._flags.items(), *slots):
            if column not in columns:
                raise InputError(f"{table} has no column {column!r}, which --{flag} names. {listed}")
        if (ask := self._ask(columns)) is None:
            raise InputError(
                missing_header(table, columns, rows)
                or f"--objective grpo needs prompts, and {table} has no column of a known name for them. {listed} "
                "Name it with --prompt_column, or build a prompt with --prompt_template."
            )
        found = self._format(ask, rows, columns)
        in_prompt = found.prompts[0][1::2] if isinstance(found, PairFormat) else (ask,)
        named = (self._flags.get("response_column"), *_RIGHT_ANSWERS, found.answer, *ANSWERS)
        answer = next((key for key in named if key in columns and key not in in_prompt), None)
        if "response_column" in self._flags and answer != self._flags["response_column"]:
            raise InputError(f"{table}: {named[0]} would be both in the prompt and the answer. Name another column.")
        with_history = self._supervised.with_history(found, rows, list(filter(may_be_history, columns)))
        assert isinstance(with_history, PairFormat | MessagesFormat)
        return PromptsFormat(with_history, answer, ask not in ASKS, self.spellings)

    def widened(
        self, table: str, found: PromptsFormat, rows: Rows, before: Collection[str], columns: list[str]
    ) -> PromptsFormat:
        """With the optional columns that only these later rows have."""
        if len(before) == len(columns):
            return found
        wider = self.recognise(table, rows, columns)
        is_same = isinstance(wider.supervised, type(found.supervised)) and self._ask(before) == self._ask(columns)
        return wider if is_same else found

    def _ask(self, columns: Collection[str]) -> str | None:
        """`prompt` goes first, since data that was prepared for TRL keeps the columns that it was made from."""
        flagged = self._flags.get("messages_column") or self._flags.get("prompt_column")
        named = self._template[1:2] if self._template else (flagged,) if flagged else ()
        known = named or (_PROMPT, *MESSAGES_COLUMNS, *ASKS, GEMINI_COLUMN)
        return next((key for key in known if key in columns), None)

    def _format(self, ask: str, rows: Rows, columns: list[str]) -> PairFormat | MessagesFormat:
        system = first_of(SYSTEM_COLUMNS, columns)
        if self._template:
            return PairFormat(OWN_TEMPLATE, (self._template,), "", system, self._is_chat)
        first = first_cell(rows, ask)
        if (
            "messages_column" in self._flags
            or holds_messages(first, "user|human|system")
            or (ask in MESSAGES_COLUMNS and not self._flags and str(first).lstrip().startswith("["))
        ):
            reader = MessageReader(self.ignored, reads_marks=False)
            return MessagesFormat(ask, system, first_of(TOOLS_COLUMNS, columns), reader=reader)
        fitting = [known for known in KNOWN_PAIRS if ask in known.asks] or [VERBATIM]
        known = next((each for each in fitting if set(each.answers) & set(columns)), fitting[0])
        prompts = known.prompts(ask, columns, self._is_chat)
        return PairFormat(known.name, prompts, first_of(known.answers, columns), system, self._is_chat)
