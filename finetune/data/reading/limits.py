"""Bounds far above real data, at which a damaged or hostile file is refused instead of filling the memory."""

from pathlib import Path

from finetune.errors import InputError

RECORD_CHARACTERS = 2**24
NESTING = 64
MESSAGES = 2000
EXPANSION = 400
EXPANSION_ALLOWANCE = 2**27  # up to this many bytes, any ratio is fine

RECORD_TOO_LONG = f"the record has more than {RECORD_CHARACTERS:,} characters"
NESTED_TOO_DEEPLY = f"the record is nested too deeply, more than {NESTING} levels"


def record_too_long(
    path: Path, line: int, remedy: str = "Split it, or close the quote that is left open."
) -> InputError:
    return InputError(f"{path}, line {line}: {RECORD_TOO_LONG}. {remedy}")


def check_expansion(path: Path, unpacked_bytes: int, packed_bytes: int | None = None) -> None:
    if unpacked_bytes > EXPANSION_ALLOWANCE and unpacked_bytes > EXPANSION * (packed_bytes or path.stat().st_size):
        raise InputError(
            f"{path} unpacks to more than {EXPANSION} times its size, which real data does not. "
            "If you trust it, save it uncompressed as CSV or JSONL."
        )
