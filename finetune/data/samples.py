"""A list of samples, drawn from one store or several."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from finetune.data.formats.sequences import NO_LOSS as NO_LOSS
from finetune.data.reading.rows import in_source
from finetune.data.store import Integers, Store


class Samples:
    """A map-style dataset of `input_ids`, `attention_mask` and `labels`."""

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
        tokens, labels = self.tokens_and_labels(index)
        return {"input_ids": tokens.tolist(), "attention_mask": [1] * len(tokens), "labels": labels.tolist()}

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

    def tokens_and_labels(self, index: int) -> tuple[Integers, Integers]:
        tokens = self.cell("tokens", index).astype(np.int64)
        labels = np.full_like(tokens, NO_LOSS)
        for start, stop in self.cell("targets", index).reshape(-1, 2):
            labels[start:stop] = tokens[start:stop]
        return tokens, labels

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        """The last answer and all before it. Raw text, which has no prompt, is asked for its second half."""
        tokens, (start, stop) = self.cell("tokens", index).tolist(), self.cell("targets", index)[-2:]
        start = start if start > 1 or stop < len(tokens) else max(stop // 2, 1)
        return tokens[:start], tokens[start:stop]

    def select(self, indices: Integers) -> Self:
        return type(self)(self._stores, self._chosen[indices])

    def first(self, count: int) -> Self:
        return type(self)(self._stores, self._chosen[:count])

    def fingerprint(self) -> str:
        """Changes when any token, label or the order of the samples does."""
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()
