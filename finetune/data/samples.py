"""Tokenized samples: in an Arrow file, which is mapped and never read whole, and as a list drawn from such files."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from finetune.data.formats.pairs import NO_LOSS as NO_LOSS
from finetune.data.images import IDENTITY
from finetune.data.reading.rows import in_source
from finetune.data.tokenizing.tokens import Sample
from finetune.files import InUse

Integers = NDArray[np.int64]

SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "targets": pa.large_list(pa.int32()),  # as in Sample
        "rival_tokens": pa.large_list(pa.int32()),  # of a pair's rejected answer, with the prompt
        "rival_targets": pa.large_list(pa.int32()),
        "is_rejected": pa.int8(),
        "media": pa.large_list(pa.large_binary()),
        "columns": pa.large_string(),
        "place": pa.string(),
        "row": pa.int64(),
        "unit": pa.int64(),  # samples that are held out together
        "length": pa.int64(),  # of a pair, the longer side's
        "other_length": pa.int64(),  # and the shorter side's
        "target_count": pa.int64(),
        "rival_target_count": pa.int64(),  # which is a part of that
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
    rivals = [sample.rival or Sample([], []) for sample in samples]
    rival_tokens, rival_ends = _flat([rival.tokens for rival in rivals])
    digests, prompt_digests = [], []
    for sample, start, stop in zip(samples, token_ends.tolist(), token_ends[1:].tolist(), strict=False):
        own, last_answer = tokens[start:stop].data, sample.targets[-2]
        seen = b"".join(entry[IDENTITY] for entry in sample.media)
        judged = str((sample.is_rejected, sample.rival)).encode() if sample.is_rejected or sample.rival else b""
        judged += sample.columns.encode()
        digests.append(xxhash.xxh3_64_intdigest(bytes(own) + str(sample.targets).encode() + seen + judged))
        prompt_digests.append(xxhash.xxh3_64_intdigest(bytes(own[:last_answer] if last_answer > 1 else own) + seen))
    target_counts = np.add.reduceat((targets[1::2] - targets[::2]).astype(np.int64), target_ends[:-1] // 2)
    of_rivals = np.array([sum(rival.targets[1::2]) - sum(rival.targets[::2]) for rival in rivals], dtype=np.int64)
    flat = (tokens, token_ends), (targets, target_ends), (rival_tokens, rival_ends), _flat([r.targets for r in rivals])
    columns = [
        *(pa.LargeListArray.from_arrays(ends, values) for values, ends in flat),
        [int(sample.is_rejected) for sample in samples],
        [list(sample.media) for sample in samples],
        [sample.columns for sample in samples],
        [place.encode(errors="backslashreplace").decode() for place in places],
        rows,
        units,
        np.maximum(np.diff(token_ends), np.diff(rival_ends)),
        np.minimum(np.diff(token_ends), np.diff(rival_ends)),
        target_counts + of_rivals,
        of_rivals,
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
        self._in_use = InUse(path)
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

    @cached_property
    def column_names(self) -> list[str]:
        rows = (row for batch in self._batches for row in batch.column("columns").to_pylist() if row)
        return list(dict.fromkeys(name for row in rows for name in json.loads(row)))

    def cell(self, name: str, index: int) -> Any:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        cell = self._batches[number].column(name)[index - int(self._starts[number])]
        return cell.values.to_numpy() if name.endswith(("tokens", "targets")) else cell.as_py()


class Samples:
    """A map-style dataset of `input_ids`, `attention_mask` and `labels`. A pair has them with `rejected_` too."""

    def __init__(self, stores: Sequence[Store], chosen: Integers | None = None) -> None:
        """`chosen` counts through the stores end to end. Without it, every sample stands once."""
        self._stores = list(stores)
        self._starts = np.cumsum([0, *map(len, stores)])
        self._chosen = np.arange(self._starts[-1]) if chosen is None else chosen

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        starts = np.cumsum([0, *(part._starts[-1] for part in parts)])
        chosen = np.concatenate([part._chosen + start for part, start in zip(parts, starts, strict=False)])
        return cls([store for part in parts for store in part._stores], chosen)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        item: dict[str, list[int]] = {}
        for prefix, (tokens, labels) in zip(("", "rejected_"), self.sequences(index), strict=False):
            own = {"input_ids": tokens.tolist(), "attention_mask": [1] * len(tokens), "labels": labels.tolist()}
            item |= {prefix + name: values for name, values in own.items()}
        return item

    @cached_property
    def has_pairs(self) -> bool:
        return bool(len(self) and len(self.cell("rival_tokens", 0)))

    @cached_property
    def lengths(self) -> Integers:
        return self.column("length")

    @property
    def target_count(self) -> int:
        return int(self.column("target_count").sum())

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([store.column(name) for store in self._stores])[self._chosen]

    def cell(self, name: str, index: int) -> Any:
        store, position = self._find(index)
        return store.cell(name, position)

    def where(self, index: int) -> str:
        """The source and the line that a sample came from."""
        store, position = self._find(index)
        return in_source(store.source, store.cell("place", position))

    def _find(self, index: int) -> tuple[Store, int]:
        position = int(self._chosen[index])
        number = int(np.searchsorted(self._starts, position, side="right")) - 1
        return self._stores[number], position - int(self._starts[number])

    def sequences(self, index: int) -> list[tuple[Integers, Integers]]:
        """The tokens and labels of the sample, or of a pair's chosen and rejected side."""
        return [self.tokens_and_labels(index, side) for side in ("", "rival_")[: 1 + self.has_pairs]]

    def tokens_and_labels(self, index: int, side: str = "") -> tuple[Integers, Integers]:
        tokens = self.cell(f"{side}tokens", index).astype(np.int64)
        labels = np.full_like(tokens, NO_LOSS)
        for start, stop in self.cell(f"{side}targets", index).reshape(-1, 2):
            labels[start:stop] = tokens[start:stop]
        return tokens, labels

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        """The last answer and all before it. Raw text, which has no prompt, is asked for its second half."""
        tokens, (start, stop) = self.cell("tokens", index).tolist(), self.cell("targets", index)[-2:]
        start = start if start > 1 or stop < len(tokens) else max(stop // 2, 1)
        return tokens[:start], tokens[start:stop]

    def judged_answers(self, index: int) -> tuple[list[int], dict[str, list[int]]]:
        """Of a pair or a labelled row: the prompt, and what follows it as `reference` or `rejected`."""
        start, names = int(self.cell("targets", index)[0]), ("reference", "rejected")[self.cell("is_rejected", index) :]
        sides = [tokens.tolist() for tokens, _ in self.sequences(index)]
        return sides[0][:start], {name: tokens[start:] for name, tokens in zip(names, sides, strict=False)}

    def row_columns(self, index: int) -> dict[str, Any]:
        """Of a prompt's row: `prompt`, and all others."""
        return dict(json.loads(self.cell("columns", index)))

    @cached_property
    def column_names(self) -> list[str]:
        """That any prompt's row has beside `prompt`, also among the sources' rows that are not chosen."""
        names = dict.fromkeys(name for store in self._stores for name in store.column_names)
        return [name for name in names if name != "prompt"]

    def select(self, indices: Integers) -> Self:
        return type(self)(self._stores, self._chosen[indices])

    def first(self, count: int) -> Self:
        return type(self)(self._stores, self._chosen[:count])

    def fingerprint(self) -> str:
        """Changes when any token, label or the order of the samples does."""
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()
