"""From a file's bytes to text, in whichever encoding it was saved, gzipped or not."""

import codecs
import gzip
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

import charset_normalizer

from finetune.data.reading.limits import RECORD_CHARACTERS, check_expansion, record_too_long
from finetune.errors import InputError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BLOCK_BYTES = 2**20
_BAD_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    converts_line_ends: bool

    @classmethod
    def examine(cls, path: Path, remark: Callable[[str], None]) -> Self:
        """Reads all of the file, so that bad bytes and too many of them are refused before any row is tokenized."""
        encoding = _marked_encoding(path)
        try:
            return cls(path, encoding or "utf-8", _has_one_line_end(path, encoding or "utf-8"))
        except InputError as error:
            guess = None if encoding or not isinstance(error.__cause__, UnicodeError) else _guess(path, remark)
            if guess is None:
                raise
            return cls(path, guess, _has_one_line_end(path, guess))

    def open(self) -> IO[str]:
        return io.TextIOWrapper(_open(self.path), self.encoding, newline=None if self.converts_line_ends else "")

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number in itertools.count(1):
                if not (line := file.readline(RECORD_CHARACTERS + 1)):
                    return
                if len(line) > RECORD_CHARACTERS:
                    raise record_too_long(self.path, number)
                yield line

    def first_lines(self) -> list[str]:
        """Enough of the start to tell how the file is laid out. The last line may be cut."""
        with self.open() as file:
            return list(itertools.islice(io.StringIO(file.read(_BLOCK_BYTES), newline=""), 30))


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with _open(path) as file:
        while block := file.read(_BLOCK_BYTES):
            # Against the part that is read so far, so that a large bomb is refused as soon as a small one.
            check_expansion(path, file.tell(), os.lseek(file.fileno(), 0, os.SEEK_CUR))
            yield block


def _marked_encoding(path: Path) -> str | None:
    with _open(path) as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 16 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _has_one_line_end(path: Path, encoding: str) -> bool:
    """Only where all line ends are alike were they converted as a whole. In a mixed file, those in cells are data."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=False)
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding.replace("charmap", encoding), "replace").count("\n")
        raise InputError(
            f"{path}, line {line}: these bytes are not valid {encoding}. Save the file again as UTF-8."
        ) from error
    return isinstance(decoder.newlines, str)


def _guess(path: Path, remark: Callable[[str], None]) -> str | None:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = 0
    line, sample = 1, b""
    for block in _blocks(path):
        text = decoder.decode(block)
        bad = _BAD_BYTE.subn("", text)[1]
        invalid, valid = invalid + bad, valid + len(text) - len(text.encode("ascii", "ignore")) - bad
        if not sample and block.isascii():
            line += block.count(b"\n")
        elif not sample:
            sample = block if len(block) < _BLOCK_BYTES else block[: block.rfind(b"\n") + 1] or block
    # A file with real UTF-8 in it and a few bad bytes is damaged, and another encoding would garble the rest.
    if valid and valid >= invalid:
        return None
    # Detectors mistake short Western text for other code pages, so Windows' own gets the benefit of the doubt.
    match = (
        charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]).best()
        or charset_normalizer.from_bytes(sample).best()
    )
    accent = re.search("[^\x00-\x7f]", str(match))
    if match is None or accent is None:
        return None
    text, at = accent.string, accent.start()
    line += text.count("\n", 0, at)
    remark(
        f"{path} is not UTF-8, and was read as {match.encoding}. If {text[max(0, at - 20) : at + 20]!r} "
        f"on line {line} looks wrong, save the file as UTF-8."
    )
    return match.encoding
