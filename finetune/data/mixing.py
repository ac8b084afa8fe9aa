"""Seeded choices among samples: which are held out, and how often each source's stand in an epoch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from finetune.data.samples import Samples
from finetune.data.store import Integers
from finetune.errors import InputError

_HOLD_OUT_SHARE = 0.05
_HOLD_OUT_MOST = 1000
_LONGEST_EPOCH = 200_000_000


def held_out(units: Integers, seed: int, capped: bool) -> NDArray[np.bool_]:
    """For each sample, whether it is. A lone unit stays in training."""
    numbers = np.cumsum(np.diff(units, prepend=units[0]) != 0)
    total = int(numbers[-1]) + 1
    count = min(max(round(total * _HOLD_OUT_SHARE), 1), _HOLD_OUT_MOST if capped else total, total - 1)
    return np.isin(numbers, np.random.default_rng(seed).permutation(total)[:count])


def mixed(parts: Sequence[Samples], weights: Sequence[float], seed: int) -> tuple[Samples, list[float]]:
    """The shortest epoch in which each part has its share and no sample is left out, and each part's repeats."""
    if not weights:
        return Samples.joined(parts), [1.0] * len(parts)
    scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    if scale * sum(weights) > max(_LONGEST_EPOCH, sum(map(len, parts))):
        raise InputError(
            f"--dataset_weights make an epoch of {scale * sum(weights):.3g} samples. Bring them nearer to each other."
        )
    repeated = []
    for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
        whole, rest = divmod(max(round(scale * weight), len(part)), len(part))
        once_more = np.sort(np.random.default_rng([seed, number]).permutation(len(part))[:rest])
        repeated.append(part.select(np.concatenate([np.tile(np.arange(len(part)), whole), once_more])))
    return Samples.joined(repeated), [len(more) / len(part) for more, part in zip(repeated, parts, strict=True)]
