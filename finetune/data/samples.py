"""Tokenized samples, stored end to end."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

NO_LOSS = -100

Integers = NDArray[np.int64]


class Samples:
    """A map-style dataset of `input_ids`, `attention_mask` and `labels`."""

    def __init__(self, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> None:
        """Store (prompt, answer) pairs of token ids."""
        tokens, prompt_lengths, ends = array("i"), array("q"), array("q", [0])
        for prompt, answer in pairs:
            tokens.extend(prompt)
            tokens.extend(answer)
            prompt_lengths.append(len(prompt))
            ends.append(len(tokens))
        self._tokens = np.array(tokens, dtype=np.int32)
        self._offsets = np.array(ends, dtype=np.int64)
        self._prompt_lengths = np.array(prompt_lengths, dtype=np.int64)
        self.lengths: Integers = np.diff(self._offsets)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        tokens, labels = self.tokens_and_labels(range(len(self))[index])
        return {"input_ids": tokens.tolist(), "attention_mask": [1] * len(tokens), "labels": labels.tolist()}

    @property
    def target_count(self) -> int:
        return int((self.lengths - self._prompt_lengths).sum())

    def tokens_and_labels(self, index: int) -> tuple[Integers, Integers]:
        tokens = self._tokens[self._offsets[index] : self._offsets[index + 1]].astype(np.int64)
        labels = tokens.copy()
        labels[: self._prompt_lengths[index]] = NO_LOSS
        return tokens, labels

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        tokens = self._tokens[self._offsets[index] : self._offsets[index + 1]].tolist()
        return tokens[: self._prompt_lengths[index]], tokens[self._prompt_lengths[index] :]

    def select(self, indices: Iterable[int]) -> Self:
        return type(self)(map(self.prompt_and_answer, indices))

    def fingerprint(self) -> str:
        """Changes when any token, label or the order of the samples does."""
        digest = hashlib.sha256()
        for part in (self._offsets, self._prompt_lengths, self._tokens):
            digest.update(part.tobytes())
        return digest.hexdigest()
