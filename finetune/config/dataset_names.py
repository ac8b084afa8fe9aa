"""What a value of `--dataset` names: recipes, paths, globs, Hub ids or Python objects."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

RECIPES = ("samsum_dataset", "alpaca_dataset", "grammar_dataset", "custom_dataset", "demo_dataset")
FILE_KINDS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}

_HUB_REFERENCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::(.+))?")


class HubReference(NamedTuple):
    name: str
    config: str | None
    split: str | None


def listed(value: Any) -> tuple[Any, ...]:
    """The sources in a value. A list of rows is one source."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,) if exists(value) else tuple(name.strip() for name in value.split(",") if name.strip())
    if isinstance(value, list | tuple) and value and not _is_row(value[0]):
        return tuple(os.fspath(source) if isinstance(source, os.PathLike) else source for source in value)
    return (value,)


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_dataset_dict(value)


def is_dataset_dict(value: Any) -> bool:
    return type(value).__name__.endswith("DatasetDict")  # by name, since importing datasets takes seconds


def name_of(source: Any) -> str:
    return source if isinstance(source, str) else f"<{type(source).__name__}>"


def expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  pathlib's raises on an unknown user


def exists(name: str) -> bool:
    return os.path.exists(expanded(name))  # noqa: PTH110  pathlib's raises on a name that is too long


def file_kind(name: str) -> str | None:
    return FILE_KINDS.get(Path(name.lower().removesuffix(".gz")).suffix)


def glob_matches(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(str(expanded(pattern)), recursive=True))  # noqa: PTH207  may be absolute
    return sorted(path for path in matches if path.is_file())


def hub_reference(name: str) -> HubReference | None:
    """`owner/name[:config[:split]]`, unless it looks like a mistyped path."""
    match = _HUB_REFERENCE.fullmatch(name)
    if not match or exists(name) or (":" not in name and (file_kind(name) or exists(name.partition("/")[0]))):
        return None
    return HubReference(match[1], match[2] or None, match[3])


def split_function(reference: str, usual: str = "get_custom_dataset") -> tuple[str, str]:
    """The file and the function in `path.py[:function]`."""
    file, colon, function = reference.rpartition(":")
    return (file, function) if colon and function.isidentifier() else (reference, usual)
