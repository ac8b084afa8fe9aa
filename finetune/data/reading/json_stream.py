"""JSON values, one at a time, out of a file that may be larger than the memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from finetune.data.reading.limits import NESTED_TOO_DEEPLY, RECORD_CHARACTERS, record_too_long
from finetune.errors import InputError

SPACE = re.compile(r"[\s\ufeff]*")
_READ_AT_ONCE = 2**18


class SpelledFloat(float):
    """The answer 1.50 is not 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


class RepeatedKeys(dict[str, Any]):
    """An object in which a key stood twice."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeated = RepeatedKeys(members)
    repeated.pairs = pairs
    return repeated


# NaN is how pandas writes a missing value. People type tabs into strings.
DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=SpelledFloat, parse_constant=lambda _: None, strict=False
)


class JsonStream:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._advance(SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number may go on in the part that is not read yet.
                if end < len(self._text) - 2 or not self._read_more():
                    self._advance(end)
                    return value
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_off and self._read_more()):
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    raise self._invalid(error.msg.removesuffix(" starting at"), line) from error
            except RecursionError:
                raise InputError(f"{self._path}, line {self.line}: {NESTED_TOO_DEEPLY}. Remove it.") from None
            except ValueError as error:
                raise self._invalid("a number has thousands of digits", self.line) from error

    def entries(self, brackets: str) -> Iterator[None]:
        """Stops before each entry of an array or an object, which the caller then reads."""
        self._take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self._take(",")
        self._take(brackets[1])

    def keys(self) -> Iterator[str]:
        for _ in self.entries("{}"):
            if self.peek() != '"':
                raise self._invalid("Expecting a name in double quotes", self.line)
            key = self.value()
            self._take(":")
            yield key

    def _take(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self._invalid(f"Expecting {character!r}" if found else "the file ends too early", self.line)
        self._at += 1

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        unread = len(self._text) - self._at
        if unread > RECORD_CHARACTERS:
            raise record_too_long(self._path, self.line, "Split it. From pandas, use to_json(orient='records').")
        if more := self._file.read(min(max(unread, _READ_AT_ONCE), RECORD_CHARACTERS + 1 - unread)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, line: int) -> InputError:
        return InputError(f"{self._path}, line {line}: invalid JSON ({cause}). Correct or remove that row.")
