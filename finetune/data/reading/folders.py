"""Which of a folder's files hold data, and to which split each belongs."""

import json
import re
from pathlib import Path

from finetune.config.sources import file_kind
from finetune.errors import InputError

VALIDATION_NAMES = ("validation", "valid", "val", "dev", "eval", "evaluation")

_SPLIT_OF = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(VALIDATION_NAMES, "validation")
_FILLER = re.compile(r"([-_ 0-9]|of|set|data|split)+$")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|notice)(\..*)?|(dataset_infos?|dataset_dict|state)\.json")


def splits_of_folder(folder: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """The files by split, and those that are left out."""
    if (folder / "dataset_dict.json").is_file():
        return {name: _saved_shards(folder / name) for name in _listed_in(folder / "dataset_dict.json", "splits")}, []
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"train": _saved_shards(folder)}, []
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not _ABOUT_THE_DATA.fullmatch(path.name.lower())
    ]
    tables = [path for path in visible if file_kind(path.name) not in (None, "text")]
    files = tables or [path for path in visible if file_kind(path.name)]
    if not files:
        raise InputError(f"{folder} holds no data file. Give a CSV, JSON, Parquet, Arrow, xlsx or text file.")
    names = {path: str(path.relative_to(folder)).lower() for path in files}
    # "dev" in dev_tools.jsonl names a split only where another file's name says train.
    by_word = any(_split_in(_words(name)) == "train" for name in names.values())
    splits: dict[str, list[Path]] = {}
    for path, name in names.items():
        split = _split_in(_parts(name)) or (by_word and _split_in(_words(name))) or "train"
        splits.setdefault(split, []).append(path)
    return splits, sorted(set(visible) - set(files))


def _split_in(words: list[str]) -> str | None:
    return next((_SPLIT_OF[bare] for word in words if (bare := _FILLER.sub("", word)) in _SPLIT_OF), None)


def _parts(name: str) -> list[str]:
    return re.split(r"[./]", name)


def _words(name: str) -> list[str]:
    """A name with spaces is a title, which may hold any word."""
    return [] if " " in name else re.split(r"[^a-z]+", name)


def _saved_shards(folder: Path) -> list[Path]:
    """`save_to_disk` lists them. Other Arrow files there are left by `map`."""
    return [folder / name for name in _listed_in(folder / "state.json", "_data_files", "filename")]


def _listed_in(path: Path, key: str, field: str | None = None) -> list[str]:
    try:
        return [str(entry[field] if field else entry) for entry in json.loads(path.read_bytes())[key]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged. Write the dataset again with save_to_disk.") from error
