"""Changing files so that a kill or a power cut leaves the old state or the new one."""

import os
import shutil
from pathlib import Path


def flush(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)
    flush(path.parent)


def publish_folder(partial: Path, final: Path) -> None:
    """Give a folder, whose files are already flushed, its final name."""
    flush(partial)
    partial.rename(final)
    flush(final.parent)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that half of it is never left under its name."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))
