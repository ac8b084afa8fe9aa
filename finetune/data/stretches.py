"""Cutting a micro-batch's tokens into stretches that go through a layer in turn, and dealing each out to ranks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from finetune.data.micro_batches import Spans, size_of, sliced


class Hand(NamedTuple):
    """One rank's pieces of samples. Each piece attends as a sample does whose prefix is shared."""

    lengths: tuple[int, ...]
    keys: tuple[Spans, ...]  # places in the whole micro-batch, which end with the piece's own

    @property
    def places(self) -> Spans:
        pieces = zip(self.lengths, self.keys, strict=True)
        return tuple(range(spans[-1].stop - length, spans[-1].stop) for length, spans in pieces)


class Stretch(NamedTuple):
    places: range
    hands: list[Hand]  # by rank, and with equally many tokens


def stretches_of(lengths: Sequence[int], keys: Sequence[Spans], ranks: int, most: int | None) -> list[Stretch]:
    """Of about equal size, with at most `most` tokens for a rank. A last sample pads the tokens to fill all hands."""
    tokens = sum(lengths)
    each = -(-tokens // ranks)
    samples = list(zip(lengths, keys, strict=True))
    if padding := range(tokens, each * ranks):
        samples.append((len(padding), (padding,)))
    count = -(-each // (most or each))
    borders = (each * number // count * ranks for number in range(count + 1))
    return [_dealt(range(*ends), samples, ranks) for ends in itertools.pairwise(borders)]


def _dealt(places: range, samples: Sequence[tuple[int, Spans]], ranks: int) -> Stretch:
    pieces: list[list[tuple[int, Spans]]] = [[] for _ in range(ranks)]
    for length, spans in samples:
        end = spans[-1].stop
        for rank, chunk in _zigzag(range(max(end - length, places.start), min(end, places.stop)), ranks):
            pieces[rank].append((len(chunk), sliced(spans, 0, size_of(spans) - (end - chunk.stop))))
    return Stretch(places, [Hand(*zip(*own, strict=True)) for own in pieces])


def _zigzag(places: range, ranks: int) -> Iterator[tuple[int, range]]:
    """A later token has more keys, so the rank that gets the earliest chunk gets the latest too.

    A rank has as many tokens as it would if they were dealt one by one, which evens out the samples' remainders.
    """
    counts = [len(places[(rank - places.start) % ranks :: ranks]) for rank in range(ranks)]
    outward = [(rank, count // 2) for rank, count in enumerate(counts[:-1])]
    back = [(rank, counts[rank] - size) for rank, size in reversed(outward)]
    start = places.start
    for rank, size in (*outward, (ranks - 1, counts[-1]), *back):
        if size:
            yield rank, range(start, start := start + size)
