"""The six kinds of thing that a row can teach, and its cells as text. `size` is about the memory that one takes."""

import ast
import datetime
import decimal
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from finetune.data.prompt_format import Prompt
from finetune.data.reading.json_files import DECODER, SpelledFloat
from finetune.data.reading.rows import NESTED_TOO_DEEPLY, NESTING, RECORD_CHARACTERS, RECORD_TOO_LONG, Malformed

IMAGE_MARK = "\ufdd6"  # a character that Unicode keeps out of text
_IMAGE_SIZE = 2**16
IMAGE_PARTS = ("image", "image_url", "input_image")

_LONGEST_PYTHON_LITERAL = 2**20
_STRING_OR_NUMPY = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{|array(?=\()|,\s*dtype=[\w'<]+""")


def shortened(text: str, most: int) -> str:
    """The middle goes, since the start tends to hold the task and the end the question."""
    if len(text) <= most:
        return text
    head, tail = (most + 1) // 2, len(text) - most // 2
    return f"{text[:head]} {IMAGE_MARK * text.count(IMAGE_MARK, head, tail)}{text[tail:]}".strip()


@dataclass(frozen=True)
class Pair:
    prompt: Prompt
    values: Mapping[str, str]
    answer: str
    system: str = ""
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(map(len, self.values.values())) + len(self.answer) + len(self.system)

    @property
    def question(self) -> str:
        return "".join(self.values[part] if index % 2 else part for index, part in enumerate(self.prompt))

    def capped(self, most: int) -> Self:
        """With no piece of the prompt's content longer than `most` characters."""
        values = {column: shortened(text, most) for column, text in self.values.items()}
        return replace(self, values=values, system=shortened(self.system, most))

    def as_conversation(self) -> "Conversation":
        contents = {"system": self.system, "user": self.question, "assistant": self.answer}
        turns = [Turn({"role": role, "content": text}, role == "assistant") for role, text in contents.items() if text]
        return Conversation(turns, notes=self.notes, pair=self)


class Turn(NamedTuple):
    message: dict[str, Any]  # as chat templates take it
    trained: bool
    unread_keys: tuple[str, ...] = ()
    images: tuple[Any, ...] = ()  # one for each IMAGE_MARK in the content: as given, and later as a Picture

    @property
    def role(self) -> str:
        return self.message["role"]  # type: ignore[no-any-return]

    @property
    def content(self) -> str:
        return self.message["content"]  # type: ignore[no-any-return]

    def saying(self, content: str) -> "Turn":
        return self._replace(message={**self.message, "content": content})


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    pair: Pair | None = None  # what it was made from

    @property
    def size(self) -> int:
        return sum(len(turn.content) + 100 for turn in self.turns) + _IMAGE_SIZE * len(self.images)

    @property
    def images(self) -> list[Any]:
        return [image for turn in self.turns for image in turn.images]

    def capped(self, most: int) -> "Conversation":
        if self.pair:
            return self.pair.capped(most).as_conversation()
        turns = [turn if turn.trained else turn.saying(shortened(turn.content, most)) for turn in self.turns]
        return replace(self, turns=turns)


@dataclass(frozen=True)
class Document:
    text: str

    @property
    def size(self) -> int:
        return len(self.text)


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    trained: list[bool]
    media: tuple[bytes, ...] = ()

    @property
    def size(self) -> int:
        return 4 * len(self.tokens)


@dataclass(frozen=True)
class Judged:
    """Both answers of a pair, or the one of a labelled row. Each comes with the prompt."""

    chosen: Pair | Conversation | None
    rejected: Pair | Conversation | None

    @property
    def sides(self) -> list[Pair | Conversation]:
        return [side for side in (self.chosen, self.rejected) if side is not None]

    @property
    def size(self) -> int:
        return sum(side.size for side in self.sides)


@dataclass(frozen=True)
class Asked:
    """A prompt that the model will answer itself."""

    prompt: Pair | Conversation
    columns: str  # for the rewards, as JSON

    @property
    def size(self) -> int:
        return self.prompt.size + len(self.columns)


Example = Pair | Conversation | Document | Tokenized | Judged | Asked


def text_of(cell: Any, name: str) -> str:
    """Empty for a missing value, so that the word "None" is never trained on."""
    if not isinstance(cell, str):
        cell = _spelled(cell.tolist() if hasattr(cell, "tolist") else cell, name)
    if len(cell) > RECORD_CHARACTERS:
        raise Malformed(RECORD_TOO_LONG, "Split it.")
    if not cell.isascii():
        try:
            cell.encode()
        except UnicodeEncodeError as error:
            raise Malformed(
                f"{name} holds half of a character, as when an emoji is cut", f"Remove {cell[error.start]!a}."
            ) from error
    return str(cell)


def _spelled(cell: Any, name: str) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, SpelledFloat):
        return cell.spelling
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float | decimal.Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    if isinstance(cell, bytes):
        return cell.decode("utf-8", "surrogateescape")
    kind = "a list" if isinstance(cell, list | tuple) else "an object"
    raise Malformed(f"{name} is {kind}", "Write it as one piece of text.")


def data_of(cell: Any, name: str) -> Any:
    """Lists and dicts, also where a table could hold them only as text. None for a missing value."""
    if isinstance(cell, str):
        cell = _parsed(cell, name) if cell.strip() else None
    return _plain(cell, name, NESTING)


def _parsed(text: str, name: str) -> Any:
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise Malformed(NESTED_TOO_DEEPLY, "Remove it.") from None
    except ValueError as error:
        # pandas writes a list to CSV as Python spells it. numpy leaves the commas out, and writes array(...) inside.
        literal = _STRING_OR_NUMPY.sub(
            lambda match: match[1] or ("}, {" if match[0].startswith("}") else ""),
            text.strip()[:_LONGEST_PYTHON_LITERAL],
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(literal)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise Malformed(f"{name} is text, and not valid JSON", f"Correct it ({error}).") from error


def _plain(value: Any, name: str, levels_left: int) -> Any:
    if levels_left < 0:
        raise Malformed(NESTED_TOO_DEEPLY, "Remove it.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and value.get("type") in IMAGE_PARTS:
        return dict(value)  # it may hold bytes or a PIL image
    if isinstance(value, Mapping):
        return {text_of(key, name): _plain(item, name, levels_left - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _plain(item, name, levels_left - 1) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if value is None or isinstance(value, int | float) else text_of(value, name)
