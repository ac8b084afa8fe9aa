"""Cutting a step's groups into what goes through the model at once: samples end to end, and each shared prefix once."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from finetune.data.samples import NO_LOSS, Integers
from finetune.data.tokenizing.vision import Media

Spans = tuple[range, ...]  # where a sample's tokens lie in a flat batch, in their order


class Branch(NamedTuple):
    sample: int
    shared: int  # leading tokens that the branch before it has too
    length: int


def size_of(spans: Spans) -> int:
    return sum(map(len, spans))


def sliced(spans: Spans, start: int, stop: int) -> Spans:
    """The places of a sample's tokens `start` to `stop`."""
    offsets = itertools.accumulate(map(len, spans), initial=0)
    parts = (span[max(start - at, 0) : max(stop - at, 0)] for span, at in zip(spans, offsets, strict=False))
    return tuple(filter(None, parts))


def positions_in(spans: Spans) -> Integers:
    return np.concatenate([np.arange(span.start, span.stop, dtype=np.int64) for span in spans])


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
        if runs and size + branch.length - branch.shared <= limit:
            runs[-1].append(branch.sample)
            size += branch.length - branch.shared
        else:
            runs.append([branch.sample])
            size = branch.length
    return runs


class Segment(NamedTuple):
    """Tokens that attend to each other, and what each must predict."""

    input_ids: torch.Tensor
    shift_labels: torch.Tensor
    media: Media | None = None
    sample: int = -1  # its index in the dataset; -1 for padding and probes
    identity: int = 0  # equal for equal sequences, in any run on the same data
    is_rejected: bool = False


# Sequences that are scored together, and so never parted between ranks or micro-batches. One, a pair's two,
# or a prompt's rollouts.
Group = tuple[Segment, ...]


class Share(NamedTuple):
    """One rank's part of a step."""

    groups: list[Group]
    tokens: int  # with those after a sample's last target, which no segment holds
    skipped_targets: int = 0  # that the loss is divided by too, and that have no gradient
    may_part_groups: bool = False  # if one exceeds the budget

    def cut(self, budget: int, wanted: int, least_saving: float) -> list[list[Segment]]:
        groups = self.groups
        if self.may_part_groups:
            groups = [part for group in groups for part in _parts_within(group, budget, least_saving)]
        return cut_by_budget(groups, budget, wanted, least_saving)


def _parts_within(group: Group, budget: int, least_saving: float) -> list[Group]:
    if least_saving == math.inf:
        return [(segment,) for segment in group]
    return [tuple(group[at] for at in run) for run in cut_along_prefixes(_tokens(group), budget, 1)]


def target_count(segments: Iterable[Segment]) -> int:
    return sum(int((segment.shift_labels != NO_LOSS).sum()) for segment in segments)


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [1, tokens]
    host_ids: torch.Tensor  # the same, to be read without waiting for a GPU
    position_ids: torch.Tensor  # [1, tokens]
    lengths: tuple[int, ...]  # of each sample's own tokens
    keys: tuple[Spans, ...]  # where those lie, after the prefix that the sample takes from earlier ones
    places: tuple[Spans, ...]  # of each segment's tokens, without padding
    target_positions: torch.Tensor  # those that predict a target, in the segments' order; a shared one may repeat
    host_target_positions: torch.Tensor
    targets: torch.Tensor  # with buckets, filled up with NO_LOSS
    target_counts: tuple[int, ...]  # how many of those each segment has
    samples: tuple[int, ...]  # each segment's
    identities: tuple[int, ...]
    are_rejected: tuple[bool, ...]
    weight: float
    media: Media

    @classmethod
    def of(
        cls,
        segments: Sequence[Segment],
        device: torch.device,
        weight: float = 1.0,
        least_saving: float = math.inf,
        bucketed: bool = False,
        even: bool = False,
    ) -> Self:
        """With `bucketed`, each sample, the whole and its targets are padded to one of few sizes.

        With `even`, the samples are padded to the longest.
        """
        given, segments = segments, _in_buckets(segments) if bucketed else segments
        if even:
            segments = [_padded(each, max(len(other.input_ids) for other in given)) for each in given]
        branches = branches_in(segments, least_saving)
        places: dict[int, Spans] = {}
        path: Spans = ()
        end = 0
        for sample, shared, length in branches:
            places[sample] = path = (*sliced(path, 0, shared), range(end, end + length - shared))
            end += length - shared
        own = [branch for branch in branches if branch.length > branch.shared]
        input_ids = torch.cat([segments[sample].input_ids[shared:] for sample, shared, _ in own])[None]
        labels = torch.cat([segment.shift_labels for segment in segments])
        positions = positions_in(tuple(span for sample in range(len(segments)) for span in places[sample]))
        predicting, targets = torch.from_numpy(positions)[labels != NO_LOSS], labels[labels != NO_LOSS]
        padding = 0, bucket(len(targets)) - len(targets) if bucketed else 0
        predicting = functional.pad(predicting, padding)
        return cls(
            input_ids=sent(input_ids, device),
            host_ids=input_ids,
            position_ids=sent(torch.cat([torch.arange(shared, length) for _, shared, length in own])[None], device),
            lengths=tuple(branch.length - branch.shared for branch in own),
            keys=tuple(places[branch.sample] for branch in own),
            places=tuple(sliced(places[at], 0, len(segment.input_ids)) for at, segment in enumerate(given)),
            target_positions=sent(predicting, device),
            host_target_positions=predicting,
            targets=sent(functional.pad(targets, padding, value=NO_LOSS), device),
            target_counts=tuple(target_count([segment]) for segment in given),
            samples=tuple(segment.sample for segment in given),
            identities=tuple(segment.identity for segment in given),
            are_rejected=tuple(segment.is_rejected for segment in given),
            weight=weight,
            media={key: sent(value, device) for segment in segments for key, value in (segment.media or {}).items()},
        )

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """Work that counts for nothing, with which an idle rank still joins every collective."""
        token = torch.zeros(1, dtype=torch.long)
        return cls.of([Segment(token, token)], device, weight=0.0)

    def uses(self) -> torch.Tensor:
        """For each token, how many of the step's tokens it stands for: several in a shared prefix, none in padding."""
        positions = positions_in(tuple(itertools.chain(*self.places)))
        counts = np.bincount(positions, minlength=sum(self.lengths)) * bool(self.weight)
        return sent(torch.from_numpy(counts).int(), self.input_ids.device)


