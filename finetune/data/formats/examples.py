"""The four kinds of thing that a row can teach. `size` is about how much memory one takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from finetune.data.prompt_format import Prompt

IMAGE_MARK = "\ufdd6"  # a character that Unicode keeps out of text
_IMAGE_SIZE = 2**16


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


Example = Pair | Conversation | Document | Tokenized
