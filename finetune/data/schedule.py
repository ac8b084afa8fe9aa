"""Which rows make up step k, and which rank computes each."""

import math
from dataclasses import dataclass

import numpy as np

from finetune.config.data_settings import RowStyle
from finetune.data.batchers import Row, Rows, concat_packs, padded_rows, row_tokens, whole_packs
from finetune.data.store import Integers


@dataclass(frozen=True)
class Batching:
    style: RowStyle
    context_length: int
    rows_per_step: int  # the global batch
    drop_last: bool
    seed: int | None  # None keeps the samples' order


class Schedule:
    """A pure function of the samples' lengths and the batching. It does not know how many ranks there are."""

    def __init__(self, lengths: Integers, batching: Batching) -> None:
        self._lengths = lengths
        self.batching = batching
        self._latest = (0, self._arrange(0))
        self.rows_per_epoch = len(self._latest[1])
        self.steps_per_epoch = math.ceil(self.rows_per_epoch / batching.rows_per_step)

    def epoch(self, epoch: int) -> Rows:
        if self._latest[0] != epoch:
            self._latest = (epoch, self._arrange(epoch))
        return self._latest[1]

    def step(self, index: int) -> list[Row]:
        """The rows of a step, counted from 0 across epochs."""
        epoch, step = divmod(index, self.steps_per_epoch)
        size, rows = self.batching.rows_per_step, self.epoch(epoch)
        return [rows[number] for number in range(step * size, min((step + 1) * size, len(rows)))]

    def _arrange(self, epoch: int) -> Rows:
        batching = self.batching
        rng = None if batching.seed is None else np.random.default_rng([batching.seed, epoch])
        if batching.style == "padding":
            rows = padded_rows(self._lengths, batching.rows_per_step, rng)
        elif batching.style == "whole":
            rows = whole_packs(self._lengths, batching.context_length, rng)
        else:
            rows = concat_packs(self._lengths, batching.context_length, rng)
            if batching.drop_last:
                rows = rows.first(len(rows) - 1)  # even a full one, as llama-cookbook does
        return rows.first(len(rows) - len(rows) % batching.rows_per_step) if batching.drop_last else rows


def deal(rows: list[Row], ranks: int, most_per_rank: int) -> list[list[Row]]:
    """Share a step's rows so that the ranks get about as many tokens. Each hand keeps the step's order."""
    costs = [row_tokens(row) for row in rows]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(rows)), key=lambda index: -costs[index]):
        rank = min((rank for rank in range(ranks) if len(hands[rank]) < most_per_rank), key=loads.__getitem__)
        hands[rank].append(index)
        loads[rank] += costs[index]
    return [[rows[index] for index in sorted(hand)] for hand in hands]
