"""Cutting each sample's attention into tiles of queries, which skips most of the masked half and bounds the memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

# The probabilities grow with the square of the length, so a longer sample recomputes them in the backward pass.
LONGEST_KEPT = 1024


class Tile(NamedTuple):
    """Its last query and its last key are the same token."""

    queries: slice
    keys: slice
    window: int | None  # set only if it hides a key of this tile from a query
    keep: bool

    def distances(self, device: torch.device) -> torch.Tensor:
        """[queries, keys]: how far back each key lies."""
        queries, keys = (torch.arange(part.start - part.stop, 0, device=device) for part in (self.queries, self.keys))
        return queries[:, None] - keys


def tiles_of(lengths: Sequence[int], key_lengths: Sequence[int], window: int | None, size: int) -> list[Tile]:
    tiles = []
    start = key_start = 0
    for length, key_length in zip(lengths, key_lengths, strict=True):
        for first, stop in pairwise(_cuts(length, size)):
            key_stop = key_length - length + stop
            first_key = 0 if window is None else max(0, key_length - length + first - window + 1)
            tiles.append(
                Tile(
                    slice(start + first, start + stop),
                    slice(key_start + first_key, key_start + key_stop),
                    window if window is not None and key_stop - first_key > window else None,
                    key_length <= LONGEST_KEPT,
                )
            )
        start, key_start = start + length, key_start + key_length
    return tiles


def _cuts(length: int, size: int) -> list[int]:
    """About evenly, at round numbers, so that samples have tiles of the same shape, which share a kernel."""
    count, grain = max(round(length / size), 1), size // 4
    return [*(round(length * index / count / grain) * grain for index in range(count)), length]
