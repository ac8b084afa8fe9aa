"""Tokenized samples in an Arrow file, which is mapped and never read whole."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from finetune.data.encoding.encoded import Sample
from finetune.data.images import IDENTITY

Integers = NDArray[np.int64]

SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "targets": pa.large_list(pa.int32()),  # as in Sample
        "media": pa.large_list(pa.large_binary()),
        "place": pa.string(),
        "row": pa.int64(),
        "unit": pa.int64(),  # samples that are held out together
        "length": pa.int64(),
        "target_count": pa.int64(),
        "digest": pa.uint64(),
        "prompt_digest": pa.uint64(),
    }
)


class Placed(NamedTuple):
    sample: Sample
    place: str
    row: int
    unit: int


def record_batch(placed: Sequence[Placed]) -> pa.RecordBatch:
    samples, places, rows, units = zip(*placed, strict=True)
    tokens, token_ends = _flat([sample.tokens for sample in samples])
    targets, target_ends = _flat([sample.targets for sample in samples])
    digests, prompt_digests = [], []
    for sample, start, stop in zip(samples, token_ends.tolist(), token_ends[1:].tolist(), strict=False):
        own, last_answer = tokens[start:stop].data, sample.targets[-2]
        seen = b"".join(entry[IDENTITY] for entry in sample.media)
        digests.append(xxhash.xxh3_64_intdigest(bytes(own) + str(sample.targets).encode() + seen))
        prompt_digests.append(xxhash.xxh3_64_intdigest(bytes(own[:last_answer] if last_answer > 1 else own) + seen))
    target_counts = np.add.reduceat((targets[1::2] - targets[::2]).astype(np.int64), target_ends[:-1] // 2)
    lists = [pa.LargeListArray.from_arrays(*parts) for parts in ((token_ends, tokens), (target_ends, targets))]
    printable_places = [place.encode(errors="backslashreplace").decode() for place in places]
    columns = [
        *lists,
        [list(sample.media) for sample in samples],
        printable_places,
        rows,
        units,
        np.diff(token_ends),
        target_counts,
        digests,
        prompt_digests,
    ]
    return pa.record_batch(columns, schema=SCHEMA)


def _flat(lists: list[list[int]]) -> tuple[NDArray[np.int32], Integers]:
    ends = np.cumsum([0, *map(len, lists)], dtype=np.int64)
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32, int(ends[-1])), ends


class Store:
    def __init__(self, path: Path, source: str) -> None:
        self._path, self.source = path, source
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        """Another rank of the node maps the same file."""
        return Store, (self._path, self.source)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([batch.column(name).to_numpy() for batch in self._batches])

    def cell(self, name: str, index: int) -> Any:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        cell = self._batches[number].column(name)[index - int(self._starts[number])]
        return cell.values.to_numpy() if name in ("tokens", "targets") else cell.as_py()
