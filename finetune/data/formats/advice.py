"""What to tell someone whose table has no known format. The order of its columns counts for nothing."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from finetune.config.flags import as_flags
from finetune.data.formats.feedback import is_rejected
from finetune.data.formats.messages import holds_messages
from finetune.data.formats.pairs import as_template, separated_prompt, words_in
from finetune.data.reading.rows import is_message

# The likelier first.
_PROMPT_WORDS = (
    *("prompt", "instruction", "question", "query", "problem", "input", "dialogue", "dialog", "conversation"),
    *("article", "document", "review", "ticket", "mail", "email", "tweet", "sentence", "utterance", "user", "human"),
    *("text", "body", "message", "content", "description", "src", "source", "original", "passage", "context"),
)
_ANSWER_WORDS = (
    *("answer", "response", "completion", "output", "target", "tgt", "solution", "reply", "assistant", "summary"),
    *("translation", "highlights", "abstract", "label", "labels", "intent", "sentiment", "class", "category", "topic"),
)
_BOOKKEEPING = re.compile(
    r"|unnamed.*|(.*[ _.-])?(id|ids|uuid|guid|index|idx|no\.?|nr\.?|number|#|url|link|date|time|timestamp|created|at"
    r"|fname|filename|file|path|split|length|count)"
)
_OF_A_CORPUS = {"source", "language", "lang", "domain", "license", "author", "dump", "subset", "meta", "year", "score"}
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_FEWEST_ROWS_TO_COUNT = 6
_LONGEST_LABEL = 30

Rows = Sequence[Mapping[str, Any]]


class _Column(NamedTuple):
    name: str
    values: list[str]

    @property
    def length(self) -> float:
        return fmean(map(len, self.values))

    @property
    def is_numeric(self) -> bool:
        return all(map(_NUMBER.fullmatch, self.values))

    @property
    def is_categorical(self) -> bool:
        return len(self.values) >= _FEWEST_ROWS_TO_COUNT and len(set(self.values)) <= len(self.values) / 2

    @property
    def holds_labels(self) -> bool:
        return self.is_categorical and len(set(self.values)) > 1 and self.length <= _LONGEST_LABEL

    @property
    def is_serial(self) -> bool:
        """Such as t0, t1, t2."""
        is_unique = len(set(self.values)) == len(self.values) > 1
        return is_unique and not self.is_numeric and all(re.fullmatch(r"\S*\d\S*", value) for value in self.values)

    def rank(self, words: tuple[str, ...]) -> int:
        """`len(words)` if its name has none of them."""
        return min((words.index(word) for word in words_in(self.name) if word in words), default=len(words))

    def is_named(self, words: tuple[str, ...]) -> bool:
        return self.rank(words) < len(words)


def listed_columns(columns: Sequence[str]) -> str:
    return ", ".join(repr(column[:40]) for column in columns[:20]) + (", ..." if len(columns) > 20 else "")


def missing_header(table: str, columns: list[str], rows: Rows) -> str | None:
    """A message, if the names of the columns look like one more row."""
    found = [_Column(name, [name, *_values(name, rows)]) for name in columns]

    def is_data(column: _Column) -> bool:
        name, below = column.name, {value.casefold() for value in column.values[1:]}
        return bool(_NUMBER.fullmatch(name)) or name in below or len(name.split()) > 3 or name.endswith(("?", "!"))

    if columns == list(map(str, range(len(columns)))) or not any(map(is_data, found)):  # pandas numbers them so
        return None
    longest = max(found, key=lambda column: column.length)
    others = iter(["label"] if len(found) == 2 else (f"column{n}" for n in range(1, len(found))))
    names = ["text" if column is longest else next(others) for column in found]
    return (
        f"{table} seems to have no header, since its first row looks like data: {listed_columns(columns)}. "
        f"Name its columns in their order, as in {as_flags({'column_names': names})}; or add a line of names. "
        "If that row is the header, choose from it with --prompt_column and --response_column."
    )


def how_to_learn(columns: list[str], rows: Rows, prompt: str | None, answer: str | None) -> str:
    """`prompt` and `answer` are the columns that flags have named already."""
    if is_message(dict.fromkeys(columns)):
        return 'Each row is a single message. Put those of a conversation into one row, as {"messages": [...]}.'
    flags, candidates, prompt, answer = guessed_flags(columns, rows, prompt, answer)
    if "messages_column" in flags or "text_column" in flags:
        return (
            f"To learn {'all of its text' if 'text_column' in flags else 'the conversations'}, give {as_flags(flags)}"
        )
    more = "a template may hold several {columns}, and an instruct model takes --as_chat."
    if prompt and answer:
        return f"Going by their names and contents, try {_flags(prompt, answer)}; {more}"
    if len(candidates) == 2:
        first, second = candidates
        return (
            f"Nothing shows which is the answer. Give either {_flags(first, second)} or {_flags(second, first)}; {more}"
        )
    return f"Say what to learn, as in {_flags(prompt or 'COLUMN', answer or 'COLUMN')}; {more}"


class Guess(NamedTuple):
    flags: dict[str, str]  # empty unless it is complete
    candidates: Sequence[str] = ()
    prompt: str | None = None
    answer: str | None = None


def guessed_flags(columns: list[str], rows: Rows, prompt: str | None, answer: str | None) -> Guess:
    columns = [name for name in columns if not is_rejected(name)]
    chats = [name for name in columns if any(holds_messages(row.get(name), "user|human") for row in rows)]
    if chats and not (prompt or answer):
        return Guess({"messages_column": min(chats)})
    found = [_Column(name, _values(name, rows)) for name in sorted(columns) if not _BOOKKEEPING.fullmatch(name)]
    found = [each for each in found if each.values and (each.is_named(_ANSWER_WORDS) or not each.is_serial)]
    if len(found) == 1 and not (prompt or answer or found[0].holds_labels):
        return Guess({"text_column": found[0].name})
    answer = answer or _by_name([each for each in found if each.name != prompt], _ANSWER_WORDS)
    prompt = prompt or _prompt([each for each in found if each.name != answer])
    answer = answer or (prompt and _only_answer([each for each in found if each.name != prompt]))
    return Guess(_of_a_pair(prompt, answer) if prompt and answer else {}, [each.name for each in found], prompt, answer)


def labelled_text(columns: list[str], rows: Rows) -> dict[str, str]:
    """The flags for a column text that has its answer beside it. Empty for a corpus with metadata."""
    others = [name for name in columns if not set(words_in(name)) & _OF_A_CORPUS]
    guess = guessed_flags(others, rows, "text", None)
    answer = _Column(guess.answer or "", _values(guess.answer or "", rows))
    return guess.flags if guess.answer and (answer.holds_labels or answer.is_named(_ANSWER_WORDS)) else {}


def _values(column: str, rows: Rows) -> list[str]:
    """An answer may be JSON. Elsewhere, that is metadata."""
    kinds = str | int | float | dict | list if set(words_in(column)) & set(_ANSWER_WORDS) else str | int | float
    cells = (row.get(column) for row in rows)
    return [text for cell in cells if isinstance(cell, kinds) and (text := str(cell).strip())]


def _by_name(columns: list[_Column], words: tuple[str, ...]) -> str | None:
    named = [column for column in columns if column.is_named(words)]
    return min(named, key=lambda column: (column.rank(words), column.is_numeric)).name if named else None


def _prompt(columns: list[_Column]) -> str | None:
    """By its name, or else because it is much the longest."""
    texts = [each for each in columns if not (each.is_numeric or each.is_categorical)] or columns
    texts = [each for each in texts if not each.is_named(_ANSWER_WORDS)]
    longest = sorted(texts, key=lambda column: -column.length)
    stands_out = len(longest) == 1 or (len(longest) > 1 and longest[0].length >= 2 * longest[1].length)
    named = _by_name([each for each in longest if not stands_out or 4 * each.length > longest[0].length], _PROMPT_WORDS)
    return named or (longest[0].name if stands_out else None)


def _only_answer(columns: list[_Column]) -> str | None:
    fitting = columns if len(columns) == 1 else [column for column in columns if column.is_categorical]
    fitting = [column for column in fitting if len(set(column.values)) > 1] or fitting  # a constant teaches nothing
    return fitting[0].name if len(fitting) == 1 else None


def _flags(prompt: str, answer: str) -> str:
    return as_flags(_of_a_pair(prompt, answer))


def _of_a_pair(prompt: str, answer: str) -> dict[str, str]:
    """With a template, or the answer would follow the prompt's last letter."""
    before, _, after = separated_prompt(prompt, answer)
    template = as_template((before, "prompt", after)).replace("\n", "\\n")
    return {"prompt_column": prompt, "response_column": answer, "prompt_template": template}
