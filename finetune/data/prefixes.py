"""Finding the tokens that samples start with in common, which the model then computes once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.data.store import Integers

# Each sample still holds its own copy of a shared token's key and value, about this part of what a token takes.
_SHARED_PER_TOKEN = 16


class Branch(NamedTuple):
    sample: int
    shared: int  # leading tokens that the branch before it has too
    length: int

    @property
    def cost(self) -> int:
        return self.length - self.shared + self.shared // _SHARED_PER_TOKEN


def branches_of(samples: Sequence[Integers]) -> list[Branch]:
    """In dictionary order, where each sample has most in common with its neighbour. So this walks their trie."""
    branches, before = [], np.empty(0, dtype=np.int64)
    for index in sorted(range(len(samples)), key=lambda index: samples[index].tobytes()):
        tokens = samples[index]
        shortest = min(len(before), len(tokens))
        differences = np.flatnonzero(before[:shortest] != tokens[:shortest])
        branches.append(Branch(index, int(differences[0]) if len(differences) else shortest, len(tokens)))
        before = tokens
    return branches


def cut_along_prefixes(samples: Sequence[Integers], budget: int, wanted: int) -> list[list[int]]:
    """The fewest runs of neighbours within the budget, at least `wanted` if possible, and then evenly filled."""
    branches = branches_of(samples)
    count = max(len(_runs(branches, budget)), min(wanted, len(branches)))
    too_low, enough = 0, budget
    while enough - too_low > 1:
        limit = (too_low + enough) // 2
        too_low, enough = (too_low, limit) if len(_runs(branches, limit)) <= count else (limit, enough)
    return _runs(branches, enough)


def _runs(branches: Sequence[Branch], limit: int) -> list[list[int]]:
    runs: list[list[int]] = []
    size = 0
    for branch in branches:
        if runs and size + branch.cost <= limit:
            runs[-1].append(branch.sample)
            size += branch.cost
        else:
            runs.append([branch.sample])
            size = branch.length
    return runs
