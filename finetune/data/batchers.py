"""The ways to arrange one epoch's samples in rows. They need only the lengths.

Each returns the rows in the order of use, and as many in every epoch. Without a generator, for evaluation, nothing
is shuffled.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from finetune.data.samples import Integers

_STEPS_SORTED_TOGETHER = 50


class Span(NamedTuple):
    """Tokens `start` to `stop` of a sample: all of it, unless concat packing cut it."""

    sample: int
    start: int
    stop: int


Row = list[Span]


def row_tokens(row: Row) -> int:
    return sum(span.stop - span.start for span in row)


def padded_rows(lengths: Integers, rows_per_step: int, rng: np.random.Generator | None) -> list[Row]:
    """One sample a row, with samples of like length in one step."""
    order = _order(len(lengths), rng)
    full_steps = len(order) // rows_per_step
    if rng is not None and full_steps:
        # Sorting within a few windows, never the whole set, gives a sample new companions in each epoch.
        window = min(max(full_steps // 4, 1), _STEPS_SORTED_TOGETHER) * rows_per_step
        grouped = order[: full_steps * rows_per_step]
        grouped[:] = grouped[np.lexsort((lengths[grouped], np.arange(len(grouped)) // window))]
        rng.shuffle(grouped.reshape(full_steps, rows_per_step))
    return [[Span(sample, 0, int(lengths[sample]))] for sample in order.tolist()]


def whole_packs(lengths: Integers, width: int, rng: np.random.Generator | None) -> list[Row]:
    """Best fit, longest sample first. Samples of equal length trade places between epochs. The emptiest row is last."""
    order = _order(len(lengths), rng)
    order = order[np.argsort(-lengths[order], kind="stable")]
    rows: list[Row] = []
    rows_with_room: defaultdict[int, list[Row]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys of rows_with_room that have a row
    for sample, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            row: Row = []
            room = width
            rows.append(row)
        else:
            room = rooms[tightest]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[tightest]
        row.append(Span(sample, 0, length))
        if not rows_with_room[room - length]:
            bisect.insort(rooms, room - length)
        rows_with_room[room - length].append(row)
    emptiest = rows.pop(min(range(len(rows)), key=lambda index: row_tokens(rows[index])))
    return [rows[index] for index in _order(len(rows), rng)] + [emptiest]


def concat_packs(lengths: Integers, width: int, rng: np.random.Generator | None) -> list[Row]:
    """One stream of all the samples, cut every `width` tokens."""
    rows: list[Row] = []
    room = 0
    for sample in _order(len(lengths), rng).tolist():
        start, length = 0, int(lengths[sample])
        while start < length:
            if not room:
                rows.append([])
                room = width
            stop = min(length, start + room)
            rows[-1].append(Span(sample, start, stop))
            room -= stop - start
            start = stop
    return rows


def _order(count: int, rng: np.random.Generator | None) -> Integers:
    return np.arange(count) if rng is None else rng.permutation(count)
