"""From `--dataset` to rows: a file, the bundled demo set, or SAMSum on the Hub."""

from pathlib import Path
from typing import Literal

from finetune.config.bundled import DEMO_DATA
from finetune.config.schema import SamsumSettings
from finetune.data.csv_files import read_csv
from finetune.data.formats import SUMMARY_FORMAT
from finetune.data.json_files import read_json
from finetune.data.rows import Row, Table, column_key
from finetune.errors import InputError, first_line

_READERS = {".csv": read_csv, ".tsv": read_csv, ".json": read_json, ".jsonl": read_json, ".ndjson": read_json}


def read_source(source: str, split: Literal["train", "validation"], samsum: SamsumSettings) -> Table:
    """A recipe's rows of that split, or all the rows of a file."""
    if source == "samsum_dataset":
        return _read_hub(samsum.data_path, samsum.train_split if split == "train" else samsum.test_split)
    path = DEMO_DATA / f"{split}.jsonl" if source == "demo_dataset" else Path(source).expanduser()
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"Cannot tell how to read {path}. Save it as one of: {', '.join(_READERS)}.")
    return reader(path, SUMMARY_FORMAT.columns)


def _read_hub(name: str, split: str) -> Table:
    import datasets  # slow to import, and files do not need it

    try:
        dataset = datasets.load_dataset(name, split=split)
    except Exception as error:  # datasets passes on whatever its HTTP client, Arrow or pandas raise
        raise InputError(
            f"Cannot load split {split} of the dataset {name}: {first_line(error)}\n"
            "Check the name, the split and the network, or pass a local file as --dataset FILE."
        ) from error
    rows = [
        Row(f"row {number}", {column_key(column): cell for column, cell in cells.items()})
        for number, cells in enumerate(dataset, 1)
    ]
    return Table(f"{name} ({split})", rows)
