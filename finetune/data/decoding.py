"""From a file's bytes to text, in whichever encoding it was saved."""

import codecs
import logging
import re
from pathlib import Path

import charset_normalizer

from finetune.errors import InputError

log = logging.getLogger(__name__)

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from error
    encoding = _encoding(path, content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: these bytes are not valid {error.encoding}. Save the file again as UTF-8."
        ) from error
    # Only where all line ends are alike were they converted as a whole. In a mixed file, those in cells are data.
    if text.count("\r\n") == text.count("\n"):
        text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return text


def _encoding(path: Path, content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    if start.count(0) > len(start) // 16:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    as_utf8 = content.decode("utf-8", "surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", as_utf8))
    # A file with real UTF-8 in it and a few bad bytes is damaged, and another encoding would garble the rest.
    if not invalid or len(re.findall("[^\x00-\x7f\udc80-\udcff]", as_utf8)) >= invalid:
        return "utf-8"
    # Detectors mistake short Western text for other code pages, so Windows' own gets the benefit of the doubt.
    match = (
        charset_normalizer.from_bytes(content, cp_isolation=["cp1252"]).best()
        or charset_normalizer.from_bytes(content).best()
    )
    if match is None:
        return "utf-8"
    line, text = next((n, line) for n, line in enumerate(str(match).split("\n"), 1) if not line.isascii())
    first = next(index for index, character in enumerate(text) if not character.isascii())
    log.warning(
        f"{path} is not UTF-8, and was read as {match.encoding}. If {text[max(0, first - 20) : first + 20]!r} "
        f"on line {line} looks wrong, save the file as UTF-8."
    )
    return match.encoding