def bucket(size: int) -> int:
    """The next of the multiples of 16 up to 256, and beyond that of eight sizes for each doubling."""
    step = 1 << max((size - 1).bit_length() - 4, 4)
    return -(-size // step) * step


def _in_buckets(segments: Sequence[Segment]) -> list[Segment]:
    """Padding goes at a sample's end, where no real token sees it, and into a last sample of its own."""
    samples = [_padded(each, bucket(len(each.input_ids))) for each in segments]
    total, nothing = sum(len(sample.input_ids) for sample in samples), segments[0].input_ids[:0]
    return samples if bucket(total) == total else [*samples, _padded(Segment(nothing, nothing), bucket(total) - total)]


def _padded(segment: Segment, length: int) -> Segment:
    missing = 0, length - len(segment.input_ids)
    labels = functional.pad(segment.shift_labels, missing, value=NO_LOSS)
    return segment._replace(input_ids=functional.pad(segment.input_ids, missing), shift_labels=labels)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy queues up behind the GPU's work while the host goes on."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def branches_in(segments: Sequence[Segment], least_saving: float) -> list[Branch]:
    branches = branches_of(_tokens(segments))
    if sum(branch.shared for branch in branches) > least_saving * sum(branch.length for branch in branches):
        return branches
    return [Branch(number, 0, len(segment.input_ids)) for number, segment in enumerate(segments)]


def _tokens(segments: Sequence[Segment]) -> list[Integers]:
    return [segment.input_ids.numpy() for segment in segments]


def cut_by_budget(
    groups: Sequence[Group], budget: int, wanted: int = 1, least_saving: float = math.inf
) -> list[list[Segment]]:
    """Micro-batches of about equal size and at most `budget` tokens; at least `wanted`, if there are groups enough.

    A longer group goes alone. Groups that start alike go together, if that saves enough.
    """

    def joined(cut: list[list[int]]) -> list[list[Segment]]:
        return [[segment for index in indices for segment in groups[index]] for indices in cut]

    tokens = [_distinct_tokens(group, least_saving) for group in groups]
    even = joined(_cut_evenly([len(each) for each in tokens], budget, wanted))
    if len(even) < 2 or least_saving == math.inf:
        return even
    alike = joined(cut_along_prefixes(tokens, budget, wanted))
    of_even, of_alike = (sum(_computed_tokens(each, least_saving) for each in cut) for cut in (even, alike))
    return alike if of_alike < of_even * (1 - least_saving) else even


def _distinct_tokens(group: Group, least_saving: float) -> Integers:
    """With a pair's prompt once, if it will be shared."""
    own = _tokens(group)
    if len(own) == 1:
        return own[0]
    return np.concatenate([own[branch.sample][branch.shared :] for branch in branches_in(group, least_saving)])


def _computed_tokens(segments: Sequence[Segment], least_saving: float) -> int:
    return sum(branch.length - branch.shared for branch in branches_in(segments, least_saving))


def _cut_evenly(lengths: Sequence[int], budget: int, wanted: int) -> list[list[int]]:
    fewest = max(math.ceil(sum(min(length, budget) for length in lengths) / budget), min(wanted, len(lengths)))
    cut: list[list[int]] = [[] for _ in range(fewest)]
    sizes = [0] * fewest
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        smallest = sizes.index(min(sizes))
        if sizes[smallest] and sizes[smallest] + lengths[index] > budget:
            smallest = len(cut)
            cut.append([])
            sizes.append(0)
        cut[smallest].append(index)
        sizes[smallest] += lengths[index]
    return cut
